//! What a snapshot of a VM is: its memory and disks as page maps, and its saved state as the
//! payload.
//!
//! This crate joins the VMM to the store. It stores a capture, plans a restore, and checks that a
//! host's CPU can run a saved guest. It starts no process, and must not know VMs by name, their
//! folders or the daemon.

#![forbid(unsafe_code)]

mod capture;
mod compat;
mod error;
pub mod firecracker;
mod firecracker_state;
mod layout;
mod record;
mod restore;
mod saved_machine;
mod sleep;
mod template;
mod transfer;
pub mod volume;

pub use capture::{Lineage, Prepared, Request};
pub use compat::HostCpu;
pub use error::Error;
pub use layout::{Layout, MEMORY, memory_bytes};
pub use record::{Recorded, record};
pub use restore::{Contents, RestorePlan};
pub use saved_machine::{ChangedPages, LoadedMachine, SavedMachine};
pub use sleep::{PreparedSleep, Slept};
pub use template::apply_template;

const _: () = assert!(mvm_store::PAGE_SIZE == mvm_vmm::PAGE_SIZE);
