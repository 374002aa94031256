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
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures::{FutureExt, TryFutureExt};
use mvm_store::Progress;
use mvm_vmm::RateLimits;
use mvm_wire::Fd;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::sleep::Cause;
use super::tidy::TIDY_INTERVAL;
use super::{Lifecycle, idle};
use crate::error::{Error, Result};
use crate::network::waiting;
use crate::record::AttachedVolume;
use crate::stopwatch::Stopwatch;
use crate::vm::{Notice, Notices, State, Vm, VmView};
use crate::vmm::{Marker, VmmProcess};

/// How long a VM runs, or has been ended, before the writes that its guest has not synced are synced
/// and its bases are pinned. Most VMs are gone by then, and cost neither.
const SETTLING_TIME: Duration = Duration::from_secs(3);
/// The first and the longest delay before a restart. It doubles while the VM keeps ending early.
const MIN_RESTART_DELAY: Duration = Duration::from_millis(100);
const MAX_RESTART_DELAY: Duration = Duration::from_secs(60);
/// A VM that has run for this long is restarted after the first delay.
const HEALTHY_RUN: Duration = Duration::from_secs(10);
/// How long clients wait for a VM that cannot be woken before they are turned away.
const WAKE_PATIENCE: Duration = Duration::from_secs(30);
/// Delay after a wake or a sleep has failed.
const RETRY_DELAY: Duration = Duration::from_secs(1);

impl Lifecycle {
    /// Acts on the owners' notices. Call it once the VMs have been adopted. It never returns.
    pub async fn supervise(self: Arc<Self>, Notices(mut notices): Notices) {
        tokio::spawn(self.clone().keep_tidy());
        while let Some(notice) = notices.recv().await {
            let this = self.clone();
            match notice {
                Notice::Changed(vm, view) => this.tend(vm, *view),
                Notice::Retired(vm, record) if record.source.store.is_some() => {
                    tokio::spawn(async move {
                        let volumes = &this.launcher.volumes;
                        log(&vm, volumes.release_unused_among(record.source.claims()).await);
                        this.unpin_removed(&vm, &record).await;
                    });
                }
                Notice::Retired(..) => {}
                Notice::WakeWanted(vm, reply) => {
                    let wake = async move { this.wake(&vm, None, Stopwatch::start()).await };
                    tokio::spawn(wake.map(|woken| drop(reply.send(woken.map(drop)))));
                }
            }
        }
    }

    /// Spawns the tasks for the state in `view`. Each ends with that state.
    fn tend(self: Arc<Self>, vm: Vm, view: VmView) {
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
                    tokio::spawn(async move { this.tend_files_of_ended(&vm, &view).await });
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

    async fn sleep_when_idle(&self, vm: &Vm, vmm: &VmmProcess, period: Duration) {
        while vmm.exit().is_none() {
            let sleep_once = async {
                let events = idle::wait_until_idle(vm, vmm, period).await?;
                // A sleep would end a checkpoint early, and the next wake the save that follows.
                self.launcher.volumes.wait_for_saves(vm.view().record.source.claims()).await;
                let _transition = vm.lock_for_transition().await;
                if vm.view().state.vmm() != Some(vmm) || vm.last_use().elapsed() < period {
                    return Ok(());
                }
                let (cause, progress) = (Cause::Idle { events }, Progress::default());
                Box::pin(self.put_to_sleep(vm, None, cause, &progress)).await
            };
            if let Err(error) = sleep_once.await {
                log(vm, Err(error));
                sleep(RETRY_DELAY).await;
            }
        }
    }

    /// The VM's work is boxed, since thousands of these futures may be waiting.
    async fn wake_for_clients(&self, vm: &Vm, view: &VmView, listeners: &[Fd]) {
        let mut failing_since = None;
        loop {
            tokio::select! {
                biased;
                () = vm.changed_from(view) => return,
                () = waiting::wait_for_client(listeners) => {}
            }
            let Err(error) = Box::pin(self.wake(vm, None, Stopwatch::start())).await else {
                return;
            };
            if matches!(error, Error::ShuttingDown) {
                return;
            } else if failing_since.is_none() {
                tracing::warn!(vm = %vm.name(), "a client waits, and the VM cannot be woken: {error}");
            }
            if failing_since.get_or_insert_with(Instant::now).elapsed() > WAKE_PATIENCE {
                waiting::turn_clients_away(listeners);
                failing_since = None;
            }
            tokio::select! {
                () = vm.changed_from(view) => return,
                () = sleep(RETRY_DELAY) => {}
            }
        }
    }

    async fn tend_files_of_ended(&self, vm: &Vm, view: &VmView) {
        log(vm, self.launcher.volumes.release_unused_among(view.record.source.claims()).await);
        let mut delay = SETTLING_TIME;
        loop {
            tokio::select! {
                () = vm.changed_from(view) => return,
                () = sleep(delay) => {}
            }
            let _no_transition = vm.exclude_transitions().await;
            if vm.has_changed_from(view) || self.keep_files(view).await {
                return;
            }
            delay = TIDY_INTERVAL.max(delay * 2);
        }
    }

    /// Frees what the last sleep of a VM that has ended has left in the store.
    async fn unpin_memory(&self, vm: &Vm, view: &VmView) -> Result<()> {
        let _no_transition = vm.exclude_transitions().await;
        if vm.has_changed_from(view) {
            return Ok(());
        }
        self.pins.remove(&view.record.pin_name(&view.name)?).await
    }

    /// Makes an ended VM's files safe from a power cut and from collection. Returns whether that worked.
    pub(super) async fn keep_files(&self, view: &VmView) -> bool {
        if !view.record.source.has_disk_indexes {
            return true;
        }
        let (dir, _writing) = (view.dir.clone(), self.capturer.writes.begin().await);
        let keep = async {
            // Its volumes' folders go with their claims.
            let mut source = view.record.source.clone();
            source
                .volumes
                .drain(..)
                .for_each(|volume| source.layout.disks[volume.disk].0.read_only = true);
            let disks = self.launcher.registry.disks(&dir, &source)?;
            spawn_blocking(move || disks.sync().and_then(|()| dir.sync_all())).await??;
            self.pins.pin_bases(view).await
        };
        let warn =
            |error: &Error| tracing::warn!(vm = %view.name, "its files may not last: {error}");
        keep.await.inspect_err(warn).is_ok()
    }

    async fn restart_by_policy(&self, vm: &Vm, view: &VmView) {
        let (record, exit_code) = (&view.record, view.exit().map_or(0, |exit| exit.code()));
        if record.started().elapsed().is_ok_and(|ran| ran > HEALTHY_RUN) {
            vm.early_ends().store(0, Relaxed);
        }
        let mut restarts = record.restarts;
        while record.instance.restart.is_some_and(|policy| policy.restarts(exit_code, restarts)) {
            let early_ends = vm.early_ends().fetch_add(1, Relaxed);
            let delay =
                MIN_RESTART_DELAY.saturating_mul(1 << early_ends.min(16)).min(MAX_RESTART_DELAY);
            tokio::select! {
                () = vm.changed_from(view) => return,
                () = sleep(delay) => {}
            }
            let _transition = vm.lock_for_transition().await;
            if vm.has_changed_from(view) || view.dir.has_marker(Marker::Killed) {
                return;
            }
            restarts += 1;
            match Box::pin(self.launcher.boot_again(vm, view, None, None, restarts)).await {
                Ok(()) | Err(Error::ShuttingDown) => return,
                Err(error) => tracing::warn!(vm = %vm.name(), "cannot restart it: {error}"),
            }
        }
    }

    /// Syncs and pins all that a new start after a power cut would need.
    async fn make_durable(&self, vm: &Vm, view: &VmView, vmm: &VmmProcess) -> Result<()> {
        let sync_folder = async || {
            let dir = vmm.dir().clone();
            spawn_blocking(move || dir.sync_all()).await?.map_err(|error| vmm.ended_or(error))
        };
        // A service never starts a VM again.
        if view.managed_by().is_some() {
            return Ok(());
        } else if view.record.source.is_clone() {
            // A clone's start does not wait for the disk, but its guest may sync files from now on.
            vm.start_finished(view).await;
            sync_folder().await?;
        }
        tokio::select! {
            _ = vmm.ended() => return Ok(()),
            () = sleep(SETTLING_TIME) => {}
        }
        // A clone has its limits from its snapshot, so only its VMM knows them.
        let limits = vmm.call("reach", |vmm| vmm.status()).await?.limits;
        if limits != RateLimits::default() && vm.view().record.source.boot.limits != limits {
            vm.edit_record(vmm, |record| record.source.boot.limits = limits).await?;
        }
        if view.record.source.has_disk_indexes {
            vmm.call("sync the disks of", |vmm| vmm.flush_disks()).await?;
        }
        sync_folder().await?;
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
}

/// Repeats `attempt` with growing delays until it succeeds, or the VM has left the process in `view`.
/// The work is boxed, since thousands of these futures may be waiting.
async fn repeat_until_done<F>(vm: &Vm, view: &VmView, attempt: impl Fn() -> F)
where
    F: Future<Output = Result<()>>,
{
    let mut delay = RETRY_DELAY;
    while let Err(error) = Box::pin(attempt()).await {
        if matches!(error, Error::ShuttingDown) {
            return;
        } else if delay == RETRY_DELAY {
            tracing::warn!(vm = %vm.name(), "{error}");
        }
        tokio::select! {
            () = vm.changed_from(view) => return,
            () = sleep(delay) => delay = TIDY_INTERVAL.min(delay * 2),
        }
    }
}

/// Logs a failure, unless the VM's end has caused it.
fn log(vm: &Vm, result: Result<()>) {
    match result {
        Ok(()) | Err(Error::VmEnded { .. } | Error::ShuttingDown) => {}
        Err(error) => tracing::warn!(vm = %vm.name(), "{error}"),
    }
}
