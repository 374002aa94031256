//! Runs the VMs of one host: starts them, captures them, and keeps a page handler serving them.
//!
//! Each VM has one owner task, which is the only code that changes the VM's state. Others reach it
//! through a [`Vm`] handle, which they get from the [`Registry`]. The [`Launcher`] starts VMs.
//!
//! A VM needs nothing of this process in order to run. All that is known of it is in its folder, so
//! the daemon can be killed or upgraded, and the next one [adopts](adopt_all) the VMs.
//!
//! This crate knows nothing of pools, routes, metrics or configuration files.

mod adopt;
mod capture;
mod cgroup;
mod disks;
mod error;
mod guest;
mod guest_actions;
mod launch;
mod lease_check;
mod lifecycle;
mod memory;
mod monitor;
mod network;
mod observer;
mod pager;
mod process;
mod record;
mod settings;
mod stopwatch;
mod store_writes;
mod tools;
mod vm;
mod vmm;
mod volumes;
mod wall_clock;

pub use mvm_egress::Authority;
pub use mvm_uffd_handler::{CacheReport, Latencies, Limits as PagingLimits};
pub use mvm_vmm::{MAX_CONSOLE_INPUT, check_kvm, check_userfaultfd};

pub use self::adopt::{adopt_all, note_store_in_use};
pub use self::capture::{Capturer, if_taken};
pub use self::cgroup::check_cgroups;
pub use self::error::{Error, ListenError, Result};
pub use self::guest::{
    Agent, CheckedRequest, Console, GuestServers, HttpConnection, LineMatcher, StreamRequest,
};
pub use self::guest_actions::serve_guest_actions;
pub use self::launch::{BootPaths, Cancelled, HostCpuProbe, Launcher, ReadyVms, StandbyRequest};
pub use self::launch::{PinnedSnapshot, Preloaded, StandbySpec, Started};
pub use self::lease_check::{LeaseChecks, require_lease_access};
pub use self::lifecycle::{FileAccess, Lifecycle, Pins};
pub use self::memory::{MIN_CACHE_BYTES, MemoryLedger, MemoryLimits, MemoryPressureMonitor};
pub use self::monitor::{EventFilter, Events, StatsSampler, Subscription, VmFilter};
pub use self::observer::{Observer, StartKind};
pub use self::pager::{HandlerProgram, Pager, PagerReport};
pub use self::settings::{HostSettings, SettingsSource, duration, optional_duration};
pub use self::stopwatch::Stopwatch;
pub use self::store_writes::StoreWrites;
pub use self::tools::{find_mke2fs, find_passt};
pub use self::vm::{Notices, Registry, Vm, VmFolders, VmView, disk_infos};
pub use self::vmm::Spares;
pub use self::volumes::Volumes;
