//! Tells when a VM has been idle for a while.

use std::time::{Duration, Instant};

use tokio::time::sleep;

use crate::error::Result;
use crate::process::cpu_time;
use crate::vm::Vm;
use crate::vmm::VmmProcess;

/// The share of one core above which a guest counts as busy, though it has no client.
const BUSY_SHARE: f64 = 0.1;
/// The shortest and the longest time between two looks at a VM.
const MIN_INTERVAL: Duration = Duration::from_millis(250);
const MAX_INTERVAL: Duration = Duration::from_secs(10);

/// Waits until the VM has, for all of `period`, had no client and no traffic, hardly used the CPU and
/// not been paused. Returns its VMM's count of client events.
pub(super) async fn wait_until_idle(vm: &Vm, vmm: &VmmProcess, period: Duration) -> Result<u64> {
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
        if idle_since.max(vm.last_use()).elapsed() >= period {
            return Ok(events);
        }
        (events, used) = (clients.events, now_used);
    }
}
