//! Which VM has which name.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use futures::future::join_all;
use mvm_store::Name;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::{Vm, VmDir};
use crate::error::{Error, Result};

pub(crate) struct Registry {
    folder: PathBuf,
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
    registry: Arc<Registry>,
    pub name: Name,
    pub dir: VmDir,
    filled: bool,
}

impl Registry {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, state: Mutex::default() }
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

    /// Ends a VM, removes its files and frees its name.
    pub async fn stop(self: &Arc<Self>, vm: &Arc<Vm>) {
        vm.kill("it was stopped").await;
        let mut state = self.state.lock();
        // By now the name may be another VM's.
        let slot = state.names.get_mut(&vm.name);
        let removed = slot.and_then(|slot| slot.take_if(|own| Arc::ptr_eq(own, vm)));
        drop(state);
        if removed.is_some() {
            drop(self.reservation(vm.name.clone()));
        }
    }

    /// Stops the VM at the time in its record. Call it again when that changes.
    pub fn watch_expiry(self: &Arc<Self>, vm: &Arc<Vm>) {
        let mut timer = vm.expiry.lock();
        *timer = JoinSet::new();
        let Some(expires) = vm.record.lock().expires else { return };
        let (registry, vm) = (self.clone(), Arc::downgrade(vm));
        timer.spawn(async move {
            sleep(expires.duration_since(SystemTime::now()).unwrap_or_default()).await;
            let Some(vm) = vm.upgrade() else { return };
            tracing::info!("stopping the VM {}, whose time to live is over", vm.name);
            // This task ends with the VM, and the removal must not.
            tokio::spawn(async move { registry.stop(&vm).await });
        });
    }

    /// Lets no more VMs start.
    pub fn close(&self) {
        self.state.lock().closed = true;
    }

    pub async fn stop_all(self: &Arc<Self>, vms: &[Arc<Vm>]) {
        join_all(vms.iter().map(|vm| self.stop(vm))).await;
    }

    fn reservation(self: &Arc<Self>, name: Name) -> Reservation {
        let dir = VmDir(self.folder.join(name.as_str()));
        Reservation { registry: self.clone(), name, dir, filled: false }
    }
}

impl Reservation {
    /// Keeps the name taken and the folder as it is, with no VM to show for them.
    pub fn abandon(mut self) {
        self.filled = true;
    }

    pub fn fill(mut self, vm: Arc<Vm>) -> Result<Arc<Vm>> {
        let mut state = self.registry.state.lock();
        if state.closed {
            drop(state);
            return Err(Error::ShuttingDown);
        }
        state.names.insert(self.name.clone(), Some(vm.clone()));
        self.filled = true;
        Ok(vm)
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
