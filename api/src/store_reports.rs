//! What the store reports of itself. The store fills these in, and replies carry them unchanged.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Name;

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Stats {
    pub snapshots: usize,
    pub images: usize,
    #[serde(default)]
    pub volumes: usize,
    /// VMs whose pages the store keeps: those that sleep, and those that keep their files.
    #[serde(default)]
    pub vms: usize,
    pub packs: usize,
    /// The sizes of all the snapshots' maps, as if each were a plain file.
    pub logical_bytes: u64,
    /// Packs, location tables, working sets and manifests.
    pub stored_bytes: u64,
    /// Packs that no name uses.
    pub unused_bytes: u64,
    /// What is waiting out its grace period. It is not part of `stored_bytes`.
    pub expired_bytes: u64,
    /// Expired objects that were read.
    pub alarms: Vec<String>,
}

/// What a collection did, or would do.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Collected {
    /// False if nothing was ever written there, or it is not mounted.
    pub store_exists: bool,
    pub deleted_objects: usize,
    /// The space that was freed, which in a versioned bucket is none.
    pub deleted_bytes: u64,
    /// What a versioned bucket goes on holding of the objects that were deleted or expired, until a
    /// lifecycle rule removes their noncurrent versions.
    #[serde(default)]
    pub noncurrent_bytes: u64,
    pub expired_objects: usize,
    pub expired_bytes: u64,
    /// What had expired before, and is still in its grace period.
    pub waiting_bytes: u64,
    pub compacted_packs: usize,
    /// The size of the packs that replace them.
    pub rewritten_bytes: u64,
    /// Expired objects that turned out to be needed, and are back.
    pub revived_objects: usize,
    pub leases: usize,
    /// Expired objects that were read. While there are any, nothing is removed.
    pub alarms: Vec<String>,
    /// The store refused a write for lack of space, so some packs may be left uncompacted.
    #[serde(default)]
    pub store_was_full: bool,
    /// It was told to stop before it had done all.
    #[serde(skip)]
    pub interrupted: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct StoreVerified {
    pub snapshots: usize,
    pub images: usize,
    #[serde(default)]
    pub volumes: usize,
    /// VMs whose pages the store keeps: those that sleep, and those that keep their files.
    #[serde(default)]
    pub vms: usize,
    pub packs: usize,
    pub read_bytes: u64,
    /// How many names the caller's key does not open. Only their tables and packs were checked.
    pub locked: usize,
    pub problems: Vec<Problem>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Problem {
    /// The path or URL of the damaged or missing object.
    pub object: String,
    pub message: String,
    /// The snapshots that use it.
    pub snapshots: BTreeSet<Name>,
    /// The images that use it.
    pub images: BTreeSet<Name>,
    #[serde(default)]
    pub volumes: BTreeSet<Name>,
    /// The VMs that use it. Each name ends in a hyphen and hex digits.
    #[serde(default)]
    pub vms: BTreeSet<Name>,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Rekeyed {
    pub snapshots: usize,
    pub images: usize,
    #[serde(default)]
    pub volumes: usize,
    /// VMs whose pages the store keeps: those that sleep, and those that keep their files.
    #[serde(default)]
    pub vms: usize,
    /// Those that had the new key before.
    pub already: usize,
    /// Those that neither key opens.
    pub others: usize,
    /// Why each of the rest still has the old key.
    pub failures: Vec<String>,
}

/// What one process has read since it started. Hits and misses count chunks.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct CacheStats {
    pub disk: TierStats,
    pub shared: TierStats,
    pub store: TierStats,
    pub disk_bytes: u64,
    pub disk_limit_bytes: u64,
    pub servers: usize,
    pub servers_down: Vec<String>,
    pub hedged_requests: u64,
    /// Reads of objects that a collection had expired. Each raises an alarm.
    #[serde(default)]
    pub expired_reads: u64,
}

/// How one tier has done.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct TierStats {
    pub hits: u64,
    pub misses: u64,
    /// Of the lookups that found anything. One may be for many chunks.
    pub p50_ms: f64,
    pub p99_ms: f64,
}
