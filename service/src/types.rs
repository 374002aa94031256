//! The bodies and headers of the REST API. The CLI's `--json` prints the replies as they are.

use std::path::PathBuf;
use std::time::Duration;

use mvm_store::{Labels, Name, SnapshotId, StoreUrl};
use serde::{Deserialize, Serialize};

/// The caller's store, form-encoded: `url`, then any `AWS_*` variables and `HOME`.
pub const STORE_HEADER: &str = "mvm-store";
/// With this in `Accept`, a long call answers with a line of [`Event`] at a time.
pub const EVENT_STREAM: &str = "application/x-ndjson";
/// The most VMs that one restore may start.
pub const MAX_COUNT: u32 = 1000;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event<T> {
    Progress { done_bytes: u64, total_bytes: u64 },
    Result(T),
    Error(ErrorBody),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ErrorBody {
    /// For programs. The message is for people, and may change.
    pub code: String,
    pub message: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ServiceInfo {
    pub version: String,
    pub pid: u32,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Shutdown {
    #[serde(default)]
    pub keep_vms: bool,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RunVm {
    pub name: Option<Name>,
    pub kernel: PathBuf,
    pub initrd: Option<PathBuf>,
    #[serde(default)]
    pub cmdline: String,
    pub memory_bytes: Option<u64>,
    pub cpus: Option<u32>,
    pub ready_line: Option<String>,
    pub ready_timeout_ms: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum VmState {
    Running,
    Paused,
    /// Waiting for a page, or not answering.
    Stalled,
    Failed,
    Exited,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct VmInfo {
    pub name: Name,
    pub state: VmState,
    pub pid: u32,
    pub ports: Vec<Port>,
    pub cpus: u8,
    pub memory_bytes: u64,
    pub created: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stall_reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_reason: Option<String>,
    #[serde(flatten)]
    pub restored: Option<PagingInfo>,
}

/// A forwarded port. VMs have no network device, so there is none.
#[derive(Debug, Serialize, Deserialize)]
pub enum Port {}

#[derive(Debug, Serialize, Deserialize)]
pub struct PagingInfo {
    pub snapshot: Name,
    pub snapshot_id: SnapshotId,
    pub handler_pid: Option<u32>,
    pub faults: u64,
    pub fetched_bytes: u64,
    pub store_requests: u64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LogQuery {
    pub offset: u64,
    pub follow: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct InputSent {
    /// The length of the log just before the input, which is where the guest's answer starts.
    pub log_offset: u64,
}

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
#[serde(default, deny_unknown_fields)]
pub struct RestoreSnapshot {
    pub name: Option<Name>,
    /// With a count, each VM's name gets a number.
    pub count: Option<u32>,
    pub eager: bool,
    pub fault_timeout_ms: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Restored {
    pub name: Name,
    pub pid: u32,
    pub ports: Vec<Port>,
    pub restore_ms: f64,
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
    pub cpu_vendor: String,
    pub tsc_khz: u32,
    /// Why this host cannot restore it, if it cannot.
    pub incompatibility: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Removed {
    pub name: Name,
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

/// Reads a duration as people type it: `30s`, `1.5m`, `1h 30m`. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);
    let text = text.trim().to_ascii_lowercase();
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    match seconds.or_else(|| humantime::parse_duration(&text).ok()) {
        Some(duration) if (Duration::from_millis(1)..=LONGEST).contains(&duration) => Ok(duration),
        Some(_) => Err("a duration must lie between a millisecond and a year".to_owned()),
        None => Err(format!("{text:?} is no duration; write it like 30s or 5m")),
    }
}

/// To the microsecond, which keeps the JSON short.
pub(crate) fn millis(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1000.0
}

pub(crate) fn timestamp(time: std::time::SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}
