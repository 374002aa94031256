//! A VM's record: what is written to its folder, so that the next daemon can adopt it.

pub(crate) mod file;

use std::time::{Duration, SystemTime};

use mvm_api::{Instance, Name, Origin, SnapshotId};
use mvm_snapshotter::Layout;
use mvm_store::{ContentHash, StoreConfig};
use mvm_uffd_handler::Prefetch;
use mvm_vmm::Protection;
use serde::{Deserialize, Serialize};

use crate::cgroup::Cgroup;

/// A later daemon must be able to read this, so new fields need defaults.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    /// The VMM's process.
    pub pid: u32,
    pub created: SystemTime,
    #[serde(rename = "descent")]
    pub source: VmSource,
    /// The settings that were asked for, with the ports that it got, and without its metadata.
    pub instance: Instance,
    /// When its time to live is over.
    pub expires: Option<SystemTime>,
    /// Only what the user has set, by a flag, the environment or `config.toml`.
    pub fault_timeout: Option<Duration>,
    pub hook_timeout: Duration,
    /// True until its agent has been given all that it needs. A later daemon could not finish that
    /// work, so it ends such a VM.
    pub is_starting: bool,
    /// The revision of the protocol that its agent speaks. It is 0 until the agent has said.
    #[serde(default)]
    pub agent_revision: u32,
    /// For a standby VM: the group that it waits in. The runtime only keeps this label.
    #[serde(rename = "pool")]
    pub standby_group: Option<Name>,
    /// What started the VM and will stop it, if that is not the user. This too is only a label.
    #[serde(rename = "service")]
    pub managed_by: Option<Name>,
    #[serde(default)]
    pub confinement: Confinement,
}

impl Record {
    /// How much of its time to live is left, if it has one.
    pub fn remaining_ttl(&self) -> Option<Duration> {
        self.expires.map(|end| end.duration_since(SystemTime::now()).unwrap_or_default())
    }
}

/// The sandbox that a VMM runs in.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Confinement {
    pub protections: Vec<Protection>,
    pub cgroup: Option<Cgroup>,
}

/// The image, snapshot and store that a VM came from. Its forks inherit this.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct VmSource {
    /// Its memory and disks. Their maps stay readable even if the snapshot's name is removed.
    pub layout: Layout,
    /// The store that holds the layout's maps, if the layout has any.
    pub store: Option<StoreConfig>,
    pub prefetch: Prefetch,
    pub image: Option<Name>,
    /// For a booted VM: a hash that is equal among VMs that booted the same files.
    pub family: Option<ContentHash>,
    /// The snapshot that it was restored from.
    pub origin: Option<Origin>,
    /// Its latest snapshot, or else the one that it was restored from.
    pub parent: Option<SnapshotId>,
    pub forked_from: Option<Name>,
}

impl VmSource {
    /// Whether the VM was restored or forked, and not booted.
    pub fn is_clone(&self) -> bool {
        self.origin.is_some() || self.forked_from.is_some()
    }

    pub fn snapshot_id(&self) -> Option<SnapshotId> {
        self.origin.as_ref().map(|origin| origin.snapshot_id)
    }
}
