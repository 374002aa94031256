//! Serves one snapshot's memory to Firecracker processes, through Firecracker's userfaultfd
//! protocol.
//!
//! Firecracker's guest memory is anonymous, so each VM gets copies of the base's pages. Such a VM
//! cannot be handed to another handler either, so a VM that this handler cannot serve is killed.

mod handshake;

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use mvm_store::{MapRoot, SetKey, SnapshotId, Store, Touch};
use mvm_wire::{ExitRecord, Fd, Process};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::socket::{getsockopt, sockopt};
use parking_lot::Mutex;
use tokio::runtime::Handle;

use crate::base::Base;
use crate::bases::Bases;
use crate::guest::Guest;
use crate::prefetch::PrefetchPlans;
use crate::uffd::Userfaultfd;
use crate::{Attachment, Counters, Error, Prefetch, Region};

/// What a `FirecrackerHandler` serves, and its settings.
pub struct Serving {
    pub store: Store,
    pub snapshot: SnapshotId,
    pub memory: MapRoot,
    pub prefetch: Prefetch,
    pub fault_timeout: Option<Duration>,
    pub memory_budget: u64,
    /// The folder for the working sets that this host has learned.
    pub learned: PathBuf,
}

/// The report on a VMM that was served until it ended.
pub struct Served {
    pub pid: u32,
    pub counters: Counters,
    /// Why the handler killed the VMM, if it did.
    pub failure: Option<String>,
    /// The pages that the guest touched, in order. It is empty unless `Prefetch::Record` was set.
    pub touches: Vec<Touch>,
}

/// A page handler for any number of Firecracker VMs that are restored from one snapshot.
pub struct FirecrackerHandler {
    serving: Serving,
    runtime: Handle,
    bases: Bases,
    base: Arc<Base>,
    plans: PrefetchPlans,
    /// The VMs that are being served, or `None` after `close`.
    guests: Mutex<Option<Vec<Weak<Guest>>>>,
}

impl FirecrackerHandler {
    /// Creates the base, and starts to fetch the working set. Call this within the Tokio runtime.
    pub fn new(serving: Serving) -> Result<Self, Error> {
        let Serving { store, snapshot, memory, .. } = &serving;
        let (runtime, bases, plans) =
            (Handle::current(), Bases::new(), PrefetchPlans::new(serving.learned.clone()));
        bases.budget.set_limit(serving.memory_budget);
        let base = bases.open(store, memory)?;
        if serving.prefetch.is_on() {
            let source = (base.clone(), base.reader(store.clone(), memory.clone()));
            plans.open(SetKey::new(*snapshot, [memory]), vec![source], &runtime);
        }
        Ok(Self { serving, runtime, bases, base, plans, guests: Mutex::new(Some(Vec::new())) })
    }

    /// Serves the VMM at the other end of `socket`, and blocks until its process has ended, of
    /// which the socket gives no sign. Returns `None` if the caller sends no userfaultfd.
    pub fn serve(&self, socket: &UnixStream) -> Result<Option<Served>, Error> {
        let peer =
            getsockopt(socket, sockopt::PeerCredentials).map_err(Error::system("find the VMM"))?;
        let pid = peer.pid().unsigned_abs();
        let process = Process::open(pid);
        let Some((uffd, regions)) = handshake::receive(socket) else { return Ok(None) };
        let process = process.map_err(Error::system(
            "watch the VMM, which must be in this PID namespace or below it",
        ))?;
        let exit =
            memfd_create("exit", MFdFlags::MFD_CLOEXEC).map_err(Error::system("create a file"))?;
        let vm = self.attachment(pid, process.clone(), uffd, Fd::new(exit));
        // A VMM that cannot be served is killed, or it would wait for ever at its first fault.
        let guest = self.attach(vm, regions).inspect_err(|_| drop(process.kill()))?;
        guest.serve(&self.runtime);

        let touches = guest.log().filter(|_| guest.vm.prefetch == Prefetch::Record);
        Ok(Some(Served {
            pid,
            counters: guest.status().counters,
            failure: reason(&guest.vm.exit).map_err(Error::system("read why the VM ended"))?,
            touches: touches.map(|log| log.trace().touches).unwrap_or_default(),
        }))
    }

    /// Kills the VMs that are being served, and any that connect later.
    pub fn close(&self) {
        for guest in self.guests.lock().take().iter().flatten().filter_map(Weak::upgrade) {
            let _ = guest.vm.process.kill();
        }
    }

    /// Ends the lease on the snapshot's memory. All VMs must have ended.
    pub async fn release(&self) {
        futures::future::join_all(
            self.bases.idle_holds(|_| false).into_iter().map(|it| it.release()),
        )
        .await;
    }

    fn attachment(&self, pid: u32, process: Process, uffd: Fd, exit: Fd) -> Attachment {
        let Serving { ref store, snapshot, ref memory, prefetch, fault_timeout, .. } = self.serving;
        let (name, map, base) = ("memory".to_owned(), memory.clone(), self.base.read_only.clone());
        let regions = vec![Region {
            name,
            map,
            address: 0,
            base,
            covered: Vec::new(),
            covered_faults: None,
            changed_pages: Vec::new(),
        }];
        let (store, snapshot) = (store.config().clone(), Some(snapshot));
        Attachment { pid, store, regions, snapshot, prefetch, fault_timeout, uffd, process, exit }
    }

    fn attach(
        &self,
        vm: Attachment,
        regions: Result<Vec<handshake::Region>, String>,
    ) -> Result<Arc<Guest>, Error> {
        let placed = regions.and_then(|it| handshake::place(it, self.serving.memory.bytes()));
        let (segments, unit) = placed.map_err(Error::Handshake)?;
        let faults = vm.uffd.clone().into_owned().and_then(Userfaultfd::new);
        let faults = faults.map_err(|cause| Error::Handshake(cause.to_string()))?;
        let (spans, store) =
            (vec![faults.private_span(segments, unit)], self.serving.store.clone());
        let _runtime = self.runtime.enter();
        let guest = Guest::new(
            vm,
            (faults, spans),
            store,
            &self.bases,
            Counters::default(),
            Arc::default(),
        )?;
        let (guest, mut guests) = (Arc::new(guest), self.guests.lock());
        let guests =
            guests.as_mut().ok_or(Error::Handshake("the handler is closing".to_owned()))?;
        guests.retain(|guest| guest.strong_count() > 0);
        guests.push(Arc::downgrade(&guest));
        guest.prefetch(&self.plans, &self.runtime);
        Ok(guest)
    }
}

/// Reads from a VM's exit file why the handler stopped the VM, if it did.
fn reason(exit: &Fd) -> io::Result<Option<String>> {
    let (mut file, mut text): (File, _) = (exit.clone().into_owned()?, String::new());
    file.rewind().and_then(|()| file.read_to_string(&mut text))?;
    Ok(ExitRecord::first_in(&text).map(|record| record.reason))
}
