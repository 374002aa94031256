//! The operator's settings for the VMs of this host, and the limits on durations in requests.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use mvm_uffd_handler::Limits;
use mvm_wire::units::parse_duration;

use crate::error::{Error, Result};

/// The settings that apply to all VMs of a host. Sizes are in bytes.
#[derive(Debug, PartialEq, Eq)]
pub struct HostSettings {
    /// How long a VM may wait for one page before it is stopped. By default there is no limit.
    pub fault_timeout: Option<Duration>,
    /// How many VMM processes are kept ready for each machine shape in use.
    pub spare_vmms: u32,
    /// The most that the memory sizes of all VMs may add up to.
    pub guest_memory: u64,
    /// How much memory VMs may really use, if the operator has set that.
    pub host_memory: Option<u64>,
    /// Whether the memory guard may refuse starts and pause VMs.
    pub memory_guard: bool,
    /// The cgroups whose limits, and whose ancestors' limits, apply to all VMMs.
    pub vmm_cgroups: Vec<PathBuf>,
    /// Whether VMMs run in their sandbox.
    pub confine: bool,
    /// Whether VMs may start from a store in which this host cannot write a lease.
    pub allow_unleased: bool,
    /// How often the volumes of running VMs are saved to their stores.
    pub volume_save_interval: Duration,
    /// The folder that has a cgroup for each VMM.
    pub cgroup: PathBuf,
    /// The page handler's limits.
    pub limits: Limits,
}

/// Gives the current settings. They can change at any time, so each operation asks for them once.
#[derive(Clone)]
pub struct SettingsSource(Arc<dyn Fn() -> Result<HostSettings> + Send + Sync>);

impl SettingsSource {
    pub fn new(load: impl Fn() -> Result<HostSettings> + Send + Sync + 'static) -> Self {
        Self(Arc::new(load))
    }

    pub fn load(&self) -> Result<HostSettings> {
        self.0()
    }
}

/// Converts a request's `_ms` field, within the limits that the command line has for durations.
pub fn duration(field: &str, millis: u64) -> Result<Duration> {
    let parsed = parse_duration(&format!("{millis}ms"));
    parsed.map_err(|problem| Error::Invalid(format!("{field}: {problem}")))
}

/// Like [`duration`], for a field that may be left out.
pub fn optional_duration(field: &str, millis: Option<u64>) -> Result<Option<Duration>> {
    millis.map(|millis| duration(field, millis)).transpose()
}
