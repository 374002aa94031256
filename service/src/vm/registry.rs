//! Which VM has which name.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use futures::future::join_all;
use mvm_store::Name;
use mvm_uffd_handler::Counters;
use parking_lot::Mutex;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::sleep;

use super::{REPLACED, Record, STOPPED, Vm, VmDir, Watched};
use crate::error::{Error, Result};
use crate::record_key::RecordKey;

pub(crate) struct Registry {
    folder: PathBuf,
    record_key: Arc<RecordKey>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// `None` while a name's VM is being started or removed.
    names: BTreeMap<Name, Option<Arc<Vm>>>,
    closed: bool,
}

/// A name that is taken for a VM to come. Dropping it frees the name and removes the folder.
pub(crate) struct Reservation {
    pub(super) registry: Arc<Registry>,
    pub name: Name,
    pub dir: VmDir,
    pub(super) tenure: Arc<()>,
    filled: bool,
}

impl Registry {
    pub fn new(folder: PathBuf, record_key: Arc<RecordKey>) -> Self {
        Self { folder, record_key, state: Mutex::default() }
    }

    pub fn reserve(self: &Arc<Self>, name: Name) -> Result<Reservation> {
        let mut state = self.state.lock();
        if state.names.contains_key(&name) {
            return Err(Error::VmExists(name));
        }
        state.names.insert(name.clone(), None);
        Ok(self.reservation(name))
    }

    /// Reserves `stem` with a random ending.
    pub fn reserve_like(self: &Arc<Self>, stem: &str) -> Result<Reservation> {
        loop {
            let random = getrandom::u32()
                .map_err(|e| Error::system("pick a name")(std::io::Error::other(e)))?;
            let name = format!("{stem:.*}-{:06x}", Name::MAX_LEN - 7, random >> 8);
            if let Ok(reservation) = self.reserve(name.parse()?) {
                return Ok(reservation);
            }
        }
    }

    pub fn get(&self, name: &Name) -> Result<Arc<Vm>> {
        self.state
            .lock()
            .names
            .get(name)
            .cloned()
            .flatten()
            .ok_or_else(|| Error::UnknownVm(name.clone()))
    }

    pub fn all(&self) -> Vec<Arc<Vm>> {
        self.state.lock().names.values().flatten().cloned().collect()
    }

    /// Puts `new`, from another registry, in the place of `asked` or of what has replaced that
    /// since, and ends it. One rename swaps their folders, so at no moment does this service or the
    /// next find neither. On failure `new` is stopped.
    pub async fn exchange(self: &Arc<Self>, asked: &Vm, new: Arc<Vm>) -> Result<Arc<Vm>> {
        let name = &asked.name;
        let other_place = new.vacate().ok_or(Error::ShuttingDown)?;
        let swap = || {
            let mut state = self.state.lock();
            let is_closed = state.closed;
            let slot = state.names.get_mut(name).and_then(Option::as_mut);
            let slot = slot.filter(|vm| Arc::ptr_eq(&vm.tenure, &asked.tenure));
            let stopped = || Error::VmEnded { name: name.clone(), reason: STOPPED.to_owned() };
            let slot = slot.ok_or_else(stopped)?;
            let old = Some(slot.clone()).filter(|_| !is_closed).ok_or(Error::ShuttingDown)?;
            let mut has_dir = old.has_dir.lock();
            old.dir.exchange(&other_place.dir)?;
            *has_dir = false;
            drop(has_dir);
            new.undertaker.iter().for_each(AbortHandle::abort);
            let mut place = self.reservation(name.clone());
            place.tenure = old.tenure.clone();
            *slot = Vm::new(&place, new.record(), new.counters.clone(), new.process.clone());
            place.abandon();
            slot.watch_expiry();
            Ok((slot.clone(), old))
        };
        let swapped = swap();
        swapped.as_ref().map_or(&new, |(_, old)| old).kill(REPLACED).await;
        swapped.map(|(moved, _)| moved)
    }

    /// Lets no more VMs start.
    pub fn close(&self) {
        self.state.lock().closed = true;
    }

    pub async fn stop_all(&self) {
        join_all(self.all().iter().map(Vm::stop)).await;
    }

    fn reservation(self: &Arc<Self>, name: Name) -> Reservation {
        let dir = VmDir(self.folder.join(name.as_str()), self.record_key.clone());
        Reservation { registry: self.clone(), name, dir, tenure: Arc::default(), filled: false }
    }
}

impl Vm {
    /// Takes it out of its registry, and gives its place, unless that is another's by now.
    pub fn vacate(self: &Arc<Self>) -> Option<Reservation> {
        let registry = self.registry.upgrade()?;
        registry.state.lock().names.get_mut(&self.name)?.take_if(|own| Arc::ptr_eq(own, self))?;
        *self.has_dir.lock() = false;
        Some(registry.reservation(self.name.clone()))
    }

    /// Stops the VM at the time in its record. Call it again when that changes.
    pub fn watch_expiry(self: &Arc<Self>) {
        let mut timer = self.expiry.lock();
        *timer = JoinSet::new();
        let Some(expires) = self.record.lock().expires else { return };
        let vm = Arc::downgrade(self);
        timer.spawn(async move {
            sleep(expires.duration_since(SystemTime::now()).unwrap_or_default()).await;
            let Some(vm) = vm.upgrade() else { return };
            tracing::info!(vm = %vm.name, "stopping a VM whose time to live is over");
            // This task ends with the VM, and the removal must not.
            tokio::spawn(async move { vm.stop().await });
        });
    }
}

impl Reservation {
    /// Keeps the name taken and the folder as it is, with no VM to show for them.
    pub fn abandon(mut self) {
        self.filled = true;
    }

    /// Frees the name of a folder that has been moved away.
    pub fn release(mut self) {
        self.registry.state.lock().names.remove(&self.name);
        self.filled = true;
    }

    /// `process` is `None` for a VM that has ended.
    pub fn fill(
        mut self,
        record: Record,
        counters: Arc<Mutex<Counters>>,
        process: Option<Arc<Watched>>,
    ) -> Result<Arc<Vm>> {
        let vm = Vm::new(&self, record, counters, process);
        let mut state = self.registry.state.lock();
        if state.closed {
            drop(state);
            return Err(Error::ShuttingDown);
        }
        state.names.insert(self.name.clone(), Some(vm.clone()));
        self.filled = true;
        vm.watch_expiry();
        Ok(vm)
    }

    /// Moves a VM here from another name, with its folder. On failure it is stopped.
    pub async fn receive(self, vm: Arc<Vm>) -> Result<Arc<Vm>> {
        let moved = vm.dir.move_to(&self.dir);
        match moved.and_then(|()| self.fill(vm.record(), vm.counters.clone(), vm.process.clone())) {
            Ok(moved) => {
                vm.undertaker.iter().for_each(AbortHandle::abort);
                vm.vacate().into_iter().for_each(Self::release);
                Ok(moved)
            }
            Err(error) => {
                vm.stop().await;
                Err(error)
            }
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if !self.filled {
            self.dir.remove();
            self.registry.state.lock().names.remove(&self.name);
        }
    }
}
