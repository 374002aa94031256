//! The messages between the daemon and the handler. Each connection carries one request.

use std::ops::Add;
use std::time::Duration;

use mvm_api::{CacheStats, TierStats};
use mvm_store::{MapRoot, SnapshotId, StoreConfig, Traffic, Tuning};
use mvm_wire::Fd;
use serde::{Deserialize, Serialize};

use crate::{Attachment, FaultTimes};

/// The version of the wire format.
pub(crate) const VERSION: u32 = 1;
/// Raised when the handler's behaviour changes so that a daemon must not keep an older handler.
/// `VERSION` stays the same, so that a daemon which is still old can use a new handler.
///
/// Handlers before revision 1 stop every VM that has waited for a page for 60 s. Handlers before
/// revision 2 do not say what kind a failure is. Handlers before revision 3 do not forward a fork's
/// faults to its VMM.
pub(crate) const REVISION: u32 = 3;

/// What the daemon asks of the handler.
#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// Finds or creates bases. The replies are `OpenReply::Loading`, and then one
    /// `OpenReply::Done`.
    OpenBases(OpenBases),
    /// Starts to serve a VM, unless it is being served already. `counters` are the VM's counters so
    /// far. Only a VM that `is_new` gets its working set.
    Attach {
        vm: Box<Attachment>,
        counters: Counters,
        is_new: bool,
    },
    /// Answered with the `Trace` of the VM with this pid, which is being recorded.
    Trace(u32),
    /// Has the next clone of a snapshot look for its working set again.
    Forget(SnapshotId),
    /// Answered with whether a working set of the snapshot is loaded.
    HasWorkingSet(SnapshotId),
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
    /// How many bytes all bases together may take.
    pub memory_budget: u64,
    /// How many cold starts may be under way at once.
    pub max_cold_starts: usize,
}

/// What a handler has served since it started.
#[derive(Debug, Serialize, Deserialize)]
pub struct CacheReport {
    /// The bases as a cache tier. Its hits and misses count faults.
    pub memory: TierStats,
    #[serde(default)]
    pub faults: FaultTimes,
    pub memory_bytes: u64,
    pub memory_budget_bytes: u64,
    pub evicted_bytes: u64,
    pub cold_starts: usize,
    /// The tiers below the bases, which hold chunks.
    pub chunks: CacheStats,
}

/// A request for the bases of some page maps.
#[derive(Clone, Serialize, Deserialize)]
pub struct OpenBases {
    pub store: StoreConfig,
    pub maps: Vec<MapRoot>,
    /// Whether to fetch every page before replying.
    pub eager: bool,
    /// The snapshot whose working set the handler should start to load, so that it need not wait
    /// until a VM is attached.
    #[serde(default)]
    pub prefetch: Option<SnapshotId>,
}

/// One of the replies to `Request::OpenBases`.
#[derive(Serialize, Deserialize)]
pub(crate) enum OpenReply {
    Loading { done: u64, total: u64 },
    Done(Opened),
}

/// The outcome of a request for bases.
#[derive(Serialize, Deserialize)]
pub enum Opened {
    /// A read-only descriptor of each base, and the store traffic that opening them caused.
    Bases(Vec<Fd>, Counters),
    /// The request was refused, because this many cold starts are under way, which is the limit.
    Busy(usize),
    /// An eager load needs more bytes than the memory budget has, so nothing was loaded.
    OverBudget { needed: u64, budget: u64 },
}

/// What serving one VM has cost.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Counters {
    pub faults: u64,
    /// The bytes read from the store on this VM's behalf. Hits in the disk cache or the base do not
    /// count.
    pub fetched_bytes: u64,
    pub store_requests: u64,
    /// How long the VM's oldest unanswered fault has waited. A new handler counts the fault timeout
    /// on from here.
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

/// What the handler reports about one VM.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct VmStatus {
    pub counters: Counters,
    /// What the VM is waiting for and why, if it has stalled on a page.
    pub stall: Option<String>,
}
