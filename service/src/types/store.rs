use mvm_store::{CacheStats, Collected, KeySource, StoreUrl, TierStats};
use mvm_uffd_handler::CacheReport;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::SnapshotInfo;

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct StoreStats {
    pub store: StoreUrl,
    #[serde(flatten)]
    pub stats: mvm_store::Stats,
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
    pub spared: Vec<mvm_store::Name>,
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

impl From<CacheReport> for CacheInfo {
    fn from(report: CacheReport) -> Self {
        let CacheReport {
            memory,
            memory_bytes,
            memory_budget_bytes,
            evicted_bytes,
            cold_starts,
            chunks,
            ..
        } = report;
        Self { memory, memory_bytes, memory_budget_bytes, evicted_bytes, cold_starts, chunks }
    }
}
