use mvm_store::{Labels, Name, SnapshotId, StoreUrl};
use serde::{Deserialize, Serialize};

use super::{DiskInfo, Instance, Port};

/// The most VMs that one restore may start.
pub const MAX_COUNT: u32 = 1000;

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CreateSnapshot {
    pub vm: Name,
    pub name: Name,
    #[serde(default)]
    pub stop: bool,
    #[serde(default)]
    pub force: bool,
    #[serde(default)]
    pub labels: Labels,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SnapshotCreated {
    pub name: Name,
    pub id: SnapshotId,
    pub pause_ms: f64,
    pub total_ms: f64,
    pub memory_bytes: u64,
    pub stored_bytes: u64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RestoreSnapshot {
    #[serde(flatten)]
    pub instance: Instance,
    /// With a count, each VM's name gets a number.
    pub count: Option<u32>,
    #[serde(default)]
    pub eager: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Restored {
    pub name: Name,
    pub pid: u32,
    pub ports: Vec<Port>,
    /// Until the vCPUs ran.
    pub restore_ms: f64,
    /// Until it had its identity, and its hook had run.
    pub ready_ms: f64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SnapshotInfo {
    pub name: Name,
    pub id: SnapshotId,
    pub created: String,
    pub parent: Option<SnapshotId>,
    pub labels: Labels,
    pub memory_bytes: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SnapshotList {
    pub snapshots: Vec<SnapshotInfo>,
    /// Why each of the other names could not be read.
    pub unreadable: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SnapshotDetails {
    #[serde(flatten)]
    pub info: SnapshotInfo,
    pub cpus: u8,
    pub disks: Vec<DiskInfo>,
    pub cpu_vendor: String,
    pub tsc_khz: u32,
    /// Why this host cannot restore it, if it cannot.
    pub incompatibility: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CopySnapshot {
    pub to: StoreUrl,
    #[serde(default)]
    pub force: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SnapshotCopied {
    pub name: Name,
    pub id: SnapshotId,
    pub store: StoreUrl,
    pub total_ms: f64,
    pub stored_bytes: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct StoreStats {
    pub store: StoreUrl,
    #[serde(flatten)]
    pub stats: mvm_store::Stats,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct VerifyStore {
    #[serde(default)]
    pub deep: bool,
}
