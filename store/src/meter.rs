//! Counters that one task updates while others read them: cache statistics, store traffic, and the
//! progress of long operations.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use hdrhistogram::Histogram;
use mvm_api::TierStats;
use parking_lot::Mutex;

/// The hits, misses and latencies of one cache tier.
pub struct Meter {
    hits: AtomicU64,
    misses: AtomicU64,
    micros: Mutex<Histogram<u64>>,
}

impl Default for Meter {
    fn default() -> Self {
        let micros = Histogram::new_with_max(3_600_000_000, 2).expect("these bounds are valid");
        Self { hits: AtomicU64::new(0), misses: AtomicU64::new(0), micros: Mutex::new(micros) }
    }
}

impl Meter {
    /// Counts one lookup. Its latency is recorded only if it had a hit.
    pub fn note(&self, hits: usize, misses: usize, took: Duration) {
        self.hits.fetch_add(hits as u64, Relaxed);
        self.misses.fetch_add(misses as u64, Relaxed);
        if hits > 0 {
            self.micros.lock().saturating_record(took.as_micros().try_into().unwrap_or(u64::MAX));
        }
    }

    pub fn stats(&self) -> TierStats {
        let micros = self.micros.lock();
        let [p50_ms, p99_ms] = [0.5, 0.99].map(|it| micros.value_at_quantile(it) as f64 / 1000.0);
        TierStats {
            hits: self.hits.load(Relaxed),
            misses: self.misses.load(Relaxed),
            p50_ms,
            p99_ms,
        }
    }
}

/// The reads that reached a store. Hits in a cache do not count.
#[derive(Debug, Default)]
pub struct Traffic {
    requests: AtomicU64,
    bytes: AtomicU64,
}

impl Traffic {
    pub fn requests(&self) -> u64 {
        self.requests.load(Relaxed)
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    pub(crate) fn count_request(&self) {
        self.requests.fetch_add(1, Relaxed);
    }

    pub(crate) fn count_bytes(&self, bytes: usize) {
        self.bytes.fetch_add(bytes as u64, Relaxed);
    }
}

/// How far a long operation has come, in bytes. The total grows as work is found.
#[derive(Debug, Default)]
pub struct Progress {
    done: AtomicU64,
    total: AtomicU64,
    /// How many requests wait for a server to recover, and the failure of the first.
    waits: Mutex<Option<(usize, String)>>,
}

tokio::task_local! {
    static CURRENT: Arc<Progress>;
}

/// Shows an operation as waiting until it is dropped.
pub struct WaitGuard(Arc<Progress>);

impl Drop for WaitGuard {
    fn drop(&mut self) {
        self.0.waits.lock().take_if(|(count, _)| {
            *count -= 1;
            *count == 0
        });
    }
}

impl Progress {
    /// Runs `work` with this as the task's progress, so that the store handles that it uses report
    /// their waits here.
    pub fn watch<F: Future>(self: Arc<Self>, work: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(self, work)
    }

    /// The progress that `watch` has set for this task.
    pub(crate) fn current() -> Option<Arc<Self>> {
        CURRENT.try_with(Arc::clone).ok()
    }

    /// Shows the operation as waiting until the guard is dropped, because a request has failed with
    /// `cause` and will be tried again.
    pub fn waiting(self: Arc<Self>, cause: String) -> WaitGuard {
        self.waits.lock().get_or_insert((0, cause)).0 += 1;
        WaitGuard(self)
    }

    /// Why the operation waits, if it does.
    pub fn wait_cause(&self) -> Option<String> {
        self.waits.lock().as_ref().map(|(_, cause)| cause.clone())
    }

    /// Adds work to the total.
    pub fn expect(&self, bytes: u64) {
        self.total.fetch_add(bytes, Relaxed);
    }

    /// Counts work as done.
    pub fn advance(&self, bytes: u64) {
        self.done.fetch_add(bytes, Relaxed);
    }

    /// Sets both counters, to mirror work that another process does.
    pub fn set(&self, done: u64, total: u64) {
        self.total.store(total, Relaxed);
        self.done.store(done, Relaxed);
    }

    pub fn done(&self) -> u64 {
        self.done.load(Relaxed)
    }

    pub fn total(&self) -> u64 {
        self.total.load(Relaxed)
    }
}
