//! Saves the volumes of a running VM at intervals, which bounds what the loss of its host would cost.

use futures::FutureExt;
use mvm_store::ClaimId;
use mvm_vmm::CheckpointRequest;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, sleep_until};

use super::Lifecycle;
use super::retry::MAX_RETRY_DELAY;
use crate::error::{Error, Result};
use crate::vm::Vm;
use crate::vmm::VmmProcess;
use crate::volumes::Checkpoint;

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
        let (mut last, mut has_warned) = (None, false);
        while let Some(saved_at) = self.launcher.volumes.saved_at(claim) {
            // Each start reports a broken config.toml. Until it is mended, saving too often is safe.
            let interval =
                self.launcher.settings.load().map_or(MAX_RETRY_DELAY, |it| it.volume_save_interval);
            tokio::select! {
                biased;
                _ = vmm.ended() => return,
                () = sleep_until(saved_at + interval) => {}
            }
            match Box::pin(self.checkpoint(vm, vmm, disk, claim, last)).await {
                Ok(stored) => (last, has_warned) = (stored, false),
                Err(error) => {
                    if !std::mem::replace(&mut has_warned, true) && vmm.exit().is_none() {
                        tracing::warn!(vm = %vm.name(), "{}", Error::VolumeUnsaved(claim.volume.clone(), error.into()));
                    }
                    sleep(interval.min(MAX_RETRY_DELAY)).await;
                }
            }
        }
    }

    async fn checkpoint(
        &self,
        vm: &Vm,
        vmm: &VmmProcess,
        disk: usize,
        claim: &ClaimId,
        last: Option<Checkpoint>,
    ) -> Result<Option<Checkpoint>> {
        let source = &vm.view().record.source;
        let store =
            source.store.as_ref().ok_or_else(|| Error::Invalid("it has no store".to_owned()))?;
        let disks = || self.launcher.registry.disks(vmm.dir(), source);
        let seal = |id, since| async move {
            let disks = disks()?;
            let (disk, overlay) = spawn_blocking(move || disks.new_overlay_of(disk)).await??;
            let request = CheckpointRequest { disk, overlay, id, since };
            vmm.call("save a volume of", move |vmm| vmm.checkpoint(request)).await
        };
        let saved = self
            .launcher
            .volumes
            .save_while_running(claim, store, last, seal, vmm.ended().map(drop))
            .await;
        disks()?.prune_later();
        saved
    }
}
