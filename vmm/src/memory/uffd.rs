//! Opens the userfaultfds through which a handler serves this VM's page faults, and through which
//! the kernel tracks its writes.

#![allow(unsafe_code)]

use std::error::Error as _;
use std::ffi::c_void;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, IntoRawFd};

use nix::errno::Errno;
use nix::libc;
use userfaultfd::{Event, FeatureFlags, RegisterMode, Uffd, UffdBuilder};

use super::mapping::Mapping;
use super::{PAGE_SIZE, PageRange};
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

/// Registers anonymous memory. A touch of a page that it lacks waits for `place` and `wake`.
pub(super) fn register_anonymous(
    uffd: &Uffd,
    mapping: &Mapping,
    range: PageRange,
) -> io::Result<()> {
    uffd.register(mapping.address_of(range)?, range.bytes()).map(drop).map_err(io_error)
}

/// Registers a mapping of a memfd. A touch of a page that is not mapped waits, even if the file
/// has that page.
pub(super) fn register_file(uffd: &Uffd, mapping: &Mapping, range: PageRange) -> io::Result<()> {
    let (address, mode) = (mapping.address_of(range)?, RegisterMode::MISSING | RegisterMode::MINOR);
    uffd.register_with_mode(address, range.bytes(), mode).map(drop).map_err(io_error)
}

/// Ends all registrations in the RAM, and wakes the threads that wait.
pub(super) fn release(uffd: &Uffd, mapping: &Mapping) -> io::Result<()> {
    uffd.unregister(mapping.address(), mapping.len()).map_err(io_error)?;
    wake(uffd, mapping, mapping.all())
}

/// The page of the next fault, or `None` if no fault is queued.
pub(super) fn next_fault(uffd: &Uffd, mapping: &Mapping) -> io::Result<Option<u32>> {
    let Some(Event::Pagefault { addr, .. }) = uffd.read_event().map_err(io_error)? else {
        return Ok(None);
    };
    let offset = addr.addr().wrapping_sub(mapping.address().addr());
    u32::try_from(offset / PAGE_SIZE).map(Some).map_err(io::Error::other)
}

/// What `place` puts into the RAM.
#[derive(Clone, Copy)]
pub(super) enum Content<'a> {
    /// The pages of the file that is mapped there.
    File,
    Zero,
    /// Private copies of these bytes, which cover the whole range.
    Copy(&'a [u8]),
}

/// Puts pages into a registered range, and wakes the threads that wait for them. A page that the
/// range has already stays as it is.
pub(super) fn place(
    uffd: &Uffd,
    mapping: &Mapping,
    range: PageRange,
    content: Content,
) -> io::Result<()> {
    use userfaultfd::Error::{CopyFailed, SystemError, ZeropageFailed};
    let (target, len) = (mapping.address_of(range)?, range.bytes());
    let placed = match content {
        Content::File => uffd.r#continue(target, len, true).map(|done| done == len as u64),
        // SAFETY: the target lies in the guest's RAM.
        Content::Zero => unsafe { uffd.zeropage(target, len, true) }.map(|done| done == len),
        Content::Copy(bytes) => {
            let source = bytes.get(..len).ok_or(io::ErrorKind::InvalidInput)?.as_ptr();
            // SAFETY: as above, and the source has that length.
            unsafe { uffd.copy(source.cast(), target, len, true) }.map(|done| done == len)
        }
    };
    match placed {
        Ok(true) => Ok(()),
        // The kernel stops at the first page that is there already, so go on a page at a time.
        _ if range.count > 1 => range.numbers().enumerate().try_for_each(|(index, first)| {
            let content = match content {
                Content::Copy(bytes) => Content::Copy(&bytes[index * PAGE_SIZE..]),
                other => other,
            };
            place(uffd, mapping, PageRange { first, count: 1 }, content)
        }),
        Err(SystemError(errno) | CopyFailed(errno) | ZeropageFailed(errno))
            if errno as i32 == libc::EEXIST =>
        {
            Ok(())
        }
        Ok(false) => Err(io::ErrorKind::WriteZero.into()),
        Err(error) => Err(io_error(error)),
    }
}

/// Copies whole pages to `address` in the process that has opened `uffd`, which is not this one.
pub(super) fn copy_to_other_process(uffd: &Uffd, address: u64, bytes: &[u8]) -> io::Result<()> {
    let target = std::ptr::without_provenance_mut(address.try_into().map_err(io::Error::other)?);
    // SAFETY: the source has that length, and no memory of this process changes.
    unsafe { uffd.copy(bytes.as_ptr().cast(), target, bytes.len(), false) }
        .map(drop)
        .map_err(io_error)
}

/// Wakes the threads that wait for `range`. If a page is still absent, its thread faults again.
pub(super) fn wake(uffd: &Uffd, mapping: &Mapping, range: PageRange) -> io::Result<()> {
    uffd.wake(mapping.address_of(range)?, range.bytes()).map_err(io_error)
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

/// Makes a second handle to a userfaultfd.
pub(super) fn duplicate(uffd: impl AsFd) -> io::Result<Uffd> {
    let fd = uffd.as_fd().try_clone_to_owned()?;
    // SAFETY: the descriptor is new, and its ownership passes to the `Uffd`.
    Ok(unsafe { Uffd::from_raw_fd(fd.into_raw_fd()) })
}
