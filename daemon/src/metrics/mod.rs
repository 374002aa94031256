//! The metrics for Prometheus. `docs/reference/monitoring.md` lists them.

mod readings;
mod samples;

use std::collections::BTreeMap;
use std::time::Duration;

use mvm_api::{ErrorCode, Name, Restored, SnapshotCreated};
use mvm_pools::ServiceObserver;
use mvm_runtime::{Observer, StartKind};
use mvm_store::Store;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

pub(crate) use self::readings::Sources;

/// The upper bounds of the histograms' buckets, in seconds.
const BOUNDS: [f64; 18] = [
    0.001, 0.002, 0.003, 0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.2, 0.3, 0.5, 1.0, 2.0, 5.0, 10.0,
    30.0, 60.0,
];

type Histograms = Family<[(&'static str, &'static str); 1], Histogram>;

/// The metrics that are counted as things happen. All others are read at each scrape.
pub(crate) struct Metrics {
    running: Histograms,
    ready: Histograms,
    pauses: Histogram,
    snapshots: Histogram,
    calls: Family<[(&'static str, u16); 1], Counter>,
    /// The number of alarms in each store, as its last collection or measurement here found it.
    alarms: Mutex<BTreeMap<String, usize>>,
    services: Mutex<BTreeMap<Name, ServiceMetrics>>,
}

struct ServiceMetrics {
    /// By the code of the proxy's refusal, or `None` for those that a guest answered.
    requests: BTreeMap<Option<ErrorCode>, u64>,
    /// By whether the VM came from the pool or from a restore.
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

impl Observer for Metrics {
    fn vm_started(&self, kind: StartKind, started: &Restored) {
        let kind = match kind {
            // A boot's time is mostly the guest's own.
            StartKind::Boot => return,
            StartKind::Restore => "restore",
            StartKind::Fork => "fork",
            StartKind::Take => "take",
            StartKind::Wake => "wake",
        };
        self.running.get_or_create(&[("kind", kind)]).observe(started.restore_ms / 1000.0);
        self.ready.get_or_create(&[("kind", kind)]).observe(started.ready_ms / 1000.0);
    }

    fn snapshot_created(&self, created: &SnapshotCreated) {
        self.pauses.observe(created.pause_ms / 1000.0);
        self.snapshots.observe(created.total_ms / 1000.0);
    }
}

impl ServiceObserver for Metrics {
    fn request_answered(&self, name: &Name, refusal: Option<ErrorCode>, took: Duration) {
        let mut service = self.service(name);
        *service.requests.entry(refusal).or_default() += 1;
        service.responses.observe(took.as_secs_f64());
    }

    fn worker_started(&self, name: &Name, from_pool: bool) {
        let source = if from_pool { "pool" } else { "restore" };
        *self.service(name).starts.entry(source).or_default() += 1;
    }

    fn service_removed(&self, name: &Name) {
        self.services.lock().remove(name);
    }
}

impl Metrics {
    pub fn note_call(&self, status: u16) {
        self.calls.get_or_create(&[("status", status)]).inc();
    }

    pub fn note_alarms(&self, store: &Store, count: usize) {
        self.alarms.lock().insert(store.config().url.to_string(), count);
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

/// Returns all metrics in the OpenMetrics text format.
pub(crate) async fn scrape(own: &Metrics, sources: Sources<'_>) -> String {
    let samples = readings::take(own, sources).await;
    let mut registry = Registry::with_prefix("mvm");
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
    registry.register_collector(Box::new(samples));
    let mut text = String::new();
    // Writing to a string cannot fail.
    let _ = encode(&mut text, &registry);
    text
}
