//! What a snapshot of a VM is: its memory as a page map, and the rest as the manifest's payload.
//!
//! This crate joins the VMM to the store. It starts no process and knows no VM by name.

#![forbid(unsafe_code)]

mod capture;
mod compat;
mod error;
mod restore;

use mvm_store::{Manifest, MapRoot};

pub use capture::{Captured, Lineage, Request, capture};
pub use compat::HostCpu;
pub use error::Error;
pub use restore::{Contents, RestorePlan};

/// The name of the page map that holds the RAM.
const MEMORY: &str = "memory";

/// The root of the page map that holds a snapshot's RAM.
pub fn memory(manifest: &Manifest) -> Option<&MapRoot> {
    manifest.maps.get(MEMORY)
}

const _: () = assert!(mvm_store::PAGE_SIZE == mvm_vmm::PAGE_SIZE);
