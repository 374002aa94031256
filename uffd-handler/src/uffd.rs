//! A wrapper of userfaultfd that works in pages. It reads a VMM's faults, and maps pages into that
//! VMM's memory.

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
use parking_lot::RwLock;
use roaring::RoaringBitmap;
use userfaultfd::{Event, Uffd};

/// The number of 4 KiB pages in a huge page.
pub(crate) const PAGES_PER_HUGE_PAGE: u32 = 512;

/// One VMM's userfaultfd.
pub(crate) struct Userfaultfd(Arc<Uffd>);

/// Where the pages of one page map lie in the VMM memory that is registered with a userfaultfd.
pub(crate) struct Span {
    uffd: Arc<Uffd>,
    segments: Vec<Segment>,
    /// How many pages fault and are mapped as one: 1, or `PAGES_PER_HUGE_PAGE`.
    pub unit: u32,
    /// The pages that the VMM has discarded, which must read as zero from then on. Only anonymous
    /// memory, which maps no base, has this set.
    ///
    /// Mapping pages holds the lock shared. Reading an event holds it exclusively, since the kernel
    /// discards the pages as soon as the event is read.
    removed: Option<RwLock<RoaringBitmap>>,
}

/// A run of a map's pages that is contiguous in the VMM's address space.
pub(crate) struct Segment {
    pages: Range<u32>,
    address: usize,
}

/// What to put into the pages that are being mapped.
#[derive(Clone, Copy)]
pub(crate) enum Fill<'a> {
    /// The page that the base has at the same offset, through `UFFDIO_CONTINUE`.
    Base,
    /// The kernel's zero page.
    Zero,
    /// Private copies of these bytes, which cover the whole run.
    Copy(&'a [u8]),
}

impl Userfaultfd {
    /// Wraps a descriptor from a VMM. Any other kind of file is refused, because its bytes would be
    /// taken for the kernel's messages.
    pub fn new(uffd: OwnedFd) -> io::Result<Self> {
        if fs::read_link(crate::proc_fd_path(&uffd))? != Path::new("anon_inode:[userfaultfd]") {
            return Err(io::Error::other("the descriptor is no userfaultfd"));
        }
        // SAFETY: the descriptor is open, and its ownership passes to the `Uffd`.
        Ok(Self(Arc::new(unsafe { Uffd::from_raw_fd(uffd.into_raw_fd()) })))
    }

    /// The span of a whole base that the VMM has mapped at `address`.
    pub fn span(&self, address: u64, pages: u32) -> io::Result<Span> {
        let segments = vec![Segment::new(0..pages, address)?];
        Ok(Span { uffd: self.0.clone(), segments, unit: 1, removed: None })
    }

    /// The span of anonymous memory, which can only be given copies of pages.
    pub fn private_span(&self, segments: Vec<Segment>, unit: u32) -> Span {
        Span { uffd: self.0.clone(), segments, unit, removed: Some(RwLock::default()) }
    }

    /// Reads the address of the next fault, or returns `None` if no fault is queued. Pages that the
    /// VMM has discarded meanwhile are recorded in `private`.
    pub fn next(&self, private: Option<&Span>) -> io::Result<Option<usize>> {
        let mut removed = private.and_then(|span| Some((span, span.removed.as_ref()?.write())));
        loop {
            match (self.0.read_event().map_err(io_error)?, &mut removed) {
                (None, _) => return Ok(None),
                (Some(Event::Pagefault { addr, .. }), _) => return Ok(Some(addr.addr())),
                (Some(Event::Remove { start, end }), Some((span, removed))) => {
                    for segment in &span.segments {
                        removed.insert_range(
                            segment.page_near(start.addr())..segment.page_near(end.addr()),
                        );
                    }
                }
                (Some(other), _) => {
                    return Err(io::Error::other(format!("unexpected event {other:?}")));
                }
            }
        }
    }
}

impl Segment {
    pub fn new(pages: Range<u32>, address: u64) -> io::Result<Self> {
        let address = usize::try_from(address).map_err(io::Error::other)?;
        if address.checked_add(pages.len() * PAGE_SIZE).is_none() {
            return Err(io::Error::other("the memory's address is out of range"));
        }
        Ok(Self { pages, address })
    }

    /// The page at an address. An address outside the segment gives its start or its end.
    fn page_near(&self, address: usize) -> u32 {
        let offset = u32::try_from(address.saturating_sub(self.address) / PAGE_SIZE);
        self.pages.start.saturating_add(offset.unwrap_or(u32::MAX)).min(self.pages.end)
    }

    /// The part of `pages` that lies in this segment.
    fn part_of(&self, pages: &Range<PageNo>) -> Range<u32> {
        pages.start.0.max(self.pages.start)..pages.end.0.min(self.pages.end)
    }

    /// The address and the length in bytes of `count` pages from `first`.
    fn range(&self, first: u32, count: u32) -> (*mut c_void, usize) {
        let start = self.address + (first - self.pages.start) as usize * PAGE_SIZE;
        (ptr::without_provenance_mut(start), count as usize * PAGE_SIZE)
    }
}

impl Span {
    /// Whether this is anonymous memory, and not a mapping of a base.
    pub fn is_private(&self) -> bool {
        self.removed.is_some()
    }

    /// Whether the VMM has discarded the page.
    pub fn is_removed(&self, page: PageNo) -> bool {
        self.removed.as_ref().is_some_and(|removed| removed.read().contains(page.0))
    }

    /// The first page of the unit that an address lies in.
    pub fn page_at(&self, address: usize) -> Option<PageNo> {
        let after = self.segments.iter().filter(|segment| segment.address <= address);
        let mut found = after.map(|segment| (segment.page_near(address), segment.pages.end));
        found.find(|(page, end)| page < end).map(|(page, _)| PageNo(page - page % self.unit))
    }

    /// Maps whole units, and wakes no thread. Pages that the guest already has are left as they
    /// are.
    pub fn map(&self, pages: Range<PageNo>, fill: Fill) -> io::Result<()> {
        let removed = self.removed.as_ref().map(RwLock::read);
        for segment in &self.segments {
            let Range { start: mut next, end } = segment.part_of(&pages);
            while next < end {
                let (run, is_removed) = removed.as_ref().map_or((next..end, false), |removed| {
                    let is_removed = removed.contains(next);
                    let other = (next..end).find(|&page| removed.contains(page) != is_removed);
                    (next..other.unwrap_or(end), is_removed)
                });
                let fill = match fill {
                    _ if is_removed => Fill::Zero,
                    Fill::Copy(bytes) => {
                        Fill::Copy(&bytes[(next - pages.start.0) as usize * PAGE_SIZE..])
                    }
                    other => other,
                };
                next = run.end;
                match fill {
                    // The kernel has no shared zero page for huge pages, so zeroes are copied.
                    Fill::Zero if self.unit > 1 => self.map_run(
                        segment,
                        run.clone(),
                        Fill::Copy(&vec![0; run.len() * PAGE_SIZE]),
                    )?,
                    _ => self.map_run(segment, run, fill)?,
                }
            }
        }
        Ok(())
    }

    /// Wakes the threads that wait for these pages. If a page is still absent, its thread faults
    /// again.
    pub fn wake(&self, pages: Range<PageNo>) -> io::Result<()> {
        self.segments.iter().try_for_each(|segment| {
            let Some(part) = Some(segment.part_of(&pages)).filter(|it| !it.is_empty()) else {
                return Ok(());
            };
            let (start, len) = segment.range(part.start, part.end - part.start);
            self.uffd.wake(start, len).map_err(io_error)
        })
    }

    pub fn wake_all(&self) -> io::Result<()> {
        self.wake(PageNo(0)..PageNo(u32::MAX))
    }

    fn map_run(&self, segment: &Segment, run: Range<u32>, fill: Fill) -> io::Result<()> {
        let (mut next, mut longest) = (run.start, u32::MAX);
        while next < run.end {
            let (start, len) = segment.range(next, longest.min(run.end - next));
            let done = match fill {
                Fill::Base => self.uffd.r#continue(start, len, false),
                // SAFETY: the range is in the VMM's address space, so no memory of ours changes.
                Fill::Zero => unsafe { self.uffd.zeropage(start, len, false) }.map(|n| n as u64),
                Fill::Copy(bytes) => {
                    let source = &bytes[(next - run.start) as usize * PAGE_SIZE..][..len];
                    // SAFETY: as above, and the source has that length.
                    unsafe { self.uffd.copy(source.as_ptr().cast(), start, len, false) }
                        .map(|n| n as u64)
                }
            };
            match done.map_err(errno) {
                Ok(bytes) => next += u32::try_from(bytes / PAGE_SIZE as u64).unwrap_or(1).max(1),
                // A page that was write-protected and then freed leaves a marker, which the kernel
                // replaces with a copy and not with the zero page.
                Err(Errno::EEXIST) if matches!(fill, Fill::Zero) && run.len() == 1 => {
                    return self.map_run(segment, run, Fill::Copy(&[0; PAGE_SIZE]));
                }
                Err(Errno::EEXIST) => next += self.unit,
                // The call stopped partway, and the crate does not say where. Go on a unit at a
                // time.
                Err(Errno::EAGAIN) if longest > self.unit => longest = self.unit,
                // `EAGAIN` means that an event is unread, and the guest faults again if it needs
                // the page. The other two mean that the VMM is gone.
                Err(Errno::EAGAIN | Errno::ESRCH | Errno::ENOENT) => break,
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }
}

impl AsFd for Userfaultfd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Extracts the error number. The `userfaultfd` crate has the `Errno` of an older nix.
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

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::num::NonZeroUsize;
    use std::os::unix::fs::FileExt;

    use nix::sys::memfd::{MFdFlags, memfd_create};
    use nix::sys::mman::{MapFlags, ProtFlags, mmap};
    use userfaultfd::{RegisterMode, UffdBuilder};

    use super::*;

    #[test]
    fn a_zero_page_takes_the_place_of_a_write_protection_marker() {
        let file = File::from(memfd_create("base", MFdFlags::MFD_CLOEXEC).unwrap());
        let (len, prot) =
            (NonZeroUsize::new(PAGE_SIZE).unwrap(), ProtFlags::PROT_READ | ProtFlags::PROT_WRITE);
        file.set_len(PAGE_SIZE as u64).unwrap();
        // SAFETY: the kernel picks the address, and nothing here touches the memory.
        let page =
            unsafe { mmap(None, len, prot, MapFlags::MAP_PRIVATE, &file, 0) }.unwrap().as_ptr();
        let uffd = UffdBuilder::new().create().unwrap();
        uffd.register_with_mode(
            page,
            PAGE_SIZE,
            RegisterMode::MISSING | RegisterMode::WRITE_PROTECT,
        )
        .unwrap();
        uffd.write_protect(page, PAGE_SIZE).unwrap();

        let span = Userfaultfd(Arc::new(uffd)).span(page.addr() as u64, 1).unwrap();
        span.map(PageNo(0)..PageNo(1), Fill::Zero).unwrap();
        let (mut entry, offset) = ([0; 8], page.addr() / PAGE_SIZE * 8);
        File::open("/proc/self/pagemap").unwrap().read_exact_at(&mut entry, offset as u64).unwrap();
        assert_eq!(u64::from_ne_bytes(entry) >> 63, 1, "the page is not present");
    }
}
