//! A VMM process, from its spawn until it runs its machine.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::SystemTime;

use mvm_snapshotter::Layout;
use mvm_store::{ContentHash, Name, Progress, Store, StoreConfig};
use mvm_uffd_handler::Counters;
use mvm_vmm::{DiskFiles, Order, Setup, Source, VmFiles};
use mvm_wire::{Fd, Process};
use parking_lot::Mutex;
use tokio::task::spawn_blocking;

use super::instance::{Pending, Settings, random_mac};
use super::{disks, network};
use crate::error::{Error, Result};
use crate::host::Host;
use crate::types::Origin;
use crate::vm::{Record, Reservation, Vm, VmDir, Watched};

/// A machine, of which any number of VMs can be started.
pub(super) struct Blueprint {
    pub source: Source,
    pub layout: Layout,
    pub store: Option<StoreConfig>,
    /// One for each disk that has a map.
    pub disk_bases: Vec<Fd>,
    pub image: Option<Name>,
    pub family: Option<ContentHash>,
    pub origin: Option<Origin>,
}

/// Has the page handler open a base for each of the layout's maps. Also returns what the request
/// has cost so far.
pub(super) async fn open_bases(
    host: &Host,
    store: &Store,
    layout: &Layout,
    eager: Option<Arc<Progress>>,
) -> Result<(Vec<Fd>, Counters)> {
    let maps = layout.maps().into_iter().map(|(_, map)| map).collect();
    let (bases, opening) = host.pager.open_bases(store.config().clone(), maps, eager).await?;
    Ok((bases, opening + store.traffic().into()))
}

/// Returns once the vCPUs run. `spent` is put down to this VM.
pub(super) async fn start(
    host: &Host,
    reservation: Reservation,
    blueprint: &Blueprint,
    settings: &Settings,
    spent: Counters,
) -> Result<(Arc<Vm>, Pending)> {
    let (dir, listeners, mac) = (reservation.dir.clone(), settings.listen()?, random_mac()?);
    let (mut vmm, files, disks) = NewVmm::spawn(host, &dir, blueprint).await?;
    let (uplink, network) =
        network::connect(&settings.instance, mac, &dir.network_log()).await?.unzip();
    let (source, metadata) = (blueprint.source.clone(), settings.metadata.clone());
    let order = Order { source, files, disks, mac, uplink, metadata };
    let memory = vmm.step(move |setup| setup.order(&order)).await?;

    let created = SystemTime::now();
    let record = Record {
        pid: vmm.process.pid,
        created,
        layout: blueprint.layout.clone(),
        store: blueprint.store.clone(),
        image: blueprint.image.clone(),
        family: blueprint.family,
        origin: blueprint.origin.clone(),
        parent: blueprint.origin.as_ref().map(|origin| origin.snapshot_id),
        ports: listeners.iter().map(|&(port, _)| port).collect(),
        expires: settings.ttl.map(|ttl| created + ttl),
        fault_timeout: settings.fault_timeout,
        hook_timeout: settings.hook_timeout,
        is_starting: blueprint.layout.has_agent,
    };
    let counters = Arc::new(Mutex::new(spent));
    let paged = match dir.attachment(&record, memory)? {
        Some(attachment) => Some(host.pager.attach(attachment, counters.clone()).await?),
        None => None,
    };
    // The record is written before the VMM is told to start, so no running VM lacks one.
    dir.write_record(&record)?;
    vmm.step(Setup::start).await?;
    let vm = Vm::new(reservation.name.clone(), dir, record, counters, Some(vmm.process.clone()));
    let vm = reservation.fill(vm)?;
    vmm.keep = true;
    vm.keep_while_live(paged);
    host.vms.watch_expiry(&vm);
    Ok((vm, Pending { network, listeners }))
}

/// Dropping it ends the process, unless that is to be kept.
struct NewVmm {
    process: Arc<Watched>,
    setup: Arc<Setup>,
    dir: VmDir,
    keep: bool,
}

impl Drop for NewVmm {
    fn drop(&mut self) {
        if !self.keep {
            let process = self.process.clone();
            tokio::spawn(async move {
                process.kill().await;
                process.process().reap();
            });
        }
    }
}

impl NewVmm {
    /// Also makes the VM's folder, with the files for its order.
    async fn spawn(
        host: &Host,
        dir: &VmDir,
        blueprint: &Blueprint,
    ) -> Result<(Self, VmFiles, Vec<DiskFiles>)> {
        let (own_dir, program) = (dir.clone(), host.program("mvm-vmm"));
        let (layout, bases) = (blueprint.layout.clone(), blueprint.disk_bases.clone());
        let spawn = move || {
            let (files, log) = own_dir.create()?;
            let disks = disks::create(&own_dir, &layout, bases.into_iter())?;
            let start = || {
                let (ours, theirs) = UnixStream::pair()?;
                let mut command = Command::new(&program);
                command.env_clear().current_dir("/").process_group(0);
                command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(log);
                let pid = command.spawn()?.id();
                Ok((pid, Process::open(pid)?, Setup::new(ours), files, disks))
            };
            start().map_err(Error::file("start", &program))
        };
        let (pid, process, setup, files, disks) = spawn_blocking(spawn).await??;
        let (process, setup) = (Arc::new(Watched::new(pid, process)?), Arc::new(setup));
        Ok((Self { process, setup, dir: dir.clone(), keep: false }, files, disks))
    }

    async fn step<T: Send + 'static>(
        &self,
        step: impl FnOnce(&Setup) -> Result<T, mvm_wire::Error> + Send + 'static,
    ) -> Result<T> {
        let setup = self.setup.clone();
        match spawn_blocking(move || step(&setup)).await? {
            Ok(value) => Ok(value),
            Err(mvm_wire::Error::Closed) => {
                self.process.ended().await;
                Err(Error::Launch(self.dir.exit_record(self.process.process().reap()).reason))
            }
            Err(other) => Err(Error::Launch(other.to_string())),
        }
    }
}
