//! Keeps oversubscribed VMs from reaching the OOM killer, which would end one with its unsaved work.
//!
//! | Available memory | What is done |
//! | --- | --- |
//! | Less than one and a half reserves | The page handler gives up shared pages |
//! | Less than the reserve | Starts are refused |
//! | Less than half of it | Each VM that has grown since the reserve was touched is paused |
//! | The reserve again | Those VMs are resumed |

use std::collections::HashMap;
use std::num::NonZero;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::time::sleep;

use super::headroom::{Headroom, used_by_vmm};
use crate::Config;
use crate::config::MIN_CACHE;
use crate::host::Host;
use crate::vm::Vm;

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

/// One measurement, under the limit that is nearest.
type Measured = Option<(Headroom, Arc<Config>)>;

/// Runs for as long as the service does. The page handler has a loop of its own, so that a handler
/// which is slow to answer delays no pause.
pub(crate) async fn guard(host: &Host) {
    let (measurements, shared_bytes) = (watch::Sender::new(None), AtomicU64::new(0));
    tokio::join!(
        watch_vms(host, &measurements, &shared_bytes),
        fit_shared_pages(host, measurements.subscribe(), &shared_bytes)
    );
}

async fn watch_vms(host: &Host, measurements: &watch::Sender<Measured>, shared_bytes: &AtomicU64) {
    let cores = thread::available_parallelism().map_or(1, NonZero::get) as u64;
    // What each VMM, by its pid, held when the reserve was first touched.
    let mut baselines = HashMap::new();
    let mut config = None;
    loop {
        let began = Instant::now();
        // While the file has a mistake, the last good settings hold.
        config = Config::load(&host.home).ok().map(Arc::new).or(config);
        let headrooms = measure(host, config.as_deref(), shared_bytes.load(Relaxed));
        let until_pause = headrooms.iter().map(Headroom::above_minimum).min().unwrap_or(i64::MAX);
        let nearest = headrooms.into_iter().min_by_key(Headroom::above_reserve);
        let shortage = nearest.as_ref().filter(|headroom| headroom.above_reserve() < 0);
        host.ledger.set_shortage(shortage.map(Headroom::to_string));
        match shortage {
            Some(shortage) => {
                let growing = growing_vms(host, &mut baselines);
                growing
                    .iter()
                    .filter(|_| until_pause < 0)
                    .for_each(|vm| vm.pause_for_memory(shortage));
            }
            None => {
                baselines.clear();
                host.vms.all().iter().for_each(Vm::resume_after_memory_pause);
            }
        }
        measurements.send_replace(nearest.zip(config.clone()));
        let seconds = until_pause.max(0) as f64 / (cores * WRITE_RATE) as f64;
        let interval = Duration::from_secs_f64(seconds.min(LONGEST_INTERVAL.as_secs_f64()));
        sleep(interval.max(SHORTEST_INTERVAL).max(began.elapsed() * SLEEP_TO_WORK)).await;
    }
}

/// The headroom under each limit that applies to VMs. `shared_bytes` is what the page handler holds.
fn measure(host: &Host, config: Option<&Config>, shared_bytes: u64) -> Vec<Headroom> {
    if config.is_some_and(|config| !config.memory_guard) {
        return Vec::new();
    }
    let mut all = Vec::from_iter(Headroom::of_machine());
    let Some(config) = config else { return all };
    let cgroups = config.vmm_cgroups.iter().flat_map(|cgroup| cgroup.ancestors());
    all.extend(cgroups.filter_map(Headroom::of_cgroup));
    all.extend(config.host_memory.map(|limit| {
        let vms = host.vms.all().into_iter().chain(host.backstage.all());
        let own_bytes: u64 = vms.filter_map(|vm| usage(&vm)).map(|(_, bytes)| bytes).sum();
        Headroom::new("host_memory".to_owned(), limit, own_bytes + shared_bytes)
    }));
    all
}

/// The pid of a VM's VMM, and the memory that it holds.
fn usage(vm: &Vm) -> Option<(u32, u64)> {
    vm.live_pid().map(|pid| (pid, used_by_vmm(pid, vm.is_clone())))
}

/// The VMs that hold more than their baselines. One without a baseline gets it now.
fn growing_vms(host: &Host, baselines: &mut HashMap<u32, u64>) -> Vec<Arc<Vm>> {
    let mut vms = host.vms.all();
    vms.retain(|vm| {
        usage(vm).is_some_and(|(pid, bytes)| {
            let baseline = baselines.entry(pid).or_insert(bytes);
            *baseline = bytes.min(*baseline);
            bytes > *baseline + IDLE_GROWTH
        })
    });
    vms
}

/// Caps the page handler's budget so that one and a half reserves stay available. Shared pages can be
/// fetched again, so they give way before any start is refused or any VM is paused.
async fn fit_shared_pages(
    host: &Host,
    mut measurements: watch::Receiver<Measured>,
    shared_bytes: &AtomicU64,
) {
    while measurements.changed().await.is_ok() {
        let Some((headroom, config)) = measurements.borrow_and_update().clone() else {
            host.pager.cap_budget(None).await;
            continue;
        };
        let spare = headroom.above_reserve().saturating_sub_unsigned(headroom.reserve() / 2);
        let is_ample = u64::try_from(spare).is_ok_and(|it| it >= config.limits.memory_budget);
        if is_ample && config.host_memory.is_none() {
            host.pager.cap_budget(None).await;
        } else if let Some(report) = host.pager.peek().await {
            // The headroom under `host_memory` was worked out from the previous figure.
            let previous = shared_bytes.swap(report.memory_bytes, Relaxed);
            let held = if config.host_memory.is_some() { previous } else { report.memory_bytes };
            // VMs that read need some room for their pages, or they would fetch without end.
            let least = MIN_CACHE.max(headroom.reserve() / 4);
            let cap = held.saturating_add_signed(spare).max(least);
            host.pager.cap_budget(Some(cap).filter(|&cap| cap < config.limits.memory_budget)).await;
        }
        sleep(BUDGET_INTERVAL).await;
    }
}
