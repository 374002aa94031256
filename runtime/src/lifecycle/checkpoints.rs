//! Saves the volumes of a running VM at intervals, which bounds what the loss of its host would cost.

use std::time::Duration;

use futures::FutureExt;
use mvm_store::ClaimId;
use mvm_vmm::CheckpointRequest;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, sleep_until};

use super::Lifecycle;
use crate::error::{Error, Result};
use crate::vm::Vm;
use crate::vmm::VmmProcess;

/// Delay after a checkpoint has failed, unless the interval is shorter.
const RETRY_DELAY: Duration = Duration::from_secs(30);

impl Lifecycle {
    /// Saves the volume that is the VM's disk number `disk` until `vmm` ends. The interval counts from
    /// the volume's last save, so a VM that often sleeps and wakes gets its checkpoints too.
    pub(super) async fn checkpoint_volume(
        &self,
        vm: &Vm,
        vmm: &VmmProcess,
        disk: usize,
        claim: &ClaimId,
    ) {
        let (mut is_previous_stored, mut has_warned) = (false, false);
        while let Some(saved_at) = self.launcher.volumes.saved_at(claim) {
            let interval =
                self.launcher.settings.load().map_or(RETRY_DELAY, |it| it.volume_save_interval);
            tokio::select! {
                biased;
                _ = vmm.ended() => return,
                () = sleep_until(saved_at + interval) => {}
            }
            let saved = Box::pin(self.checkpoint(vm, vmm, disk, claim, is_previous_stored)).await;
            is_previous_stored = saved.is_ok();
            match saved {
                Err(error) if vmm.exit().is_none() => {
                    if !std::mem::replace(&mut has_warned, true) {
                        tracing::warn!(vm = %vm.name(), "{error}");
                    }
                    sleep(interval.min(RETRY_DELAY)).await;
                }
                _ => has_warned = false,
            }
        }
    }

    async fn checkpoint(
        &self,
        vm: &Vm,
        vmm: &VmmProcess,
        disk: usize,
        claim: &ClaimId,
        is_previous_stored: bool,
    ) -> Result<()> {
        let source = &vm.view().record.source;
        let store =
            source.store.as_ref().ok_or_else(|| Error::Invalid("it has no store".to_owned()))?;
        let disks = || self.launcher.registry.disks(vmm.dir(), source);
        let seal = async {
            let disks = disks()?;
            let (disk, overlay) = spawn_blocking(move || disks.new_overlay_of(disk)).await??;
            let request = CheckpointRequest { disk, overlay, is_previous_stored };
            vmm.call("save a volume of", move |vmm| vmm.checkpoint(request)).await
        };
        let saved = self
            .launcher
            .volumes
            .save_while_running(claim, store, seal, vmm.ended().map(drop))
            .await;
        disks()?.prune_later();
        saved
    }
}
