//! The figures that are read at each scrape.

use mvm_uffd_handler::CacheReport;

use super::sheet::{Buckets, Sheet, counter, gauge};
use crate::host::Host;
use crate::types::{PoolInfo, ServiceInfo};

pub(super) async fn take(host: &Host) -> Sheet {
    let (report, caches) = tokio::join!(host.pager.report(), host.pager.peek());
    let mut sheet = Sheet::default();
    sheet
        .metric("build_info", "Always 1")
        .add(&[("version", &env!("CARGO_PKG_VERSION"))], gauge(1));
    sheet.metric("draining", "Whether it is leaving").add(&[], gauge(host.is_draining()));
    let vms = host.vms.all();
    let ended = vms.iter().filter(|vm| vm.has_ended()).count();
    sheet
        .metric("vms", "The VMs that `mvm ps` lists")
        .add(&[("state", &"live")], gauge(vms.len() - ended))
        .add(&[("state", &"ended")], gauge(ended));
    let paged = vms.iter().filter(|vm| vm.is_paged() && !vm.has_ended());
    let stalled = if report.is_answered() { report.stalled_vms() } else { paged.count() };
    sheet
        .metric("stalled_vms", "VMs that have waited over a second for a page")
        .add(&[], gauge(stalled));
    sheet
        .metric("handler_up", "Whether the page handler answers")
        .add(&[], gauge(report.is_answered()));

    let mut alarms = sheet.metric("gc_alarms", "Alarms at the last gc or stats through this host");
    for (store, &count) in host.metrics.alarms.lock().iter() {
        alarms.add(&[("store", store)], gauge(count));
    }
    let mut reads =
        sheet.metric("gc_expired_reads", "Reads of expired objects, each of which raises an alarm");
    reads.add(&[("process", &"service")], counter(host.stores.cache_stats().expired_reads));
    if let Some(caches) = caches {
        reads.add(&[("process", &"handler")], counter(caches.chunks.expired_reads));
        paging(&mut sheet, caches);
    }
    pools(&mut sheet, &host.pools.list());
    services(&mut sheet, &host.services.list(), host);
    sheet
}

fn paging(sheet: &mut Sheet, report: CacheReport) {
    let CacheReport { memory, faults, chunks, .. } = report;
    sheet
        .metric("fault_seconds", "From reading a page fault until its page is there")
        .add(&[("page", &"resident")], Buckets(faults.resident))
        .add(&[("page", &"fetched")], Buckets(faults.fetched));
    sheet
        .metric("stalls", "Faults that took over a second, or ended their VM")
        .add(&[], counter(faults.stalls));
    let mut lookups =
        sheet.metric("cache_lookups", "Faults for the memory tier, and chunks for the others");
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
        sheet
            .metric(name, help)
            .add(&[("tier", &"memory")], gauge(memory))
            .add(&[("tier", &"disk")], gauge(disk));
    }
    sheet
        .metric("evicted_bytes", "Taken out of the memory tier")
        .add(&[], counter(report.evicted_bytes));
    sheet
        .metric("cache_servers_down", "Servers of the shared tier that do not answer")
        .add(&[], gauge(chunks.servers_down.len()));
    sheet
        .metric("hedged_requests", "Reads that were sent again for being late")
        .add(&[], counter(chunks.hedged_requests));
    sheet.metric("cold_starts", "Those under way").add(&[], gauge(report.cold_starts));
}

type Figure<T> = (&'static str, &'static str, fn(&T) -> usize);

fn pools(sheet: &mut Sheet, pools: &[PoolInfo]) {
    let figures: [Figure<PoolInfo>; _] = [
        ("pool_ready", "VMs that can be taken now", |pool| pool.ready),
        ("pool_size", "How many there should be", |pool| pool.size as usize),
        ("pool_failing", "Whether the last refill failed", |pool| pool.error.is_some().into()),
    ];
    for (name, help, figure) in figures {
        let mut rows = sheet.metric(name, help);
        for pool in pools {
            rows.add(&[("pool", &pool.name)], gauge(figure(pool)));
        }
    }
}

fn services(sheet: &mut Sheet, services: &[ServiceInfo], host: &Host) {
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
        let mut rows = sheet.metric(name, help);
        for service in services {
            rows.add(&[("service", &service.name)], gauge(figure(service)));
        }
    }
    let counted = host.metrics.services.lock();
    let mut rows =
        sheet.metric("service_requests", "Requests, by whether the guest answered or why not");
    for (name, service) in counted.iter() {
        for (outcome, &count) in &service.requests {
            rows.add(&[("service", name), ("outcome", outcome)], counter(count));
        }
    }
    let mut rows = sheet.metric("service_starts", "VMs that were started for requests");
    for (name, service) in counted.iter() {
        for (source, &count) in &service.starts {
            rows.add(&[("service", name), ("source", source)], counter(count));
        }
    }
    let mut rows =
        sheet.metric("service_response_seconds", "From a request until its response begins");
    for (name, service) in counted.iter() {
        rows.add(&[("service", name)], service.responses.clone());
    }
}
