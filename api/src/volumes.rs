//! Volumes: disks that have a name in the store, and outlive their VMs.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Name;

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateVolume {
    pub name: Name,
    /// Without one, 10 GiB. Only what is written takes space.
    pub size_bytes: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct VolumeInfo {
    pub name: Name,
    pub size_bytes: u64,
    /// When its content was last saved to the store.
    pub saved: String,
    pub encrypted: bool,
    /// Who may write to it, such as "the VM db on host1". That host may have writes that are not
    /// saved yet.
    pub holder: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct VolumeList {
    pub volumes: Vec<VolumeInfo>,
    /// Why each of the other names could not be read.
    pub unreadable: Vec<String>,
}

/// A volume in a VM.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct VolumeMount {
    pub name: Name,
    pub path: PathBuf,
    /// The VM reads the volume as it was last saved, and keeps no other VM from writing to it.
    #[serde(default)]
    pub read_only: bool,
}

/// A read-only copy of a folder of the daemon's host. It belongs to the VM's files.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FolderMount {
    /// The folder's absolute path on the host.
    pub source: PathBuf,
    pub path: PathBuf,
}
