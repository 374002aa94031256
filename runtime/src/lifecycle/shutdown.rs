//! What a shutdown of the daemon does with the VMs, unless it leaves them running.

use std::time::Duration;

use futures::future::join_all;
use futures::{StreamExt, stream};
use mvm_store::{Progress, Store};
use tokio::time::timeout;

use super::sleep::Cause;
use super::{Lifecycle, kill};
use crate::error::{Error, Result};
use crate::vm::{Readiness, Vm};

/// How many VMs are saved at once. Each save uses several cores.
const PARALLEL_SLEEPS: usize = 4;
/// How many VMs are removed at once. A removal mostly waits for a process or for the store.
const PARALLEL_REMOVALS: usize = 64;
/// How long a shutdown waits for a wake or a start that is under way.
const TRANSITION_TIMEOUT: Duration = Duration::from_secs(120);

impl Lifecycle {
    /// Puts each running VM to sleep, and saves the volumes. A VM that cannot be saved is left
    /// running, and the error names it. Close the registry first.
    pub async fn put_all_to_sleep(&self, caller: Option<&Store>) -> Result<()> {
        let registry = &self.launcher.registry;
        let (kept, of_services): (Vec<Vm>, Vec<Vm>) =
            registry.named().into_iter().partition(|vm| vm.view().managed_by().is_none());
        join_all(of_services.iter().chain(&registry.unnamed()).map(Vm::stop)).await;
        let shut_down = |vm: Vm| async move {
            let error = self.shut_down(&vm, caller).await.err()?;
            Some(format!("{} ({error})", vm.name()))
        };
        let failures = stream::iter(kept).map(shut_down).buffer_unordered(PARALLEL_SLEEPS);
        let failures: Vec<String> =
            failures.collect::<Vec<_>>().await.into_iter().flatten().collect();
        let mut saved = self.tidy_up().await;
        for vm in registry.named().iter().map(Vm::view).filter(|vm| vm.is_asleep()) {
            saved = saved.and(self.save_volumes_of_sleeper(&vm).await);
        }
        if failures.is_empty() { saved } else { Err(Error::LeftRunning(failures.join(", "))) }
    }

    /// Stops every VM, whatever its state. Only what the VMs wrote to volumes is kept. It fails if a
    /// volume's writes are still only on this host.
    pub async fn remove_all(&self) -> Result<()> {
        let registry = &self.launcher.registry;
        let remove = |vm: Vm| async move { drop(self.remove(&vm, true).await) };
        stream::iter(registry.named()).for_each_concurrent(PARALLEL_REMOVALS, remove).await;
        registry.stop_all().await;
        self.tidy_up().await
    }

    async fn shut_down(&self, vm: &Vm, caller: Option<&Store>) -> Result<()> {
        if vm.view().record.instance.never_save {
            return self.remove(vm, true).await;
        }
        let locked = timeout(TRANSITION_TIMEOUT, vm.lock_for_transition()).await;
        let (_transition, view) =
            (locked.map_err(|_| Error::Booting(vm.name().clone()))?, vm.view());
        let result = match view.state.vmm() {
            // Its first start has not returned, so no caller relies on what it has done.
            Some(vmm) if view.readiness != Readiness::Ready => {
                kill::cut_power(vmm).await;
                Ok(())
            }
            Some(_) => self.put_to_sleep(vm, caller, Cause::Shutdown, &Progress::default()).await,
            None => Ok(()),
        };
        let view = vm.view();
        if view.exit().is_some() {
            if let Err(error) = self.sync_and_pin(&view).await {
                tracing::warn!(vm = %view.name, "its files may not last: {error}");
            }
            return Ok(());
        }
        result
    }
}
