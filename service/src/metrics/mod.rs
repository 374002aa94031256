//! What Prometheus is told. `docs/monitoring.md` lists it.

mod readings;
mod sheet;

use std::collections::BTreeMap;
use std::time::Duration;

use mvm_store::{Name, Store};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use crate::host::Host;
use crate::types::Restored;

/// In seconds.
const BOUNDS: [f64; 18] = [
    0.001, 0.002, 0.003, 0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.2, 0.3, 0.5, 1.0, 2.0, 5.0, 10.0,
    30.0, 60.0,
];

type Histograms = Family<[(&'static str, &'static str); 1], Histogram>;

/// What is counted as it happens. All else is read at a scrape.
pub(crate) struct Metrics {
    running: Histograms,
    ready: Histograms,
    pauses: Histogram,
    snapshots: Histogram,
    calls: Family<[(&'static str, u16); 1], Counter>,
    /// By store, as its last collection or measurement here found them.
    alarms: Mutex<BTreeMap<String, usize>>,
    services: Mutex<BTreeMap<Name, ServiceMetrics>>,
}

struct ServiceMetrics {
    /// By outcome.
    requests: BTreeMap<&'static str, u64>,
    /// By source.
    starts: BTreeMap<&'static str, u64>,
    responses: Histogram,
}

fn histogram() -> Histogram {
    Histogram::new(BOUNDS)
}

impl Default for Metrics {
    fn default() -> Self {
        Self {
            running: Family::new_with_constructor(histogram),
            ready: Family::new_with_constructor(histogram),
            pauses: histogram(),
            snapshots: histogram(),
            calls: Family::default(),
            alarms: Mutex::default(),
            services: Mutex::default(),
        }
    }
}

impl Metrics {
    pub fn note_start(&self, kind: &'static str, vm: &Restored) {
        self.running.get_or_create(&[("kind", kind)]).observe(vm.restore_ms / 1000.0);
        self.ready.get_or_create(&[("kind", kind)]).observe(vm.ready_ms / 1000.0);
    }

    pub fn note_snapshot(&self, pause: Duration, total_ms: f64) {
        self.pauses.observe(pause.as_secs_f64());
        self.snapshots.observe(total_ms / 1000.0);
    }

    pub fn note_call(&self, status: u16) {
        self.calls.get_or_create(&[("status", status)]).inc();
    }

    pub fn note_alarms(&self, store: &Store, count: usize) {
        self.alarms.lock().insert(store.config().url.to_string(), count);
    }

    /// `refusal` is the code of the answer, if that was not the guest's.
    pub fn note_service_request(&self, name: &Name, refusal: Option<&'static str>, took: Duration) {
        let mut service = self.service(name);
        *service.requests.entry(refusal.unwrap_or("answered")).or_default() += 1;
        service.responses.observe(took.as_secs_f64());
    }

    pub fn note_service_start(&self, name: &Name, from_pool: bool) {
        let source = if from_pool { "pool" } else { "restore" };
        *self.service(name).starts.entry(source).or_default() += 1;
    }

    pub fn forget_service(&self, name: &Name) {
        self.services.lock().remove(name);
    }

    fn service(&self, name: &Name) -> MappedMutexGuard<'_, ServiceMetrics> {
        let new = || ServiceMetrics {
            requests: BTreeMap::new(),
            starts: BTreeMap::new(),
            responses: histogram(),
        };
        MutexGuard::map(self.services.lock(), |all| all.entry(name.clone()).or_insert_with(new))
    }
}

pub(crate) async fn scrape(host: &Host) -> String {
    let (own, mut registry) = (&host.metrics, Registry::with_prefix("mvm"));
    registry.register("restore_seconds", "From a request until the vCPUs run", own.running.clone());
    registry.register(
        "ready_seconds",
        "From a request until the VM can take one",
        own.ready.clone(),
    );
    registry.register(
        "snapshot_pause_seconds",
        "How long a snapshot held its VM",
        own.pauses.clone(),
    );
    registry.register("snapshot_seconds", "Until a snapshot was durable", own.snapshots.clone());
    registry.register("api_calls", "Calls of the API", own.calls.clone());
    registry.register_collector(Box::new(readings::take(host).await));
    let mut text = String::new();
    // Writing to a string cannot fail.
    let _ = encode(&mut text, &registry);
    text
}
