//! One virtual machine on KVM, whose whole state can be saved and restored as plain data.
//!
//! The `mvm-vmm` program is [`serve`]. Another process starts it with [`Setup`], and then controls
//! it with [`Vmm`].
//!
//! This code faces the guest, so it stays small. It must know nothing of the store, of credentials
//! or of the daemon's records, and it has no async runtime.

mod boot;
mod capture;
mod chipset;
mod config;
mod confine;
mod control;
mod cpu;
mod devices;
mod disk;
mod error;
mod layout;
mod machine;
mod memory;
mod parts;
mod state;
mod vectored;
mod vm;

/// The messages that [`Setup`] and [`Vmm`] send, for a test that stands in for the VMM.
pub mod protocol {
    pub use crate::control::{REVISION, Request, Start, VERSION};
}

#[cfg(test)]
mod tests;

pub use boot::{BootProtocol, check_kernel};
pub use capture::{CaptureRequest, Captured, CheckpointRequest, Forked};
pub use config::{MachineConfig, MachineOptions};
pub use confine::Protection;
pub use control::{
    Activity, Capture, LoadRequest, LogFiles, MachineShape, Readiness, Setup, Source, Status,
    VmFiles, Vmm,
};
pub use control::{serve, try_confinement};
pub use cpu::{CpuModel, CpuidLeaf, MsrChange, Register, X87_OMISSIONS};
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub use devices::fuzz;
pub use devices::{BalloonSettings, DeviceConfig, Limit, Rate, RateLimits};
pub use devices::{BalloonStats, HOST_MAC, Interface, MAX_INTERFACES};
pub use devices::{Clients, LogEntry, LogSource};
pub use devices::{ConnectRequest, HybridVsock, IoCount, Usage, open_plain_tap, open_tap};
pub use devices::{Lease, LocalServices, MetadataService};
pub use devices::{Links, MAX_CONSOLE_INPUT, MAX_LOG, Uplink};
pub use disk::{DiskChanges, DiskFiles, DiskLayer, DiskShape, MAX_DISK_BYTES, MAX_DISKS};
pub use disk::{DiskIndex, DriveFile, Overlay, OverlayFile, OverlayKey};
pub use error::Error;
pub use memory::{
    Backing, LazyMemory, LazyRegion, PAGE_SIZE, PageRange, PageSet, RamWriter, check_userfaultfd,
};
pub use state::MachineState;
pub use vm::check_kvm;
