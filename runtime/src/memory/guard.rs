//! Keeps oversubscribed VMs from reaching the OOM killer, which would end one with its unsaved work.
//!
//! | Available memory | What is done |
//! | --- | --- |
//! | Less than one and a half reserves | The page handler gives up shared pages |
//! | Less than the reserve | Starts are refused, and preloaded VMMs are ended |
//! | Less than half of it | Each VM that has grown since the reserve was touched is paused |
//! | The reserve again | The paused VMs are resumed |

use std::collections::HashMap;
use std::num::NonZero;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::time::sleep;

use super::headroom::{Headroom, used_by_vmm};
use super::{MIN_CACHE_BYTES, MemoryLedger};
use crate::pager::Pager;
use crate::settings::{HostSettings, SettingsSource};
use crate::vm::{PauseReason, Registry, State, VmView};

/// The bytes that one core can fault in per second, rounded up. It sets how often memory is measured.
const WRITE_RATE: u64 = 4 << 30;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(5);
const LONGEST_INTERVAL: Duration = Duration::from_secs(1);
/// The guard sleeps at least this many times as long as it works, however many VMs there are.
const SLEEP_TO_WORK: u32 = 4;
/// Delay between changes of the page handler's budget.
const BUDGET_INTERVAL: Duration = Duration::from_millis(100);
/// A VM that has taken no more than this counts as idle.
const IDLE_GROWTH: u64 = 256 << 10;
/// How long the settings are used before they are read again.
const SETTINGS_INTERVAL: Duration = Duration::from_millis(100);

/// The headroom under the nearest limit, and the settings that it was measured with.
type Measurement = Option<(Headroom, Arc<HostSettings>)>;

/// The task that the docs call the memory guard. It measures the host's memory, and acts as the table above says.
pub struct MemoryPressureMonitor {
    pub registry: Arc<Registry>,
    pub ledger: Arc<MemoryLedger>,
    pub pager: Arc<Pager>,
    pub settings: SettingsSource,
}

impl MemoryPressureMonitor {
    /// Never returns. The page handler's budget has a loop of its own, so that a handler which is slow
    /// to answer delays no pause.
    pub async fn run(self) {
        // The second is how many bytes the page handler held when it was last asked.
        let (measurements, shared_bytes) = (watch::Sender::new(None), AtomicU64::new(0));
        tokio::join!(
            self.watch_vms(&measurements, &shared_bytes),
            fit_shared_pages(&self.pager, measurements.subscribe(), &shared_bytes)
        );
    }

    async fn watch_vms(&self, measurements: &watch::Sender<Measurement>, shared_bytes: &AtomicU64) {
        let cores = thread::available_parallelism().map_or(1, NonZero::get) as u64;
        // What each VMM, by its pid, held when the reserve was first touched.
        let mut baselines = HashMap::new();
        let (mut settings, mut next_read) = (None, Instant::now());
        loop {
            let began = Instant::now();
            if began >= next_read {
                // While the file has a mistake, the last good settings hold.
                settings = self.settings.load().ok().map(Arc::new).or(settings);
                next_read = began + SETTINGS_INTERVAL;
            }
            let headrooms = measure(
                &self.registry,
                &self.ledger,
                settings.as_deref(),
                shared_bytes.load(Relaxed),
            );
            let until_pause =
                headrooms.iter().map(Headroom::above_minimum).min().unwrap_or(i64::MAX);
            let nearest = headrooms.into_iter().min_by_key(Headroom::above_reserve);
            let shortage = nearest.as_ref().filter(|headroom| headroom.above_reserve() < 0);
            self.ledger.set_shortage(shortage.map(Headroom::to_string));
            if shortage.is_none() {
                baselines.clear();
            }
            for vm in self.registry.named() {
                let view = vm.view();
                if shortage.is_none() && view.state.pause_reason() == Some(PauseReason::LowMemory) {
                    vm.end_memory_pause();
                }
                if let Some(shortage) = shortage
                    && has_grown(&view, &mut baselines)
                    && until_pause < 0
                    && matches!(view.state, State::Running(_))
                {
                    vm.pause_for_memory(shortage.to_string());
                }
            }
            measurements.send_replace(nearest.zip(settings.clone()));
            let seconds = until_pause.max(0) as f64 / (cores * WRITE_RATE) as f64;
            let interval = Duration::from_secs_f64(seconds.min(LONGEST_INTERVAL.as_secs_f64()));
            sleep(interval.max(SHORTEST_INTERVAL).max(began.elapsed() * SLEEP_TO_WORK)).await;
        }
    }
}

/// The headroom under each limit that applies to VMs. `shared_bytes` is what the page handler holds.
fn measure(
    registry: &Registry,
    ledger: &MemoryLedger,
    settings: Option<&HostSettings>,
    shared_bytes: u64,
) -> Vec<Headroom> {
    if settings.is_some_and(|settings| !settings.memory_guard) {
        return Vec::new();
    }
    let mut all = Vec::from_iter(Headroom::of_machine());
    let Some(settings) = settings else { return all };
    let cgroups = settings.vmm_cgroups.iter().flat_map(|cgroup| cgroup.ancestors());
    all.extend(cgroups.filter_map(Headroom::of_cgroup));
    all.extend(settings.host_memory.map(|limit| {
        let usages = registry.all().into_iter().filter_map(|vm| usage(&vm.view()));
        let preloaded = ledger.preloaded_pids().into_iter().map(|pid| used_by_vmm(pid, true));
        let own_bytes: u64 = usages.map(|(_, bytes)| bytes).chain(preloaded).sum();
        Headroom::new("host_memory".to_owned(), limit, own_bytes + shared_bytes)
    }));
    all
}

/// The pid of a VM's VMM, and the memory that it holds.
fn usage(vm: &VmView) -> Option<(u32, u64)> {
    vm.state.vmm().map(|vmm| (vmm.pid(), used_by_vmm(vmm.pid(), vm.record.source.is_clone())))
}

/// Whether a VM holds more than its baseline. A VM without a baseline gets it now.
fn has_grown(vm: &VmView, baselines: &mut HashMap<u32, u64>) -> bool {
    usage(vm).is_some_and(|(pid, bytes)| {
        let baseline = baselines.entry(pid).or_insert(bytes);
        *baseline = bytes.min(*baseline);
        bytes > *baseline + IDLE_GROWTH
    })
}

/// Caps the page handler's budget so that one and a half reserves stay available. Shared pages can be
/// fetched again, so they give way before any start is refused or any VM is paused.
async fn fit_shared_pages(
    pager: &Pager,
    mut measurements: watch::Receiver<Measurement>,
    shared_bytes: &AtomicU64,
) {
    while measurements.changed().await.is_ok() {
        let Some((headroom, settings)) = measurements.borrow_and_update().clone() else {
            pager.cap_budget(None).await;
            continue;
        };
        let spare = headroom.above_reserve().saturating_sub_unsigned(headroom.reserve() / 2);
        let is_ample = u64::try_from(spare).is_ok_and(|it| it >= settings.limits.memory_budget);
        if is_ample && settings.host_memory.is_none() {
            pager.cap_budget(None).await;
        } else if let Some(report) = pager.try_caches().await {
            // The headroom under `host_memory` was worked out from the previous figure.
            let previous = shared_bytes.swap(report.memory_bytes, Relaxed);
            let held = if settings.host_memory.is_some() { previous } else { report.memory_bytes };
            // VMs that read need some room for their pages, or they would fetch without end.
            let least = MIN_CACHE_BYTES.max(headroom.reserve() / 4);
            let cap = held.saturating_add_signed(spare).max(least);
            pager.cap_budget(Some(cap).filter(|&cap| cap < settings.limits.memory_budget)).await;
        }
        sleep(BUDGET_INTERVAL).await;
    }
}
