use std::path::PathBuf;

use mvm_image::{Config, Credentials};
use mvm_store::{Name, SnapshotId};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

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
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ImageInfo {
    pub name: Name,
    pub id: SnapshotId,
    pub created: String,
    pub source: String,
    /// A raw disk has none, and neither has what is locked.
    pub config: Option<Config>,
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
