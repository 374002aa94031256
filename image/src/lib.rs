//! Turns container images, root file systems and raw disks into disks in the store.
//!
//! Layers are applied to a tree in memory, without root, and the tree is written as EROFS. The same
//! files give the same bytes on any host. This crate knows nothing of VMs, and trusts no source.
//! `docs/reference/images.md` describes what is kept, the limits and the layout.

#![forbid(unsafe_code)]

mod archive;
mod context;
mod data;
mod disk;
mod error;
mod folder;
mod folder_disk;
mod image;
mod import;
mod oci;
mod source;
mod tree;

#[cfg(test)]
mod tests;

pub use error::{Error, Result};
pub use folder_disk::FolderDisk;
pub use image::{Image, SOURCE};
pub use import::{Imported, TarImport, Target, import};
pub use oci::{Reference, parse_run_config};
pub use source::Source;
