//! The handle through which all other code reaches a pool's owner task.

use std::sync::Arc;

use mvm_api::{Instance, Name, PoolInfo};
use mvm_runtime::{Launcher, Started, Stopwatch, Vm};
use tokio::sync::{mpsc, oneshot, watch};

use super::owner::{Command, PoolView, Reply};
use crate::error::{Error, Result};
use crate::spec::PoolSpec;

/// A handle on one pool. It never comes to mean a later pool that has the same name. Once the pool has
/// been removed, its commands fail with `Error::UnknownPool`.
#[derive(Clone)]
pub(crate) struct Pool {
    pub name: Name,
    pub(super) commands: mpsc::UnboundedSender<Command>,
    pub(super) views: watch::Receiver<PoolView>,
    pub(super) launcher: Arc<Launcher>,
}

impl Pool {
    pub fn spec(&self) -> PoolSpec {
        self.views.borrow().spec.clone()
    }

    pub fn info(&self) -> PoolInfo {
        self.views.borrow().info.clone()
    }

    /// Replaces the spec by what `edit` makes of it, durably. Returns the old spec and the new.
    pub async fn edit(
        &self,
        edit: impl FnOnce(&PoolSpec) -> PoolSpec + Send + 'static,
    ) -> Result<(PoolSpec, PoolSpec)> {
        self.request(|reply| Command::Edit(Box::new(edit), reply)).await
    }

    /// Waits until the pool is full of VMs of its snapshot and has no others, or a refill has failed.
    pub async fn wait_until_full(&self) -> Result<()> {
        self.request(Command::WaitUntilFull).await
    }

    /// Removes the pool's file, stops its VMs and frees its name. The VMs that were taken go on.
    pub async fn remove(&self) -> Result<()> {
        self.request(Command::Remove).await
    }

    /// Starts one VM of `spec`, and says whether it came from the pool. If the pool has none that will
    /// do, or has been removed meanwhile, the VM is restored.
    pub async fn take(
        &self,
        spec: &PoolSpec,
        instance: &Instance,
        watch: Stopwatch,
    ) -> mvm_runtime::Result<(Started, bool)> {
        let launcher = &self.launcher;
        let service = spec.service.as_ref().map(|_| self.name.clone());
        loop {
            let claim =
                launcher.claim(&self.name, &spec.standby, instance.clone(), service.clone())?;
            let Ok(Some(vm)) = self.request(|reply| Command::Pop(spec.clone(), reply)).await else {
                return Ok((launcher.restore_claim(claim, &spec.standby, watch).await?, false));
            };
            if !claim.accepts(&vm) {
                vm.stop().await;
                continue;
            }
            match launcher.take(claim, vm, |unused| self.give_back(unused), watch.clone()).await {
                // It has died in the pool, just now.
                Err(mvm_runtime::Error::VmEnded { .. }) => {}
                other => return other.map(|started| (started, true)),
            }
        }
    }

    fn give_back(&self, vm: Vm) {
        if self.commands.send(Command::GiveBack(vm.clone())).is_err() {
            tokio::spawn(async move { vm.stop().await });
        }
    }

    async fn request<T>(&self, command: impl FnOnce(Reply<T>) -> Command) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        // If the pool is being removed, the command is dropped, and with it `reply`.
        let _ = self.commands.send(command(reply));
        match answer.await {
            Ok(result) => result,
            Err(_) => {
                // The pool is listed until its owner ends, and no caller may hear of its end before that.
                let mut views = self.views.clone();
                while views.changed().await.is_ok() {}
                Err(Error::UnknownPool(self.name.clone()))
            }
        }
    }
}
