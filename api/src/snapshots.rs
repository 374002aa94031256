//! Snapshots, and the VMs that are started from them.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    DiskInfo, GuestRequest, Instance, KeySource, Labels, Name, Port, SnapshotId, StoreUrl,
};

/// The most VMs that one restore or fork may start, and that a pool or a service may have.
pub const MAX_COUNT: u32 = 1000;

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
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

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct SnapshotCreated {
    pub name: Name,
    pub id: SnapshotId,
    pub pause_ms: f64,
    pub total_ms: f64,
    pub memory_bytes: u64,
    pub stored_bytes: u64,
    /// How much of the memory was read out of the VM.
    pub captured_bytes: u64,
    pub phases: Vec<Phase>,
}

/// One step of a request. They follow each other, so their times add up.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Phase {
    pub name: String,
    pub ms: f64,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RestoreSnapshot {
    #[serde(flatten)]
    pub instance: Instance,
    /// With a count, each VM's name gets a number.
    pub count: Option<u32>,
    #[serde(default)]
    pub eager: bool,
    #[serde(default)]
    pub prefetch: Prefetch,
    /// The VM whose place the clone takes.
    pub replace: Option<Name>,
}

/// What becomes of a snapshot's working set.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Prefetch {
    /// A clone shares the pages that it will only read.
    #[default]
    Map,
    /// It gets its own copy of each.
    Copy,
    /// Each page is fetched at its fault. Nothing is learned or read ahead.
    None,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ForkVm {
    #[serde(flatten)]
    pub instance: Instance,
    pub count: Option<u32>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RecordSnapshot {
    /// For the throwaway clone.
    #[serde(flatten)]
    pub instance: Instance,
    pub request: GuestRequest,
    pub timeout_ms: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct SnapshotRecorded {
    pub name: Name,
    pub id: SnapshotId,
    #[serde(flatten)]
    pub working_set: WorkingSetInfo,
    pub total_ms: f64,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct WorkingSetInfo {
    pub pages: usize,
    pub written_pages: usize,
    pub stored_bytes: u64,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PullSnapshot {
    #[serde(default)]
    pub only_working_set: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct SnapshotPulled {
    pub name: Name,
    pub id: SnapshotId,
    pub has_working_set: bool,
    /// What the cache had already does not count.
    pub fetched_bytes: u64,
    pub total_ms: f64,
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Restored {
    pub name: Name,
    pub pid: u32,
    pub ports: Vec<Port>,
    /// Until the vCPUs ran.
    pub restore_ms: f64,
    /// Until it had its identity, and its hook had run.
    pub ready_ms: f64,
    pub phases: Vec<Phase>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct SnapshotInfo {
    pub name: Name,
    pub id: SnapshotId,
    pub created: String,
    pub parent: Option<SnapshotId>,
    pub labels: Labels,
    pub memory_bytes: u64,
    pub firecracker: bool,
    pub encrypted: bool,
    /// The id of its key file, or the ARN of its KMS key.
    pub key: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct SnapshotList {
    pub snapshots: Vec<SnapshotInfo>,
    /// Why each of the other names could not be read.
    pub unreadable: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct SnapshotDetails {
    #[serde(flatten)]
    pub info: SnapshotInfo,
    /// These four are unknown of one of Firecracker's.
    pub cpus: Option<u8>,
    pub disks: Vec<DiskInfo>,
    pub cpu_vendor: Option<String>,
    pub tsc_khz: Option<u32>,
    pub working_set: Option<WorkingSetInfo>,
    /// Why this host cannot restore it, if it cannot.
    pub incompatibility: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CopySnapshot {
    pub to: StoreUrl,
    /// Without one, the caller's key.
    pub to_key: Option<KeySource>,
    #[serde(default)]
    pub force: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct SnapshotCopied {
    pub name: Name,
    pub id: SnapshotId,
    pub store: StoreUrl,
    pub total_ms: f64,
    pub stored_bytes: u64,
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TransferFile {
    pub file: PathBuf,
    /// For what is written. Without one, the caller's key.
    pub to_key: Option<KeySource>,
    #[serde(default)]
    pub force: bool,
}

/// The two files of one of Firecracker's snapshots.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TransferFirecracker {
    pub state: PathBuf,
    pub memory: PathBuf,
    /// For the import of a diff: the snapshot that it follows.
    pub parent: Option<Name>,
    #[serde(default)]
    pub force: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct SnapshotExported {
    pub name: Name,
    pub id: SnapshotId,
    pub file: PathBuf,
    pub size_bytes: u64,
    pub total_ms: f64,
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TagSnapshot {
    pub name: Name,
    #[serde(default)]
    pub labels: Labels,
    #[serde(default)]
    pub force: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct SnapshotTagged {
    pub name: Name,
    pub id: SnapshotId,
    pub labels: Labels,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DiffSnapshots {
    pub other: Name,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct SnapshotDiff {
    pub from: Name,
    pub to: Name,
    pub identical: bool,
    /// That of the vCPUs and devices.
    pub state_differs: bool,
    pub changed_bytes: u64,
    pub maps: Vec<MapDiff>,
}

/// The memory, or one disk. If only one snapshot has it, all of it counts as changed.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct MapDiff {
    pub name: String,
    pub from_bytes: Option<u64>,
    pub to_bytes: Option<u64>,
    pub changed_pages: u64,
    pub changed_bytes: u64,
}
