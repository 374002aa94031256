//! Opens the userfaultfd through which a handler serves this VM's page faults.

#![allow(unsafe_code)]

use std::error::Error as _;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};

use nix::errno::Errno;
use nix::libc;
use userfaultfd::{FeatureFlags, RegisterMode, Uffd, UffdBuilder};
use vm_memory::MmapRegion;

use crate::error::{Context, Error, Result};

/// UFFD_FEATURE_MINOR_SHMEM, from Linux 5.14, which the crate has no name for.
const FEATURES: FeatureFlags =
    FeatureFlags::MISSING_SHMEM.union(FeatureFlags::from_bits_retain(1 << 10));

/// Checks that this process could restore a VM.
pub fn check_userfaultfd() -> Result<()> {
    open().map(drop)
}

/// Registers for minor faults as well as missing ones. Anyone who touches a hole in the base turns
/// it into a page of zeroes, so a page that the file has must still wait for the handler's word.
pub(super) fn register(uffd: &Uffd, region: &MmapRegion) -> Result<()> {
    let mode = RegisterMode::MISSING | RegisterMode::MINOR;
    let registered = uffd.register_with_mode(region.as_ptr().cast(), region.size(), mode);
    registered.map(drop).map_err(io_error).context("register memory with userfaultfd")
}

pub(super) fn open() -> Result<Uffd> {
    // KVM faults from kernel mode.
    let mut builder = UffdBuilder::new();
    builder.user_mode_only(false).close_on_exec(true).non_blocking(true);
    match builder.require_features(FEATURES).create() {
        // The crate gives up here, though `vm.unprivileged_userfaultfd` may allow the system call.
        Err(userfaultfd::Error::OpenDevUserfaultfd(_)) => by_system_call().map_err(io::Error::from),
        other => other.map_err(io_error),
    }
    .map_err(Error::NoUserfaultfd)
}

fn by_system_call() -> nix::Result<Uffd> {
    const UFFD_API: u64 = 0xaa;
    nix::ioctl_readwrite!(uffdio_api, 0xaa, 0x3f, [u64; 3]);

    // SAFETY: the call takes no pointer.
    let fd = unsafe { libc::syscall(libc::SYS_userfaultfd, libc::O_CLOEXEC | libc::O_NONBLOCK) };
    let fd = Errno::result(fd)?.try_into().map_err(|_| Errno::EBADF)?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    let uffd = unsafe { Uffd::from_raw_fd(fd) };
    // SAFETY: `struct uffdio_api` is three 64-bit words.
    unsafe { uffdio_api(uffd.as_raw_fd(), &mut [UFFD_API, FEATURES.bits(), 0]) }?;
    Ok(uffd)
}

/// The crate's message for a failed call is just "System error".
fn io_error(error: userfaultfd::Error) -> io::Error {
    io::Error::other(error.source().map_or_else(|| error.to_string(), ToString::to_string))
}
