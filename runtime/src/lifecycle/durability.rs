//! Keeps a VM's files safe from a power cut, and the maps under them safe from collection.

use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::Lifecycle;
use super::retry::{log, repeat_until_done};
use crate::error::Result;
use crate::vm::{Vm, VmView};
use crate::vmm::VmmProcess;

/// How long a VM runs, or has been ended, before its bases are pinned. Most VMs are gone by then.
const SETTLING_TIME: Duration = Duration::from_secs(3);

impl Lifecycle {
    /// Syncs and pins all that a new start of a running VM would need after a power cut.
    pub(super) async fn make_durable(
        &self,
        vm: &Vm,
        view: &VmView,
        vmm: &VmmProcess,
    ) -> Result<()> {
        // A service never starts a VM again.
        if view.managed_by().is_some() {
            return Ok(());
        }
        let source = &view.record.source;
        if !source.syncs_at_first_start() {
            vm.start_finished(view).await;
            let dir = vmm.dir().clone();
            spawn_blocking(move || dir.sync_all()).await?.map_err(|error| vmm.ended_or(error))?;
            if source.has_disk_indexes {
                vmm.call("sync the disks of", |vmm| vmm.flush_disks()).await?;
            }
        }
        tokio::select! {
            _ = vmm.ended() => return Ok(()),
            () = sleep(SETTLING_TIME) => {}
        }
        let pin = || async {
            let _no_transition = vm.exclude_transitions().await;
            if vm.has_changed_from(view) || vmm.exit().is_some() {
                return Ok(());
            }
            let _writing = self.capturer.writes.begin().await;
            self.pins.pin_bases(view).await
        };
        repeat_until_done(vm, view, pin).await;
        Ok(())
    }

    /// Releases the volumes of a VM that has ended, and then syncs and pins its files.
    pub(super) async fn keep_files_of_ended(&self, vm: &Vm, view: &VmView) {
        log(vm, self.launcher.volumes.release_unused_among(view.record.source.claims()).await);
        tokio::select! {
            () = vm.changed_from(view) => return,
            () = sleep(SETTLING_TIME) => {}
        }
        let keep = || async {
            let _no_transition = vm.exclude_transitions().await;
            if vm.has_changed_from(view) { Ok(()) } else { self.sync_and_pin(view).await }
        };
        repeat_until_done(vm, view, keep).await;
    }

    /// Frees what the last sleep of a VM that has ended has left in the store.
    pub(super) async fn unpin_memory(&self, vm: &Vm, view: &VmView) -> Result<()> {
        let _no_transition = vm.exclude_transitions().await;
        if vm.has_changed_from(view) {
            return Ok(());
        }
        self.pins.remove(&view.record.pin_name(&view.name)?).await
    }

    /// Makes an ended VM's files safe from a power cut and from collection.
    pub(super) async fn sync_and_pin(&self, view: &VmView) -> Result<()> {
        if !view.record.source.has_disk_indexes {
            return Ok(());
        }
        let (dir, _writing) = (view.dir.clone(), self.capturer.writes.begin().await);
        // The volumes are marked read-only so that `sync` skips them. Their files are in the claims'
        // folders, which may be gone.
        let mut source = view.record.source.clone();
        source
            .volumes
            .drain(..)
            .for_each(|volume| source.layout.disks[volume.disk].0.read_only = true);
        let disks = self.launcher.registry.disks(&dir, &source)?;
        spawn_blocking(move || disks.sync().and_then(|()| dir.sync_all())).await??;
        self.pins.pin_bases(view).await
    }
}
