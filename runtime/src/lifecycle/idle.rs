//! Puts an idle VM to sleep, and wakes it for its clients.

use std::time::{Duration, Instant};

use mvm_store::Progress;
use mvm_wire::Fd;
use tokio::time::sleep;

use super::Lifecycle;
use super::retry::{RETRY_DELAY, log};
use super::sleep::Cause;
use crate::error::{Error, Result};
use crate::network::waiting;
use crate::process::cpu_time;
use crate::stopwatch::Stopwatch;
use crate::vm::{Vm, VmView};
use crate::vmm::VmmProcess;

/// The share of one core above which a guest counts as busy, though it has no client.
const BUSY_SHARE: f64 = 0.1;
/// The shortest and the longest time between two looks at a VM.
const MIN_INTERVAL: Duration = Duration::from_millis(250);
const MAX_INTERVAL: Duration = Duration::from_secs(10);
/// How long clients wait for a VM that cannot be woken before they are turned away.
const WAKE_PATIENCE: Duration = Duration::from_secs(30);

impl Lifecycle {
    pub(super) async fn sleep_when_idle(&self, vm: &Vm, vmm: &VmmProcess, period: Duration) {
        // A sleep would abort a checkpoint, and a wake the save after that sleep, so a volume might never
        // be saved.
        let is_saving = || self.launcher.volumes.is_saving(vm.view().record.source.claims());
        while vmm.exit().is_none() {
            let sleep_once = async {
                let events = wait_until_idle(vm, vmm, period, is_saving).await?;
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
    pub(super) async fn wake_for_clients(&self, vm: &Vm, view: &VmView, listeners: &[Fd]) {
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
}

/// Waits until the VM has, for all of `period`, had no client and no traffic, hardly used the CPU and
/// not been paused, and `must_wait` is false. Returns its VMM's count of client events.
async fn wait_until_idle(
    vm: &Vm,
    vmm: &VmmProcess,
    period: Duration,
    must_wait: impl Fn() -> bool,
) -> Result<u64> {
    let interval = (period / 4).clamp(MIN_INTERVAL, MAX_INTERVAL);
    let (mut events, mut used) =
        (vmm.clients().await?.events, cpu_time(vmm.pid()).unwrap_or_default());
    let mut idle_since = Instant::now();
    loop {
        let began = Instant::now();
        sleep(interval).await;
        let (clients, now_used) = (vmm.clients().await?, cpu_time(vmm.pid()).unwrap_or_default());
        let computes = now_used.saturating_sub(used) > began.elapsed().mul_f64(BUSY_SHARE);
        if clients.open > 0
            || clients.events != events
            || computes
            || !vm.view().is_ready_and_running()
        {
            idle_since = Instant::now();
        }
        if idle_since.max(vm.last_use()).elapsed() >= period && !must_wait() {
            return Ok(events);
        }
        (events, used) = (clients.events, now_used);
    }
}
