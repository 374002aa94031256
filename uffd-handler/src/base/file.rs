//! The sparse memfd that holds a base's pages.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use mvm_files::data_ranges;
use mvm_store::{LEAF_BYTES, LeafNo, MapRoot, PAGE_SIZE};
use nix::fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::proc_fd_path;

/// The mode of a base file. Together with `SEALS` it proves that a handler made the file: a
/// confined VMM cannot set this mode, nor add these seals to a file that it is sent.
const MODE: u32 = 0o600;
const SEALS: SealFlag =
    SealFlag::F_SEAL_SHRINK.union(SealFlag::F_SEAL_GROW).union(SealFlag::F_SEAL_SEAL);

/// Creates an empty, sealed base file of the map's size.
pub(super) fn create(map: &MapRoot) -> io::Result<File> {
    let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
    let file = File::from(memfd_create(name(map).as_str(), flags)?);
    file.set_len(map.bytes())?;
    file.set_permissions(Permissions::from_mode(MODE))?;
    fcntl(&file, FcntlArg::F_ADD_SEALS(SEALS))?;
    Ok(file)
}

/// Fails unless a handler created `file` for this map. The file comes from a VMM. Without the
/// check, that VMM could make other clones map a file that it can write, or have one map's pages
/// put into another map's base.
pub(super) fn check(file: &File, map: &MapRoot) -> io::Result<()> {
    let seals = fcntl(file, FcntlArg::F_GET_SEALS).map(SealFlag::from_bits_retain);
    let is_own = file.metadata()?.permissions().mode() & 0o777 == MODE
        && seals.is_ok_and(|seals| seals.contains(SEALS))
        && fs::read_link(proc_fd_path(file))?
            == Path::new(&format!("/memfd:{} (deleted)", name(map)));
    if is_own { Ok(()) } else { Err(io::Error::other("no page handler made it for this map")) }
}

fn name(map: &MapRoot) -> String {
    format!("mvm-base-{}", map.content())
}

/// Opens the same file again through `/proc`. A duplicate would share the old descriptor's access
/// mode.
pub(super) fn reopen(file: &File, writable: bool) -> io::Result<File> {
    OpenOptions::new().read(true).write(writable).open(proc_fd_path(file))
}

/// Frees a leaf's pages. That also unmaps them from every VM that has no private copy.
pub(super) fn punch(file: &File, leaf: LeafNo) -> io::Result<()> {
    let mode = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
    Ok(fallocate(file, mode, leaf.page(0).byte_offset().cast_signed(), LEAF_BYTES.cast_signed())?)
}

/// The runs of pages that are not holes, and so take up memory.
pub(super) fn occupied(file: &File) -> io::Result<Vec<Range<u32>>> {
    let page = |offset: u64| u32::try_from(offset / PAGE_SIZE as u64).map_err(io::Error::other);
    data_ranges(file).map(|range| range.and_then(|it| Ok(page(it.start)?..page(it.end)?))).collect()
}
