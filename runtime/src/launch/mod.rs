//! Starts VMs. A start that fails leaves no process, file or name behind.
//!
//! `boot`, `restore`, `fork` and `standby` each work out what is to run, as a `MachineTemplate` or a
//! standby VM. All then go through `start`, which has the steps that they share.
//!
//! `wake` and `boot_again` give a VM that exists a new process. If they fail, the VM keeps its files.

mod boot;
mod boot_again;
mod boot_files;
mod boot_request;
mod fork;
mod host_cpu;
mod instance;
mod load;
mod plans;
mod preload;
mod ready;
mod replace;
mod restore;
mod standby;
mod start;
mod wake;
mod working_set;

use std::path::PathBuf;
use std::sync::Arc;

use mvm_store::Stores;
use tokio::sync::mpsc;

pub use self::host_cpu::HostCpuProbe;
pub use self::plans::RecentPlans;
pub use self::preload::Preloaded;
pub use self::standby::{PinnedSnapshot, StandbyRequest, StandbySpec};
pub use self::start::{Cancelled, Started};
use crate::lease_check::LeaseChecks;
use crate::memory::MemoryLedger;
use crate::observer::Observer;
use crate::pager::Pager;
use crate::settings::SettingsSource;
use crate::vm::{Registry, Vm};
use crate::vmm::Spares;
use crate::volumes::Volumes;

/// Takes each ready VM whose guest may ask for snapshots or forks, for `serve_guest_actions`.
pub type ReadyVms = mpsc::UnboundedSender<Vm>;

/// The paths that only a boot needs.
pub struct BootPaths {
    /// The program `mvm-agent`.
    pub agent: PathBuf,
    /// The folder for unpacked kernels and their modules.
    pub kernel_cache: PathBuf,
    /// The folder for temporary files.
    pub scratch: PathBuf,
}

/// Starts VMs, by boot, restore, fork or from standby.
pub struct Launcher {
    pub registry: Arc<Registry>,
    pub spares: Arc<Spares>,
    pub preloaded: Preloaded,
    pub pager: Arc<Pager>,
    pub ledger: Arc<MemoryLedger>,
    pub stores: Arc<Stores>,
    pub volumes: Arc<Volumes>,
    pub cpu: Arc<HostCpuProbe>,
    pub plans: RecentPlans,
    pub lease_checks: LeaseChecks,
    pub settings: SettingsSource,
    pub boot_paths: BootPaths,
    pub observer: Arc<dyn Observer>,
    pub ready_vms: ReadyVms,
}
