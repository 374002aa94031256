//! The figures that are read at each scrape.

use mvm_api::{PoolInfo, ServiceInfo};
use mvm_pools::{Pools, Services};
use mvm_runtime::{CacheReport, Pager, Registry, Vm, VmView};
use mvm_store::Stores;

use super::Metrics;
use super::samples::{Buckets, Samples, counter, gauge};

/// The components that a scrape reads.
pub(crate) struct Sources<'a> {
    pub registry: &'a Registry,
    pub pager: &'a Pager,
    pub stores: &'a Stores,
    pub pools: &'a Pools,
    pub services: &'a Services,
    pub is_draining: bool,
}

pub(super) async fn take(metrics: &Metrics, sources: Sources<'_>) -> Samples {
    let (report, caches) = tokio::join!(sources.pager.report(), sources.pager.try_caches());
    let mut samples = Samples::default();
    samples
        .metric("build_info", "Always 1")
        .add(&[("version", &env!("CARGO_PKG_VERSION"))], gauge(1));
    samples.metric("draining", "Whether it is leaving").add(&[], gauge(sources.is_draining));
    let vms: Vec<VmView> = sources.registry.named().iter().map(Vm::view).collect();
    let ended = vms.iter().filter(|vm| vm.exit().is_some()).count();
    let asleep = vms.iter().filter(|vm| vm.is_asleep()).count();
    samples
        .metric("vms", "The VMs that `mvm ps` lists")
        .add(&[("state", &"live")], gauge(vms.len() - ended - asleep))
        .add(&[("state", &"asleep")], gauge(asleep))
        .add(&[("state", &"ended")], gauge(ended));
    let paged = vms.iter().filter(|vm| vm.store().is_some() && vm.has_process());
    let stalled = if report.is_answered() { report.stalled_vms() } else { paged.count() };
    samples
        .metric("stalled_vms", "VMs that have waited over a second for a page")
        .add(&[], gauge(stalled));
    samples
        .metric("handler_up", "Whether the page handler answers")
        .add(&[], gauge(report.is_answered()));

    let mut alarms =
        samples.metric("gc_alarms", "Alarms at the last gc or stats through this host");
    for (store, &count) in metrics.alarms.lock().iter() {
        alarms.add(&[("store", store)], gauge(count));
    }
    let mut reads = samples
        .metric("gc_expired_reads", "Reads of expired objects, each of which raises an alarm");
    reads.add(&[("process", &"service")], counter(sources.stores.cache_stats().expired_reads));
    if let Some(caches) = caches {
        reads.add(&[("process", &"handler")], counter(caches.chunks.expired_reads));
        paging(&mut samples, caches);
    }
    pools(&mut samples, &sources.pools.list());
    services(&mut samples, &sources.services.list(), metrics);
    samples
}

fn paging(samples: &mut Samples, report: CacheReport) {
    let CacheReport { memory, faults, chunks, .. } = report;
    samples
        .metric("fault_seconds", "From reading a page fault until its page is there")
        .add(&[("page", &"resident")], Buckets(faults.resident))
        .add(&[("page", &"fetched")], Buckets(faults.fetched));
    samples
        .metric("stalls", "Faults that took over a second, or ended their VM")
        .add(&[], counter(faults.stalls));
    let mut lookups =
        samples.metric("cache_lookups", "Faults for the memory tier, and chunks for the others");
    for (tier, stats) in [
        ("memory", memory),
        ("disk", chunks.disk),
        ("shared", chunks.shared),
        ("store", chunks.store),
    ] {
        lookups.add(&[("tier", &tier), ("result", &"hit")], counter(stats.hits));
        lookups.add(&[("tier", &tier), ("result", &"miss")], counter(stats.misses));
    }
    for (name, help, memory, disk) in [
        ("cache_bytes", "What a tier holds", report.memory_bytes, chunks.disk_bytes),
        (
            "cache_limit_bytes",
            "What a tier may hold",
            report.memory_budget_bytes,
            chunks.disk_limit_bytes,
        ),
    ] {
        samples
            .metric(name, help)
            .add(&[("tier", &"memory")], gauge(memory))
            .add(&[("tier", &"disk")], gauge(disk));
    }
    samples
        .metric("evicted_bytes", "Taken out of the memory tier")
        .add(&[], counter(report.evicted_bytes));
    samples
        .metric("cache_servers_down", "Servers of the shared tier that do not answer")
        .add(&[], gauge(chunks.servers_down.len()));
    samples
        .metric("hedged_requests", "Reads that were sent again for being late")
        .add(&[], counter(chunks.hedged_requests));
    samples.metric("cold_starts", "Those under way").add(&[], gauge(report.cold_starts));
}

/// A gauge's name and help text, and how to get its value from a `T`.
type Figure<T> = (&'static str, &'static str, fn(&T) -> usize);

fn pools(samples: &mut Samples, pools: &[PoolInfo]) {
    let figures: [Figure<PoolInfo>; _] = [
        ("pool_ready", "VMs that can be taken now", |pool| pool.ready),
        ("pool_size", "How many there should be", |pool| pool.size as usize),
        ("pool_failing", "Whether the last refill failed", |pool| pool.error.is_some().into()),
    ];
    for (name, help, figure) in figures {
        let mut rows = samples.metric(name, help);
        for pool in pools {
            rows.add(&[("pool", &pool.name)], gauge(figure(pool)));
        }
    }
}

fn services(samples: &mut Samples, services: &[ServiceInfo], metrics: &Metrics) {
    let figures: [Figure<ServiceInfo>; _] = [
        ("service_vms", "VMs, without those of its pool", |it| it.load.vms),
        ("service_pooled", "VMs that wait in its pool", |it| it.pooled),
        ("service_active", "Requests that a VM is answering", |it| it.load.active),
        ("service_waiting", "Requests that have no VM yet", |it| it.load.waiting),
        ("service_failing", "Whether it cannot listen, or its last start failed", |it| {
            it.error.is_some().into()
        }),
    ];
    for (name, help, figure) in figures {
        let mut rows = samples.metric(name, help);
        for service in services {
            rows.add(&[("service", &service.name)], gauge(figure(service)));
        }
    }
    let counted = metrics.services.lock();
    let mut rows =
        samples.metric("service_requests", "Requests, by whether the guest answered or why not");
    for (name, service) in counted.iter() {
        for (outcome, &count) in &service.requests {
            let outcome = outcome.map_or("answered".to_owned(), |code| code.to_string());
            rows.add(&[("service", name), ("outcome", &outcome)], counter(count));
        }
    }
    let mut rows = samples.metric("service_starts", "VMs that were started for requests");
    for (name, service) in counted.iter() {
        for (source, &count) in &service.starts {
            rows.add(&[("service", name), ("source", source)], counter(count));
        }
    }
    let mut rows =
        samples.metric("service_response_seconds", "From a request until its response begins");
    for (name, service) in counted.iter() {
        rows.add(&[("service", name)], service.responses.clone());
    }
}
