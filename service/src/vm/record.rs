//! What is written down of a VM, for the next service to read.

use std::time::{Duration, SystemTime};

use mvm_snapshotter::Layout;
use mvm_store::{ContentHash, Name, SnapshotId, StoreConfig};
use mvm_uffd_handler::Prefetch;
use mvm_vmm::Protection;
use serde::{Deserialize, Serialize};

use crate::cgroup::Cgroup;
use crate::types::{Instance, Origin};

/// A later service must be able to read this, so new fields need defaults.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    pub pid: u32,
    pub created: SystemTime,
    pub descent: Descent,
    /// What it was asked to be, with the ports that it got, and without its metadata.
    pub instance: Instance,
    pub expires: Option<SystemTime>,
    /// Only what the user has set, by a flag, the environment or `config.toml`.
    pub fault_timeout: Option<Duration>,
    pub hook_timeout: Duration,
    /// Its agent has not been given all that it needs, which no later service could make up for.
    pub is_starting: bool,
    /// The pool that it is waiting in.
    pub pool: Option<Name>,
    /// The service that sends it requests.
    pub service: Option<Name>,
    #[serde(default)]
    pub confinement: Confinement,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Confinement {
    pub protections: Vec<Protection>,
    pub cgroup: Option<Cgroup>,
}

/// Where a VM came from. Its forks have the same.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Descent {
    /// Its maps stay readable whatever becomes of the names that they were found under.
    pub layout: Layout,
    /// Holds the layout's maps, if it has any.
    pub store: Option<StoreConfig>,
    pub prefetch: Prefetch,
    pub image: Option<Name>,
    /// For a booted VM: a hint that is equal among VMs that booted alike.
    pub family: Option<ContentHash>,
    pub origin: Option<Origin>,
    /// Its latest snapshot, or else the one that it was restored from.
    pub parent: Option<SnapshotId>,
    pub forked_from: Option<Name>,
}

impl Descent {
    pub fn is_clone(&self) -> bool {
        self.origin.is_some() || self.forked_from.is_some()
    }

    pub fn snapshot_id(&self) -> Option<SnapshotId> {
        self.origin.as_ref().map(|origin| origin.snapshot_id)
    }
}
