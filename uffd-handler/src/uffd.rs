//! Another process's memory, as far as its userfaultfd reaches it, in terms of pages.

#![allow(unsafe_code)]

use std::error::Error as _;
use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::{fs, io, ptr};

use mvm_store::{PAGE_SIZE, PageNo};
use nix::errno::Errno;
use userfaultfd::{Event, Uffd};

/// One VMM's userfaultfd.
pub(crate) struct Faults(Arc<Uffd>);

/// One range that is registered with it.
pub(crate) struct Span {
    uffd: Arc<Uffd>,
    address: usize,
    pages: u32,
}

#[derive(Clone, Copy)]
pub(crate) enum Fill<'a> {
    /// The page that the base has at the same offset.
    Base,
    Zero,
    /// A private page. There are bytes for the whole run.
    Copy(&'a [u8]),
}

impl Faults {
    /// Refuses any other kind of file, whose bytes would be taken for the kernel's messages.
    pub fn new(uffd: OwnedFd) -> io::Result<Self> {
        if fs::read_link(crate::link(&uffd))? != Path::new("anon_inode:[userfaultfd]") {
            return Err(io::Error::other("the descriptor is no userfaultfd"));
        }
        // SAFETY: the descriptor is open, and its ownership passes to the `Uffd`.
        Ok(Self(Arc::new(unsafe { Uffd::from_raw_fd(uffd.into_raw_fd()) })))
    }

    pub fn span(&self, address: u64, pages: u32) -> io::Result<Span> {
        let address = usize::try_from(address).map_err(io::Error::other)?;
        if address.checked_add(pages as usize * PAGE_SIZE).is_none() {
            return Err(io::Error::other("the memory's address is out of range"));
        }
        Ok(Span { uffd: self.0.clone(), address, pages })
    }

    /// The address of a fault, or `None` when none is waiting to be read.
    pub fn next(&self) -> io::Result<Option<usize>> {
        match self.0.read_event().map_err(io_error)? {
            None => Ok(None),
            Some(Event::Pagefault { addr, .. }) => Ok(Some(addr.addr())),
            Some(other) => Err(io::Error::other(format!("unexpected event {other:?}"))),
        }
    }
}

impl Span {
    pub fn page_at(&self, address: usize) -> Option<PageNo> {
        let page = u32::try_from(address.checked_sub(self.address)? / PAGE_SIZE).ok()?;
        (page < self.pages).then_some(PageNo(page))
    }

    /// Maps pages without waking anyone. Those that the guest has already are left as they are.
    pub fn map(&self, pages: Range<PageNo>, fill: Fill) -> io::Result<()> {
        let (mut next, end) = (pages.start.0, pages.end.0.min(self.pages));
        let mut longest = u32::MAX;
        while next < end {
            let (start, len) = self.range(next, longest.min(end - next));
            let done = match fill {
                Fill::Base => self.uffd.r#continue(start, len, false),
                // SAFETY: the range is in the VMM's address space, so no memory of ours changes.
                Fill::Zero => unsafe { self.uffd.zeropage(start, len, false) }.map(|n| n as u64),
                Fill::Copy(bytes) => {
                    let source = &bytes[(next - pages.start.0) as usize * PAGE_SIZE..][..len];
                    // SAFETY: as above, and the source has that length.
                    unsafe { self.uffd.copy(source.as_ptr().cast(), start, len, false) }
                        .map(|n| n as u64)
                }
            };
            match done.map_err(errno) {
                Ok(bytes) => next += u32::try_from(bytes / PAGE_SIZE as u64).unwrap_or(1).max(1),
                Err(Errno::EEXIST) => next += 1,
                // It stopped partway, and the crate does not say where.
                Err(Errno::EAGAIN) if longest > 1 => longest = 1,
                // The guest faults again if it needs the page. After the others, the VMM is gone.
                Err(Errno::EAGAIN | Errno::ESRCH | Errno::ENOENT) => break,
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }

    /// Lets whatever waits for these pages try again. If one is still absent, it faults anew.
    pub fn wake(&self, pages: Range<PageNo>) -> io::Result<()> {
        let (start, len) = self.range(pages.start.0, pages.end.0 - pages.start.0);
        self.uffd.wake(start, len).map_err(io_error)
    }

    pub fn wake_all(&self) -> io::Result<()> {
        self.wake(PageNo(0)..PageNo(self.pages))
    }

    fn range(&self, first: u32, count: u32) -> (*mut c_void, usize) {
        let start = ptr::without_provenance_mut(self.address + first as usize * PAGE_SIZE);
        (start, count as usize * PAGE_SIZE)
    }
}

impl AsFd for Faults {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The crate's `Errno` is that of an older nix.
fn errno(error: userfaultfd::Error) -> Errno {
    use userfaultfd::Error::{CopyFailed, PartiallyCopied, SystemError, ZeropageFailed};
    match error {
        SystemError(errno) | ZeropageFailed(errno) | CopyFailed(errno) => {
            Errno::from_raw(errno as i32)
        }
        PartiallyCopied(_) => Errno::EAGAIN,
        _ => Errno::EINVAL,
    }
}

fn io_error(error: userfaultfd::Error) -> io::Error {
    io::Error::other(error.source().map_or_else(|| error.to_string(), ToString::to_string))
}
