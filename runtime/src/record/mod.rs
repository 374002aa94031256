//! A VM's record: what is written to its folder, so that the next daemon can adopt it.

pub(crate) mod file;

use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use mvm_api::{BootProtocol, CpuTemplate, Instance, InvalidName, Name, Origin, RestartPolicy};
use mvm_api::{SnapshotId, VolumeMount};
use mvm_snapshotter::{Layout, SavedMachine};
use mvm_store::{ClaimId, ContentHash, StoreConfig};
use mvm_uffd_handler::Prefetch;
use mvm_vmm::{Protection, RateLimits};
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
    /// When it last booted, if that was not when it was created.
    #[serde(default)]
    pub started: Option<SystemTime>,
    /// How often its restart policy has started it since a user last did.
    #[serde(default)]
    pub restarts: u32,
    /// Set while it is asleep.
    #[serde(default)]
    pub sleep: Option<Box<Sleep>>,
}

/// What a sleeping VM needs besides its bases and its disks' files.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Sleep {
    pub machine: SavedMachine,
    pub mac: [u8; 6],
    /// Whether the next daemon wakes it, since a shutdown has interrupted a VM with a restart policy.
    pub wakes_with_daemon: bool,
}

impl Record {
    pub fn started(&self) -> SystemTime {
        self.started.unwrap_or(self.created)
    }

    pub fn restarts_by_policy(&self) -> bool {
        self.instance.restart.is_some_and(|policy| policy != RestartPolicy::No)
    }

    /// The name in the store that keeps the pages of the VM `vm` while it has no process. With the time
    /// of its creation in nanoseconds, that is unique among hosts too.
    pub fn pin_name(&self, vm: &Name) -> Result<Name, InvalidName> {
        let created = self.created.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
        format!("{vm:.46}-{created:x}").parse()
    }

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
    /// The id of its memory's base, if a sleep has made that base.
    #[serde(default)]
    pub base_id: Option<SnapshotId>,
    /// Whether its disks have indexes, and so outlast its VMM.
    #[serde(default)]
    pub has_disk_indexes: bool,
    /// Its volumes. A fork has a private copy of each, and none here.
    #[serde(default)]
    pub volumes: Vec<AttachedVolume>,
    #[serde(default)]
    pub boot: BootSettings,
    /// For a VM without a store: the one that its caller had, where it is saved if it goes to sleep.
    #[serde(default)]
    pub sleep_store: Option<Box<StoreConfig>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct AttachedVolume {
    pub mount: VolumeMount,
    /// Its position in the layout's disks.
    pub disk: usize,
    /// Without a claim, the VM writes to a private copy. That of an ended VM has been released.
    pub claim: Option<ClaimId>,
}

/// What a VM boots with when it is started again. The command and its environment are not here: the
/// agent keeps them on the VM's disk. A restored VM has the defaults.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct BootSettings {
    pub kernel: Option<PathBuf>,
    pub initrd: Option<PathBuf>,
    pub cmdline: String,
    pub protocol: BootProtocol,
    pub cpu_template: Option<CpuTemplate>,
    pub has_no_balloon: bool,
    pub limits: RateLimits,
    pub ready_line: Option<String>,
    pub ready_port: Option<u16>,
    pub ready_cmd: Option<String>,
}

impl VmSource {
    /// The source of a VM that has only these.
    pub fn new(layout: Layout, store: Option<StoreConfig>) -> Self {
        Self {
            has_disk_indexes: layout.has_agent && !layout.disks.is_empty(),
            layout,
            store,
            prefetch: Prefetch::default(),
            image: None,
            family: None,
            origin: None,
            parent: None,
            forked_from: None,
            base_id: None,
            volumes: Vec::new(),
            boot: BootSettings::default(),
            sleep_store: None,
        }
    }

    /// Whether the VM's machine was restored, woken or forked, and not booted.
    pub fn is_clone(&self) -> bool {
        self.layout.memory.is_some() || self.forked_from.is_some()
    }

    /// Whether the VM's first start waits until its record and its disks are synced, as the boot of an
    /// image does. A clone's start must be quick, so the supervisor syncs its files right after it.
    pub fn syncs_at_first_start(&self) -> bool {
        self.has_disk_indexes && !self.is_clone()
    }

    /// The id under which its memory's base has its working set.
    pub fn snapshot_id(&self) -> Option<SnapshotId> {
        let origin = self.origin.as_ref().map(|origin| origin.snapshot_id);
        self.base_id.or(origin).filter(|_| self.layout.memory.is_some())
    }

    pub fn claims(&self) -> impl Iterator<Item = &ClaimId> {
        self.volumes.iter().filter_map(|volume| volume.claim.as_ref())
    }
}
