//! Latency histograms of the page faults of all VMs.

use std::time::Duration;

use mvm_api::TierStats;
use mvm_store::Meter;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// A VM that has waited this long for a page shows as stalled.
pub(crate) const STALL_AFTER: Duration = Duration::from_secs(1);
/// The upper bounds of the histogram's buckets, in seconds. The first few tell mapping from
/// decoding, and the rest tell a disk from a network.
const BOUNDS: [f64; 16] = [
    1e-5, 2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0,
    10.0,
];

/// How long faults took to answer.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FaultTimes {
    /// The faults whose page was already in its base.
    pub resident: Latencies,
    /// The faults whose page had to be fetched.
    pub fetched: Latencies,
    /// How many faults took long enough to show as a stall, or ended their VM.
    pub stalls: u64,
}

/// A histogram that carries its bounds, since its reader may be of another version.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Latencies {
    /// Each bucket's upper bound in seconds, and its count. The counts are not cumulative.
    pub buckets: Vec<(f64, u64)>,
    pub sum: Duration,
}

impl Default for Latencies {
    fn default() -> Self {
        let buckets = BOUNDS.into_iter().chain([f64::INFINITY]).map(|bound| (bound, 0)).collect();
        Self { buckets, sum: Duration::ZERO }
    }
}

impl Latencies {
    fn note(&mut self, took: Duration) {
        let bucket = self.buckets.iter_mut().find(|(bound, _)| took.as_secs_f64() <= *bound);
        bucket.into_iter().for_each(|(_, count)| *count += 1);
        self.sum += took;
    }
}

/// Collects the hit rate and the latencies of faults.
#[derive(Default)]
pub(crate) struct FaultMeter {
    tier: Meter,
    times: Mutex<FaultTimes>,
}

impl FaultMeter {
    pub fn note_hit(&self, took: Duration) {
        self.tier.note(1, 0, took);
        self.times.lock().resident.note(took);
    }

    pub fn note_miss(&self) {
        self.tier.note(0, 1, Duration::ZERO);
    }

    /// Records the end of the fetch that followed a miss.
    pub fn note_fetch(&self, took: Duration, has_failed: bool) {
        let mut times = self.times.lock();
        times.fetched.note(took);
        times.stalls += u64::from(has_failed || took > STALL_AFTER);
    }

    pub fn read(&self) -> (TierStats, FaultTimes) {
        (self.tier.stats(), self.times.lock().clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fault_counts_in_the_first_bucket_that_holds_it() {
        let meter = FaultMeter::default();
        for millis in [1, 2, 60_000] {
            meter.note_fetch(Duration::from_millis(millis), false);
        }
        let FaultTimes { fetched, stalls, .. } = meter.read().1;
        let used: Vec<_> = fetched.buckets.into_iter().filter(|&(_, count)| count > 0).collect();
        assert_eq!(used, [(1e-3, 1), (2.5e-3, 1), (f64::INFINITY, 1)]);
        assert_eq!((fetched.sum.as_millis(), stalls), (60_003, 1));
    }
}
