//! Opens the userfaultfds through which a handler serves this VM's page faults, and through which
//! the kernel tracks its writes.

#![allow(unsafe_code)]

use std::error::Error as _;
use std::ffi::c_void;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};

use nix::errno::Errno;
use nix::libc;
use userfaultfd::{FeatureFlags, RegisterMode, Uffd, UffdBuilder};

use super::mapping::Mapping;
use super::{PageRange, PageSet};
use crate::error::{Context, Error, Result};

/// UFFD_FEATURE_MINOR_SHMEM, from Linux 5.14, which the crate has no name for.
const FEATURES: FeatureFlags =
    FeatureFlags::MISSING_SHMEM.union(FeatureFlags::from_bits_retain(1 << 10));

/// UFFD_FEATURE_WP_ASYNC, from Linux 6.7. The kernel then lifts a page's protection by itself.
const TRACKING: FeatureFlags = FeatureFlags::from_bits_retain(1 << 15);

/// Checks that this process could restore a VM.
pub fn check_userfaultfd() -> Result<()> {
    open().map(drop)
}

/// Registers a mapping of a stored base, for minor faults as well as missing ones. Any process that
/// touches a hole in the base turns it into a page of zeroes. So even a page that the file has must
/// wait until the handler maps it.
pub(super) fn register(uffd: &Uffd, address: *mut c_void, len: usize) -> Result<()> {
    let mode = RegisterMode::MISSING | RegisterMode::MINOR;
    // Write protection is for the write tracker. Only its scans protect pages, and only where the
    // kernel lifts the protection by itself, so the handler never gets such a fault.
    let registered = uffd
        .register_with_mode(address, len, mode | RegisterMode::WRITE_PROTECT)
        .or_else(|_| uffd.register_with_mode(address, len, mode));
    registered.map(drop).map_err(io_error).context("register memory with userfaultfd")
}

/// Registers `range` for write tracking alone.
pub(super) fn track(uffd: &Uffd, mapping: &Mapping, range: PageRange) -> io::Result<()> {
    let (address, mode) = (mapping.address_of(range)?, RegisterMode::WRITE_PROTECT);
    uffd.register_with_mode(address, range.bytes(), mode).map(drop).map_err(io_error)
}

/// Registers `pages`, so that `copy` can fill them. Nothing serves this userfaultfd, so nothing may
/// touch those pages until it is dropped.
pub(super) fn register_for_copy(
    uffd: Uffd,
    mapping: &Mapping,
    pages: &PageSet,
) -> io::Result<Uffd> {
    for run in pages.runs(u32::MAX) {
        uffd.register(mapping.address_of(run)?, run.bytes()).map_err(io_error)?;
    }
    Ok(uffd)
}

/// Copies `bytes` into a registered range that has no page yet.
pub(super) fn copy(
    uffd: &Uffd,
    mapping: &Mapping,
    range: PageRange,
    bytes: &[u8],
) -> io::Result<()> {
    let (target, len) = (mapping.address_of(range)?, bytes.len().min(range.bytes()));
    // SAFETY: the source has that length, and the target lies in the guest's RAM.
    unsafe { uffd.copy(bytes.as_ptr().cast(), target, len, false) }.map(drop).map_err(io_error)
}

/// Opens a userfaultfd for a page handler, with write tracking if the kernel has that.
pub(super) fn open() -> Result<Uffd> {
    open_tracker().or_else(|_| open_with(FEATURES)).map_err(Error::NoUserfaultfd)
}

/// Opens a userfaultfd that can track writes. It fails before Linux 6.7.
pub(super) fn open_tracker() -> io::Result<Uffd> {
    open_with(FEATURES | TRACKING)
}

fn open_with(features: FeatureFlags) -> io::Result<Uffd> {
    // KVM's accesses fault in kernel mode, so faults from user mode alone are not enough.
    let mut builder = UffdBuilder::new();
    builder.user_mode_only(false).close_on_exec(true).non_blocking(true);
    match builder.require_features(features).create() {
        // The crate gives up here, though `vm.unprivileged_userfaultfd` may allow the system call.
        Err(userfaultfd::Error::OpenDevUserfaultfd(_)) => Ok(by_system_call(features)?),
        other => other.map_err(io_error),
    }
}

fn by_system_call(features: FeatureFlags) -> nix::Result<Uffd> {
    const UFFD_API: u64 = 0xaa;
    nix::ioctl_readwrite!(uffdio_api, 0xaa, 0x3f, [u64; 3]);

    // SAFETY: the call takes no pointer.
    let fd = unsafe { libc::syscall(libc::SYS_userfaultfd, libc::O_CLOEXEC | libc::O_NONBLOCK) };
    let fd = Errno::result(fd)?.try_into().map_err(|_| Errno::EBADF)?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    let uffd = unsafe { Uffd::from_raw_fd(fd) };
    // SAFETY: `struct uffdio_api` is three 64-bit words.
    unsafe { uffdio_api(uffd.as_raw_fd(), &mut [UFFD_API, features.bits(), 0]) }?;
    Ok(uffd)
}

/// Extracts the cause from an error of the userfaultfd crate, whose own message is just "System
/// error".
fn io_error(error: userfaultfd::Error) -> io::Error {
    io::Error::other(error.source().map_or_else(|| error.to_string(), ToString::to_string))
}
