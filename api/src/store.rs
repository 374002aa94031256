//! The store as a whole, and the caches in front of it.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{CacheStats, Collected, Name, SnapshotInfo, Stats, TierStats};

/// An absolute path, or s3://bucket/prefix
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct StoreUrl(pub String);

impl fmt::Display for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The absolute path of a key file, kms:KEY, or none
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct KeySource(pub String);

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct StoreStats {
    pub store: StoreUrl,
    #[serde(flatten)]
    pub stats: Stats,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct VerifyStore {
    #[serde(default)]
    pub deep: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CollectStore {
    pub grace_ms: Option<u64>,
    #[serde(default)]
    pub dry_run: bool,
    #[serde(default)]
    pub clear_alarms: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct StoreCollected {
    pub dry_run: bool,
    #[serde(flatten)]
    pub collected: Collected,
    pub total_ms: f64,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PruneSnapshots {
    /// Pairs of a label and its value.
    pub filters: Vec<(String, String)>,
    /// Keeps so many of the newest. Give this or `older_than_ms`, or both.
    pub keep: Option<usize>,
    pub older_than_ms: Option<u64>,
    #[serde(default)]
    pub dry_run: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct SnapshotsPruned {
    pub dry_run: bool,
    pub removed: Vec<SnapshotInfo>,
    pub kept: usize,
    /// The names that are kept only because each may be a tag of another: they share an id and a
    /// time, and none records which labels it inherited.
    #[serde(default)]
    pub spared: Vec<Name>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct SaltRotated {
    pub store: StoreUrl,
    pub salt: String,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct StoreForgotten {
    pub store: StoreUrl,
    /// Whether this host had used a store there.
    pub was_known: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ChangeKey {
    pub to_key: KeySource,
}

/// What the page handler has served since it started.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct CacheInfo {
    pub memory: TierStats,
    pub memory_bytes: u64,
    pub memory_budget_bytes: u64,
    pub evicted_bytes: u64,
    pub cold_starts: usize,
    #[serde(flatten)]
    pub chunks: CacheStats,
}
