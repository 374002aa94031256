//! Container images.

use std::fmt;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Name, SnapshotId};

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ImportImage {
    pub source: ImageSource,
    /// Without one, it is made from the source, and the source's earlier version is replaced.
    pub name: Option<Name>,
    #[serde(default)]
    pub force: bool,
    pub credentials: Option<Credentials>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ImageSource {
    Registry(String),
    Path(PathBuf),
    Disk(PathBuf),
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CommitImage {
    pub name: Name,
    #[serde(default)]
    pub force: bool,
    /// Without it, the image has the VM's own files and settings.
    pub export: Option<ExportImage>,
}

/// An image that a command in a VM hands over. Its files do not pass through the caller.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExportImage {
    /// It writes the root file system to its standard output, as an uncompressed tar.
    pub command: Vec<String>,
    /// The `config` object of an OCI image's configuration.
    pub config: serde_json::Map<String, serde_json::Value>,
    /// The image's `source`.
    pub source: String,
    /// An earlier version of the image, with which it shares pages if that exists.
    pub previous: Option<Name>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TagImage {
    pub name: Name,
    #[serde(default)]
    pub force: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ImageInfo {
    pub name: Name,
    pub id: SnapshotId,
    pub created: String,
    pub source: String,
    /// A raw disk has none, and neither has what is locked.
    pub config: Option<ImageConfig>,
    pub encrypted: bool,
    /// The caller's key does not open it.
    pub locked: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ImageImported {
    #[serde(flatten)]
    pub info: ImageInfo,
    pub total_ms: f64,
    pub stored_bytes: u64,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ImageList {
    pub images: Vec<ImageInfo>,
    /// Why each of the other names could not be read.
    pub unreadable: Vec<String>,
}

/// How to run an image. Its JSON is part of the image's id.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ImageConfig {
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    /// Each is `K=V`.
    pub env: Vec<String>,
    pub working_dir: Option<String>,
    pub user: Option<String>,
    /// The signal that asks the command to end, as a name or a number. Without one, it is SIGTERM.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stop_signal: Option<String>,
    /// The paths that get an anonymous volume, unless a disk or a volume is mounted there.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub healthcheck: Option<Healthcheck>,
}

/// A command that shows whether an image's application works, with Docker's defaults filled in.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Healthcheck {
    /// The program and its arguments. The check passes if it exits with 0.
    pub command: Vec<String>,
    /// The time from the end of one check to the start of the next.
    pub interval_ms: u64,
    pub timeout_ms: u64,
    /// How long after the start failures are not counted, unless a check has passed.
    pub start_period_ms: u64,
    /// The interval during the start period.
    pub start_interval_ms: u64,
    /// How many checks must fail in a row for the VM to be unhealthy.
    pub retries: u32,
}

/// A login for a registry.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Credentials {
    pub username: String,
    pub password: String,
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").field("username", &self.username).finish_non_exhaustive()
    }
}
