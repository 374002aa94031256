//! What the service asks of the handler: one request on each connection.

use std::ops::Add;
use std::time::Duration;

use mvm_api::{CacheStats, TierStats};
use mvm_store::{MapRoot, SnapshotId, StoreConfig, Traffic, Tuning};
use mvm_wire::Fd;
use serde::{Deserialize, Serialize};

use crate::{Attachment, FaultTimes};

pub(crate) const VERSION: u32 = 1;
/// Raised when the handler's behaviour changes so that a service must not keep an older handler.
/// `VERSION` stays the same, so that a service which is still old can use a new handler.
///
/// Handlers before revision 1 stop every VM that has waited for a page for 60 s. Handlers before
/// revision 2 do not say what kind a failure is.
pub(crate) const REVISION: u32 = 2;

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// Answered with `Opening`, until that is `Done`.
    OpenBases(OpenBases),
    /// `counters` is what the VM has cost so far. A VM that is being served is left alone, and only
    /// one that `is_new` gets its working set.
    Attach {
        vm: Box<Attachment>,
        counters: Counters,
        is_new: bool,
    },
    /// Answered with the `Trace` of the VM with this pid, which is being recorded.
    Trace(u32),
    /// Has the next clone of a snapshot look for its working set again.
    Forget(SnapshotId),
    /// Answered with each VM's `VmStatus`, by its pid.
    Status,
    Tune(Limits),
    /// Answered with a `CacheReport`.
    Caches,
    /// Ends the leases of the bases that no VM uses.
    Release,
    /// Answered once the disk cache has what has been fetched.
    FlushCache,
    /// Answered with the handler's `REVISION`.
    Revision,
}

/// A host's settings. A handler has no limits until it is given them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    pub tuning: Tuning,
    /// For all bases together.
    pub memory_budget: u64,
    pub max_cold_starts: usize,
}

/// What a handler has served since it started.
#[derive(Debug, Serialize, Deserialize)]
pub struct CacheReport {
    /// Its hits and misses count faults.
    pub memory: TierStats,
    #[serde(default)]
    pub faults: FaultTimes,
    pub memory_bytes: u64,
    pub memory_budget_bytes: u64,
    pub evicted_bytes: u64,
    pub cold_starts: usize,
    pub chunks: CacheStats,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct OpenBases {
    pub store: StoreConfig,
    pub maps: Vec<MapRoot>,
    /// Waits until the bases are full.
    pub eager: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Opening {
    Loading { done: u64, total: u64 },
    Done(Opened),
}

#[derive(Serialize, Deserialize)]
pub enum Opened {
    /// A read-only descriptor of each base.
    Bases(Vec<Fd>, Counters),
    /// So many cold starts are under way, which is the limit.
    Busy(usize),
    /// An eager load needs more bytes than the memory budget has, so nothing was loaded.
    OverBudget { needed: u64, budget: u64 },
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Counters {
    pub faults: u64,
    /// Read from the store on this VM's behalf. The disk cache and the base cost nothing.
    pub fetched_bytes: u64,
    pub store_requests: u64,
    /// For how long its oldest fault has been waiting. The next handler keeps to that deadline.
    pub waited: Duration,
}

impl From<&Traffic> for Counters {
    fn from(traffic: &Traffic) -> Self {
        Self {
            fetched_bytes: traffic.bytes(),
            store_requests: traffic.requests(),
            ..Self::default()
        }
    }
}

impl Add for Counters {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            faults: self.faults + other.faults,
            fetched_bytes: self.fetched_bytes + other.fetched_bytes,
            store_requests: self.store_requests + other.store_requests,
            waited: other.waited,
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct VmStatus {
    pub counters: Counters,
    /// Why the VM has been waiting for a page for long, if it has.
    pub stall: Option<String>,
}
