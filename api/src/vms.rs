//! VMs, and the commands that run in them.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroU16;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{BootProtocol, CpuTemplate, Instance, Labels, Limits, Name, Port, SnapshotId, present};
use crate::{FolderMount, OutboundInfo, RestartPolicy, UpdateOutbound, VolumeMount};

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RunVm {
    #[serde(flatten)]
    pub instance: Instance,
    pub image: Option<Name>,
    pub kernel: Option<PathBuf>,
    pub boot_protocol: Option<BootProtocol>,
    pub initrd: Option<PathBuf>,
    #[serde(default)]
    pub cmdline: String,
    pub memory_bytes: Option<u64>,
    pub cpus: Option<u32>,
    pub cpu_template: Option<CpuTemplate>,
    /// It has one unless this is false.
    pub balloon: Option<bool>,
    #[serde(default)]
    pub limits: Limits,
    /// The size of the writable layer over the image.
    pub disk_bytes: Option<u64>,
    #[serde(default)]
    pub disks: Vec<AddDisk>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<VolumeMount>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub folders: Vec<FolderMount>,
    pub entrypoint: Option<Vec<String>>,
    #[serde(flatten)]
    pub process: Process,
    /// Leaves it to `attach` to start the command.
    #[serde(default)]
    pub attach: bool,
    pub ready_line: Option<String>,
    pub ready_port: Option<u16>,
    pub ready_cmd: Option<String>,
}

#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Process {
    pub command: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub workdir: Option<PathBuf>,
    pub user: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AddDisk {
    pub image: Name,
    pub mount: Option<PathBuf>,
    #[serde(default)]
    pub read_only: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum VmState {
    Running,
    Paused,
    /// Waiting for a page, or not answering.
    Stalled,
    /// Saved, and without a process.
    Asleep,
    Failed,
    Exited,
}

impl VmState {
    /// Whether the VM has neither a process nor saved memory.
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Failed | Self::Exited)
    }
}

/// What the health check of a VM's image has shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum VmHealth {
    Starting,
    Healthy,
    Unhealthy,
}

impl fmt::Display for VmHealth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct VmInfo {
    pub name: Name,
    pub state: VmState,
    /// That of its last VMM, or 0 while it is asleep.
    pub pid: u32,
    pub ports: Vec<Port>,
    #[serde(default)]
    pub labels: Labels,
    /// It is left out unless the VM has outbound access.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub outbound: Option<OutboundInfo>,
    /// It is left out unless the VM has a process, and its image has a health check.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub health: Option<VmHealth>,
    pub cpus: u8,
    pub memory_bytes: u64,
    pub disks: Vec<DiskInfo>,
    #[serde(default)]
    pub volumes: Vec<VolumeMount>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sleep_after_ms: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restart: Option<RestartPolicy>,
    /// How often its restart policy has started it since a user last did.
    #[serde(default)]
    pub restarts: u32,
    /// The layers of its VMM's sandbox, such as `seccomp`.
    pub protections: Vec<String>,
    pub limits: Limits,
    /// How much the guest is asked to do without, if it has a balloon.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub balloon_bytes: Option<u64>,
    pub created: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<Name>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub forked_from: Option<Name>,
    /// The service that started it, and will stop it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service: Option<Name>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stall_reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_reason: Option<String>,
    #[serde(flatten)]
    pub origin: Option<Origin>,
    #[serde(flatten)]
    pub paging: Option<PagingInfo>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct DiskInfo {
    pub size_bytes: u64,
    pub read_only: bool,
}

/// What a VM was restored from.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Origin {
    pub snapshot: Name,
    pub snapshot_id: SnapshotId,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct PagingInfo {
    pub handler_pid: Option<u32>,
    pub faults: u64,
    pub fetched_bytes: u64,
    pub store_requests: u64,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct LogQuery {
    pub offset: u64,
    pub follow: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct InputSent {
    /// The length of the log just before the input, which is where the guest's answer starts.
    pub log_offset: u64,
}

/// What is left out stays as it is.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct UpdateVm {
    /// Counted from now. Null lifts the limit.
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub ttl_ms: Option<Option<u64>>,
    pub limits: Limits,
    pub balloon_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outbound: Option<UpdateOutbound>,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Exec {
    #[serde(flatten)]
    pub process: Process,
    pub terminal: Option<Terminal>,
    pub timeout_ms: Option<u64>,
}

/// The size of a terminal.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Terminal {
    pub rows: u16,
    pub columns: u16,
}

/// The reply to an `Exec` that asked for no stream.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct ExecResult {
    pub exit_code: u8,
    pub stdout: String,
    pub stderr: String,
    /// Why the command did not start, or was killed.
    pub error: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Attach {
    pub terminal: Option<Terminal>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CopyFiles {
    pub path: PathBuf,
    /// For a copy into the guest: what to call it if `path` is a folder.
    pub name: Option<PathBuf>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ConnectToPort {
    /// A TCP port of the guest, which is reached over its loopback.
    pub port: NonZeroU16,
}
