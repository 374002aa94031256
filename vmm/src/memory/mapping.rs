//! The range of this process's address space that holds the guest's RAM.
//!
//! The memory behind the range can be replaced at any time. That is safe because it is only reached
//! through volatile accesses and system calls, and no part of it is unmapped even for a moment.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;

use nix::errno::Errno;
use nix::libc;
use nix::sys::mman::{self, MRemapFlags, MapFlags, MmapAdvise, ProtFlags};
use vm_memory::{FileOffset, GuestMemoryMmap, GuestRegionMmap, MmapRegion};
use vm_memory::{VolatileMemory, VolatileSlice};

use super::{PAGE_SIZE, PageRange, PageSet};
use crate::layout;

const PROT: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);
/// Memory is oversubscribed by design: a clone uses only what it writes.
const FLAGS: MapFlags = MapFlags::MAP_PRIVATE.union(MapFlags::MAP_NORESERVE);

/// How many pages of a staged mapping are moved in one call. KVM may walk every page of the range,
/// and the guest's faults wait meanwhile.
const MOVED_AT_ONCE: u32 = 1 << 16;

/// The RAM as one contiguous range. The guest sees it as one or two regions, around the MMIO hole.
pub(super) struct Mapping {
    guest: GuestMemoryMmap,
    whole: MmapRegion,
    pages: u32,
}

/// A private mapping of a file, with anonymous memory for its holes, that is made at another address
/// and later takes the RAM's place. Making it can fail for lack of memory, and moving it cannot.
pub(super) struct StagedMapping(Vec<(PageRange, MmapRegion)>);

/// The page tables that `detach_page_tables` moved to another address. Dropping this frees them,
/// which takes a while.
pub(crate) struct DetachedMapping(NonNull<c_void>, usize);

/// Runs of pages, as the argument of `writev`.
pub(super) struct IoVecs<'a>(Vec<libc::iovec>, PhantomData<&'a Mapping>);

/// Maps `file` copy-on-write, so the file may be read-only. Without a file, the memory is zeroed.
pub(super) fn map(file: Option<FileOffset>, pages: u32) -> io::Result<MmapRegion> {
    let flags = if file.is_some() { FLAGS } else { FLAGS | MapFlags::MAP_ANONYMOUS };
    MmapRegion::build(file, pages as usize * PAGE_SIZE, PROT.bits(), flags.bits())
        .map_err(io::Error::other)
}

/// Faults a part of `region` in for writing, which is quicker than a fault for each page. If that
/// fails, the pages fault one by one.
pub(super) fn populate(region: &MmapRegion, offset: usize, len: usize) {
    let (address, len) =
        (region.as_ptr().wrapping_add(offset), len.min(region.size().saturating_sub(offset)));
    // SAFETY: the range lies inside `region`, and this advice changes nothing that it holds.
    unsafe { libc::madvise(address.cast(), len, libc::MADV_POPULATE_WRITE) };
}

impl Mapping {
    /// Maps `pages` of zeroed memory.
    pub fn new(pages: u32) -> io::Result<Self> {
        Self::of(map(None, pages)?, pages)
    }

    /// Like `new`, with 2 MiB pages that are reserved in the host's pool at once.
    pub fn on_huge_pages(pages: u32) -> io::Result<Self> {
        let flags = MapFlags::MAP_PRIVATE
            | MapFlags::MAP_ANONYMOUS
            | MapFlags::MAP_HUGETLB
            | MapFlags::MAP_HUGE_2MB;
        let whole = MmapRegion::build(None, pages as usize * PAGE_SIZE, PROT.bits(), flags.bits());
        Self::of(whole.map_err(io::Error::other)?, pages)
    }

    fn of(whole: MmapRegion, pages: u32) -> io::Result<Self> {
        let (bytes, prot, flags) = (whole.size() as u64, whole.prot(), whole.flags());
        let (mut regions, mut offset) = (Vec::new(), 0);
        for (start, len) in layout::ram_ranges(bytes) {
            let len = usize::try_from(len).map_err(io::Error::other)?;
            let address = whole.as_ptr().wrapping_add(offset);
            // SAFETY: the ranges add up to `bytes`, so this one lies inside `whole`. That lives
            // as long as `guest`, which is only lent out, and never cloned.
            let part = unsafe { MmapRegion::build_raw(address, len, prot, flags) };
            regions.extend(GuestRegionMmap::new(part.map_err(io::Error::other)?, start));
            offset += len;
        }
        let guest = GuestMemoryMmap::from_regions(regions).map_err(io::Error::other)?;
        Ok(Self { guest, whole, pages })
    }

    /// Replaces `range` with a copy-on-write mapping of `file` from `offset` on.
    pub fn map_private(&self, range: PageRange, file: impl AsFd, offset: u64) -> io::Result<()> {
        self.put(range, file, offset, FLAGS)
    }

    /// Empties the page tables of `range`, and frees its private pages. The range then reads as the
    /// file that is mapped there, so after `map_shared` it reads as before.
    pub fn evict(&self, range: PageRange) -> io::Result<()> {
        let address = NonNull::new(self.address_of(range)?).ok_or(ErrorKind::InvalidInput)?;
        // SAFETY: the range lies inside this mapping, and stays mapped.
        Ok(unsafe { mman::madvise(address, range.bytes(), MmapAdvise::MADV_DONTNEED) }?)
    }

    /// Sets whether a forked process gets `range`. Leaving a range out spares `fork` the copy of
    /// its page tables, and lets KVM keep its own mappings of it.
    pub fn set_inherited(&self, range: PageRange, is_inherited: bool) -> io::Result<()> {
        let address = NonNull::new(self.address_of(range)?).ok_or(ErrorKind::InvalidInput)?;
        let advice = if is_inherited { MmapAdvise::MADV_DOFORK } else { MmapAdvise::MADV_DONTFORK };
        // SAFETY: this advice changes nothing that this process sees.
        Ok(unsafe { mman::madvise(address, range.bytes(), advice) }?)
    }

    /// Sets whether later faults bring in transparent huge pages.
    pub fn use_huge_pages(&self, is_on: bool) -> io::Result<()> {
        let address = NonNull::new(self.address()).ok_or(ErrorKind::InvalidInput)?;
        let advice = if is_on { MmapAdvise::MADV_HUGEPAGE } else { MmapAdvise::MADV_NOHUGEPAGE };
        // SAFETY: this advice changes nothing that this process sees.
        Ok(unsafe { mman::madvise(address, self.len(), advice) }?)
    }

    /// Replaces the whole range with a shared mapping of `file`, so that all writes go to the file.
    pub fn map_shared(&self, file: &File) -> io::Result<()> {
        self.put(self.all(), file, 0, MapFlags::MAP_SHARED)
    }

    /// Moves the page tables of a mapping from `map_shared` to another address. The mapping reads
    /// as before, but replacing it is now quick, because there is nothing to tear down.
    pub fn detach_page_tables(&self) -> io::Result<DetachedMapping> {
        let keep_range = MRemapFlags::from_bits_retain(libc::MREMAP_DONTUNMAP);
        let (flags, len) = (MRemapFlags::MREMAP_MAYMOVE | keep_range, self.len());
        let address = NonNull::new(self.address()).ok_or(ErrorKind::InvalidInput)?;
        // SAFETY: the old range stays mapped, and the kernel picks a free one for the new.
        let detached =
            DetachedMapping(unsafe { mman::mremap(address, len, len, flags, None) }?, len);
        // A holder would copy these page tables for nothing, and could write to the file.
        // SAFETY: this advice changes nothing that this process sees.
        unsafe { mman::madvise(detached.0, len, MmapAdvise::MADV_DONTFORK) }?;
        Ok(detached)
    }

    /// Lists the runs of `pages`, so that they can be written without allocating.
    pub fn gather(&self, pages: &PageSet) -> io::Result<IoVecs<'_>> {
        let part = |run| Ok(libc::iovec { iov_base: self.address_of(run)?, iov_len: run.bytes() });
        Ok(IoVecs(pages.runs(u32::MAX).map(part).collect::<io::Result<_>>()?, PhantomData))
    }

    pub fn slice(&self, range: PageRange) -> io::Result<VolatileSlice<'_>> {
        Ok(self.whole.get_slice(range.offset(), range.bytes()).or(Err(ErrorKind::InvalidInput))?)
    }

    pub fn guest(&self) -> &GuestMemoryMmap {
        &self.guest
    }

    pub fn address(&self) -> *mut c_void {
        self.whole.as_ptr().cast()
    }

    /// Where a range starts, if it lies inside this mapping.
    pub fn address_of(&self, range: PageRange) -> io::Result<*mut c_void> {
        self.place(range).map(|_| self.address().wrapping_byte_add(range.offset()))
    }

    pub fn len(&self) -> usize {
        self.whole.size()
    }

    pub fn pages(&self) -> u32 {
        self.pages
    }

    pub fn all(&self) -> PageRange {
        (0..self.pages).into()
    }

    fn put(
        &self,
        range: PageRange,
        file: impl AsFd,
        offset: u64,
        flags: MapFlags,
    ) -> io::Result<()> {
        let ((address, len), offset) = (self.place(range)?, offset.cast_signed());
        // SAFETY: the range lies inside this mapping.
        unsafe { mman::mmap(Some(address), len, PROT, flags | MapFlags::MAP_FIXED, file, offset) }?;
        Ok(())
    }

    /// The address and the length of `range`. Fails if it is empty, or lies outside this mapping.
    fn place(&self, range: PageRange) -> io::Result<(NonZeroUsize, NonZeroUsize)> {
        let address = NonZeroUsize::new(self.address().addr() + range.offset());
        let place = address.zip(NonZeroUsize::new(range.bytes()));
        let is_inside = range.offset() + range.bytes() <= self.len();
        Ok(place.filter(|_| is_inside).ok_or(ErrorKind::InvalidInput)?)
    }
}

impl StagedMapping {
    pub fn new(file: &File, pages: u32, holes: &[PageRange]) -> io::Result<Self> {
        let file = Arc::new(file.try_clone()?);
        let data = &PageSet::from(0..pages) - &holes.iter().copied().collect();
        let source = |range: PageRange| FileOffset::from_arc(file.clone(), range.offset() as u64);
        let data = data.runs(u32::MAX).map(|range| (range, Some(source(range))));
        let parts = data.chain(holes.iter().map(|&hole| (hole, None)));
        let parts = parts.map(|(range, file)| Ok((range, map(file, range.count)?)));
        parts.collect::<io::Result<_>>().map(Self)
    }

    /// Replaces all of `mapping`, which must have the same size.
    pub fn move_into(self, mapping: &Mapping) {
        for (range, region) in self.0 {
            // Its addresses are free once it has moved, so it must not unmap them.
            let region = ManuallyDrop::new(region);
            for part in PageSet::from(range.numbers()).runs(MOVED_AT_ONCE) {
                let from = region.as_ptr().wrapping_add(part.offset() - range.offset());
                let to = mapping.address_of(part).ok().and_then(NonNull::new);
                let (from, to) = NonNull::new(from).zip(to).expect("both mappings have the range");
                let flags = MRemapFlags::MREMAP_MAYMOVE | MRemapFlags::MREMAP_FIXED;
                // SAFETY: nothing points into the source, and the target lies inside `mapping`.
                unsafe { mman::mremap(from.cast(), part.bytes(), part.bytes(), flags, Some(to)) }
                    .expect("the guest cannot go on without its memory");
            }
        }
    }
}

impl IoVecs<'_> {
    /// Writes all runs to `target`, end to end. It neither allocates nor locks, so a forked process
    /// may call it.
    pub fn write_to(&mut self, target: BorrowedFd) -> io::Result<()> {
        let mut rest = &mut self.0[..];
        while !rest.is_empty() {
            let count = libc::UIO_MAXIOV.min(rest.len().try_into().unwrap_or(libc::UIO_MAXIOV));
            // SAFETY: there are so many parts, and each lies inside the mapping.
            let mut done = match Errno::result(unsafe {
                libc::writev(target.as_raw_fd(), rest.as_ptr(), count)
            }) {
                Err(Errno::EINTR) => continue,
                other => other?.unsigned_abs(),
            };
            while let Some(part) = rest.first_mut() {
                let len = part.iov_len.min(done);
                (part.iov_base, done) = (part.iov_base.wrapping_byte_add(len), done - len);
                part.iov_len -= len;
                if part.iov_len > 0 {
                    break;
                }
                rest = &mut rest[1..];
            }
        }
        Ok(())
    }
}

impl Drop for DetachedMapping {
    fn drop(&mut self) {
        // SAFETY: `detach_page_tables` made this mapping, and nothing points into it.
        let _ = unsafe { mman::munmap(self.0, self.1) };
    }
}
