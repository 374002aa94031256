//! The shared-memory file under a base.

use std::fs::{File, OpenOptions, Permissions};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;

use mvm_store::{LEAF_BYTES, LeafNo, PAGE_SIZE};
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::{Whence, lseek};

pub(super) fn create(bytes: u64) -> io::Result<File> {
    let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
    let file = File::from(memfd_create("mvm-base", flags)?);
    file.set_len(bytes)?;
    file.set_permissions(Permissions::from_mode(0o600))?;
    let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
    fcntl(&file, FcntlArg::F_ADD_SEALS(seals))?;
    Ok(file)
}

/// Opens the same file anew. A duplicate would share the old descriptor's access mode.
pub(super) fn reopen(file: &File, writable: bool) -> io::Result<File> {
    OpenOptions::new()
        .read(true)
        .write(writable)
        .open(format!("/proc/self/fd/{}", file.as_raw_fd()))
}

/// Takes a leaf's pages from the file, and from every VM that has no copy of its own.
pub(super) fn punch(file: &File, leaf: LeafNo) -> io::Result<()> {
    let mode = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
    Ok(fallocate(file, mode, leaf.page(0).byte_offset().cast_signed(), LEAF_BYTES.cast_signed())?)
}

/// The runs of pages that take up memory.
pub(super) fn occupied(file: &File) -> io::Result<Vec<Range<u32>>> {
    let page = |offset: i64| {
        u32::try_from(offset.cast_unsigned() / PAGE_SIZE as u64).map_err(io::Error::other)
    };
    let (mut runs, mut end) = (Vec::new(), 0);
    loop {
        let start = match lseek(file, end, Whence::SeekData) {
            Err(Errno::ENXIO) => return Ok(runs),
            other => other?,
        };
        end = lseek(file, start, Whence::SeekHole)?;
        runs.push(page(start)?..page(end)?);
    }
}
