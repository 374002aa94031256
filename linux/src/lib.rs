//! Linux as files: finds the distribution's kernel and modules, unpacks a bzImage, and writes
//! initramfs archives and disks of modules. This crate runs nothing, and knows nothing of VMs or stores.

#![forbid(unsafe_code)]

mod cache;
mod compression;
mod distribution;
mod guest;
mod initramfs;
mod modules_disk;
mod unpack;

use std::io;
use std::path::{Path, PathBuf};

pub use distribution::{Kernel, Module, data_folder};
pub use guest::guest_initramfs;
pub use initramfs::Initramfs;
pub use modules_disk::modules_disk;
pub use unpack::{cached_elf, is_bzimage};

/// Why a kernel, a module or busybox could not be found or read.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: io::Error },
    #[error(
        "found no readable Linux kernel with its modules in {0}; run `mvm setup`, or set MVM_LINUX"
    )]
    NoKernel(String),
    #[error("Linux {release} has no module {name}; run `mvm setup` for a kernel that has")]
    NoModule { release: String, name: String },
    #[error("found no statically linked busybox; run `mvm setup`, or install busybox-static")]
    NoBusybox,
}

impl Error {
    fn reading(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Read { path: path.to_owned(), cause }
    }
}
