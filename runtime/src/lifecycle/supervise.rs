//! What the daemon does for a VM without being asked, in each of its states.
//!
//! | State | What happens |
//! | --- | --- |
//! | Running | Its files are made durable, and its bases pinned. Its volumes are saved at intervals. With `sleep_after`, it is put to sleep once it is idle. |
//! | Asleep | Its volumes are saved. A client of a published port wakes it. |
//! | Ended | Its volumes are released, its disks' bases are pinned, and its restart policy applies. |
//! | Removed | Its volumes are released, and its pin is removed. |
//!
//! A VM that needs none of this has no task here.

use std::sync::Arc;
use std::time::Duration;

use futures::{FutureExt, TryFutureExt};

use super::Lifecycle;
use super::retry::{log, repeat_until_done};
use crate::record::AttachedVolume;
use crate::stopwatch::Stopwatch;
use crate::vm::{Notice, Notices, State, Vm, VmView};

impl Lifecycle {
    /// Acts on the owners' notices. Call it once the VMs have been adopted. It never returns.
    pub async fn supervise(self: Arc<Self>, Notices(mut notices): Notices) {
        tokio::spawn(self.clone().keep_tidy());
        while let Some(notice) = notices.recv().await {
            let this = self.clone();
            match notice {
                Notice::Changed(vm, view) => this.spawn_tasks_for_state(vm, *view),
                Notice::Retired(vm, record) => {
                    tokio::spawn(async move {
                        let volumes = &this.launcher.volumes;
                        log(&vm, volumes.release_unused_among(record.source.claims()).await);
                        this.unpin_removed(&vm, &record).await;
                    });
                }
                Notice::Expired(vm) => {
                    tokio::spawn(async move { log(&vm, this.remove(&vm, true).await) });
                }
                Notice::WakeWanted(vm, reply) => {
                    let wake = async move { this.wake(&vm, None, Stopwatch::start()).await };
                    tokio::spawn(wake.map(|woken| drop(reply.send(woken.map(drop)))));
                }
            }
        }
    }

    /// Spawns the tasks for the state in `view`. Each ends with that state.
    fn spawn_tasks_for_state(self: Arc<Self>, vm: Vm, view: VmView) {
        let (record, has_files) = (view.record.clone(), view.record.source.has_disk_indexes);
        let parts = || (self.clone(), vm.clone(), view.clone());
        match &view.state {
            State::Asleep(listeners) => {
                if record.source.claims().next().is_some() {
                    let (this, vm, view) = parts();
                    tokio::spawn(async move {
                        repeat_until_done(&vm, &view, || this.save_volumes_of_sleeper(&view)).await;
                    });
                }
                if record.sleep.as_ref().is_some_and(|sleep| sleep.wakes_with_daemon) {
                    let (this, vm, view) = parts();
                    tokio::spawn(async move {
                        let wake = || this.wake(&vm, None, Stopwatch::start()).map_ok(drop);
                        repeat_until_done(&vm, &view, wake).await;
                    });
                }
                if !listeners.is_empty() {
                    let ((this, vm, view), listeners) = (parts(), listeners.clone());
                    tokio::spawn(
                        async move { this.wake_for_clients(&vm, &view, &listeners).await },
                    );
                }
            }
            State::Ended(_) => {
                if has_files {
                    let (this, vm, view) = parts();
                    tokio::spawn(async move { this.keep_files_of_ended(&vm, &view).await });
                } else if record.source.store.is_some() && record.source.layout.disks.is_empty() {
                    let (this, vm, view) = parts();
                    tokio::spawn(async move { log(&vm, this.unpin_memory(&vm, &view).await) });
                }
                if record.restarts_by_policy() {
                    let (this, vm, view) = parts();
                    tokio::spawn(async move { this.restart_by_policy(&vm, &view).await });
                }
            }
            State::Unknown(vmm)
            | State::Running(vmm)
            | State::Paused(vmm, _)
            | State::Capturing(vmm, _) => {
                if has_files || record.restarts_by_policy() {
                    let ((this, vm, view), vmm) = (parts(), vmm.clone());
                    tokio::spawn(
                        async move { log(&vm, this.make_durable(&vm, &view, &vmm).await) },
                    );
                }
                for AttachedVolume { disk, claim, .. } in record.source.volumes.clone() {
                    let (Some(claim), (this, vm, _), vmm) = (claim, parts(), vmm.clone()) else {
                        continue;
                    };
                    tokio::spawn(
                        async move { this.checkpoint_volume(&vm, &vmm, disk, &claim).await },
                    );
                }
                if let Some(period) = record.instance.sleep_after_ms.map(Duration::from_millis) {
                    let ((this, vm, _), vmm) = (parts(), vmm.clone());
                    tokio::spawn(async move { this.sleep_when_idle(&vm, &vmm, period).await });
                }
            }
        }
    }
}
