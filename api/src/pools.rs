//! Pools of VMs that are restored ahead of time.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{GuestRequest, Instance, Name, Prefetch, Restored, SnapshotId};

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CreatePool {
    pub name: Name,
    pub snapshot: Name,
    pub size: u32,
    /// Each VM answers it before it is paused.
    pub warm: Option<GuestRequest>,
    /// For getting ready, and for answering that.
    pub timeout_ms: Option<u64>,
    pub fault_timeout_ms: Option<u64>,
    #[serde(default)]
    pub prefetch: Prefetch,
    /// Returns once the pool is full. If that fails, there is no pool.
    #[serde(default)]
    pub wait: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UpdatePool {
    pub snapshot: Option<Name>,
    pub size: Option<u32>,
    /// Returns once the pool is full of the new VMs. If that fails, the update is undone.
    #[serde(default)]
    pub wait: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct PoolInfo {
    pub name: Name,
    pub snapshot: Name,
    pub snapshot_id: SnapshotId,
    pub size: u32,
    /// How many VMs can be taken now.
    pub ready: usize,
    /// Those of them that are from before an update.
    pub outdated: usize,
    pub warm: Option<GuestRequest>,
    /// Why the last refill failed, if it did.
    pub error: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TakeVm {
    #[serde(flatten)]
    pub instance: Instance,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Taken {
    #[serde(flatten)]
    pub vm: Restored,
    /// If not, the pool was empty and the VM was restored.
    pub from_pool: bool,
}
