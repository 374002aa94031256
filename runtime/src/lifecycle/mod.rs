//! What happens to a VM beyond one process: sleep and wake, a kill, a new start on its files, and its
//! removal.
//!
//! Each of these takes several steps. A VM's transition lock lets only one of them run at a time, and
//! the VM's owner task makes the one change that commits it.

mod checkpoints;
mod durability;
mod files;
mod idle;
mod kill;
mod own_store;
mod pins;
mod restart;
mod retry;
mod shutdown;
mod sleep;
mod supervise;
mod tidy;

use std::sync::Arc;
use std::time::Duration;

use mvm_api::{Restored, StartVm};
use mvm_store::Store;
use tokio::time::timeout;

pub use self::files::FileAccess;
pub use self::pins::Pins;
use crate::capture::Capturer;
use crate::error::{Error, Result};
use crate::launch::Launcher;
use crate::stopwatch::Stopwatch;
use crate::vm::{Vm, VmView};

/// How long a removal waits for the store to remove the VM's pin.
const UNPIN_TIMEOUT: Duration = Duration::from_secs(3);

/// Takes VMs through their transitions, on request and by their policies.
pub struct Lifecycle {
    pub launcher: Arc<Launcher>,
    pub capturer: Arc<Capturer>,
    pub pins: Pins,
}

impl Lifecycle {
    /// Wakes a VM. Returns `None` if it was awake.
    pub async fn wake(
        &self,
        vm: &Vm,
        caller: Option<&Store>,
        watch: Stopwatch,
    ) -> Result<Option<Restored>> {
        let _transition = vm.lock_for_transition().await;
        vm.note_use();
        let view = vm.view();
        match view.exit() {
            Some(exit) => {
                let (name, reason) = (view.name.clone(), exit.reason);
                Err(Error::VmEnded { reason: format!("{reason}; run `mvm start {name}`"), name })
            }
            None => self.wake_if_asleep(vm, &view, caller, watch).await,
        }
    }

    /// The transition lock must be held.
    async fn wake_if_asleep(
        &self,
        vm: &Vm,
        view: &VmView,
        caller: Option<&Store>,
        watch: Stopwatch,
    ) -> Result<Option<Restored>> {
        if !view.is_asleep() {
            return Ok(None);
        }
        let store = own_store::choose(view, caller).await;
        self.launcher.wake(vm, view, store, watch).await.map(Some)
    }

    /// Boots a VM that has ended, on the files that it has left. A sleeping VM is woken, and a running
    /// one is left as it is.
    pub async fn start(&self, vm: &Vm, request: StartVm, caller: Option<&Store>) -> Result<()> {
        let _transition = vm.lock_for_transition().await;
        let view = vm.view();
        if view.exit().is_none() {
            return self.wake_if_asleep(vm, &view, caller, Stopwatch::start()).await.map(drop);
        }
        let store = own_store::choose(&view, caller).await;
        self.launcher.boot_again(vm, &view, request.kernel, store, 0).await
    }

    /// Removes a VM, and waits until its volumes are saved. Unless `force` is set, it must have ended.
    pub async fn remove(&self, vm: &Vm, force: bool) -> Result<()> {
        let view = vm.view();
        if !force && view.exit().is_none() {
            return Err(Error::NotEnded(vm.name().clone()));
        }
        if view.record.source.claims().next().is_some() && view.state.vmm().is_some() {
            // This lets the guest write out what it has not synced.
            kill::end_process(vm, &view, None).await;
        }
        if !vm.stop().await {
            return Err(Error::UnknownVm(vm.name().clone()));
        }
        // The supervisor does these steps for every removed VM. Doing them here too lets the caller
        // wait for them, and see why a volume is not saved.
        let record = vm.view().record;
        let released = self.launcher.volumes.release_unused_among(record.source.claims()).await;
        if self.pins.exists(&record.pin_name(vm.name())?) {
            let _ = timeout(UNPIN_TIMEOUT, self.unpin_removed(vm, &record)).await;
        }
        released
    }
}
