//! One range of this process's address space, seen as the guest's one or two ranges of RAM.
//!
//! What lies behind the range can be replaced at any time: it is only ever reached through volatile
//! accesses and system calls, and no part of it is unmapped even for a moment.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::ptr::NonNull;

use nix::errno::Errno;
use nix::libc;
use nix::sys::mman::{self, MRemapFlags, MapFlags, ProtFlags};
use vm_memory::{FileOffset, GuestMemoryMmap, GuestRegionMmap, MmapRegion};

use super::{PAGE_SIZE, PageRange};
use crate::layout;

const PROT: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);
/// Memory is oversubscribed by design: a clone uses only what it writes.
const FLAGS: MapFlags = MapFlags::MAP_PRIVATE.union(MapFlags::MAP_NORESERVE);

pub(super) struct Mapping {
    guest: GuestMemoryMmap,
    whole: MmapRegion,
    pages: u32,
}

/// Page tables that were moved out of the way. Dropping this frees them, which takes a while.
pub(crate) struct Aside(NonNull<c_void>, usize);

#[derive(Clone, Copy)]
pub(super) enum Transfer {
    /// To a file, at the pages' own offset.
    Store,
    /// From there.
    Load,
    /// To a stream.
    Send,
}

/// Writes go to private copies, so `file` may be read-only. Without one, the memory is zeroed.
pub(super) fn map(file: Option<File>, pages: u32) -> io::Result<MmapRegion> {
    let flags = if file.is_some() { FLAGS } else { FLAGS | MapFlags::MAP_ANONYMOUS };
    let (file, len) = (file.map(|file| FileOffset::new(file, 0)), pages as usize * PAGE_SIZE);
    MmapRegion::build(file, len, PROT.bits(), flags.bits()).map_err(io::Error::other)
}

impl Mapping {
    /// It starts out zeroed.
    pub fn new(pages: u32) -> io::Result<Self> {
        let whole = map(None, pages)?;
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

    /// Puts fresh, zeroed memory in the place of `range`.
    pub fn put_zeroes(&self, range: PageRange) -> io::Result<()> {
        let (address, len) = self.place(range)?;
        // SAFETY: the range lies inside this mapping.
        unsafe { mman::mmap_anonymous(Some(address), len, PROT, FLAGS | MapFlags::MAP_FIXED) }?;
        Ok(())
    }

    /// Puts the same range of `file` there, to be copied on write.
    pub fn put_private(&self, range: PageRange, file: impl AsFd) -> io::Result<()> {
        self.put(range, file, FLAGS)
    }

    /// Has all writes go to `file`.
    pub fn put_shared(&self, file: &File) -> io::Result<()> {
        self.put(self.all(), file, MapFlags::MAP_SHARED)
    }

    /// Empties a mapping from `put_shared` without the cost of tearing it down, so that replacing
    /// it is quick. It reads as before.
    pub fn move_aside(&self) -> io::Result<Aside> {
        let keep_range = MRemapFlags::from_bits_retain(libc::MREMAP_DONTUNMAP);
        let (flags, len) = (MRemapFlags::MREMAP_MAYMOVE | keep_range, self.len());
        let address = NonNull::new(self.address()).ok_or(ErrorKind::InvalidInput)?;
        // SAFETY: the old range stays mapped, and the kernel picks a free one for the new.
        Ok(Aside(unsafe { mman::mremap(address, len, len, flags, None) }?, len))
    }

    /// It neither allocates nor locks, so a forked process may call it.
    pub fn transfer(&self, range: PageRange, how: Transfer, fd: BorrowedFd) -> io::Result<()> {
        self.place(range)?;
        let (mut offset, end, fd) =
            (range.offset(), range.offset() + range.bytes(), fd.as_raw_fd());
        while offset < end {
            let (start, len) = (self.address().wrapping_byte_add(offset), end - offset);
            let at = (offset as u64).cast_signed();
            // SAFETY: the bytes lie inside this mapping.
            let moved = Errno::result(unsafe {
                match how {
                    Transfer::Store => libc::pwrite(fd, start, len, at),
                    Transfer::Load => libc::pread(fd, start, len, at),
                    Transfer::Send => libc::write(fd, start, len),
                }
            });
            match moved {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(len) => offset += len.unsigned_abs(),
                Err(Errno::EINTR) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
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

    fn put(&self, range: PageRange, file: impl AsFd, flags: MapFlags) -> io::Result<()> {
        let ((address, len), offset) = (self.place(range)?, (range.offset() as u64).cast_signed());
        // SAFETY: the range lies inside this mapping.
        unsafe { mman::mmap(Some(address), len, PROT, flags | MapFlags::MAP_FIXED, file, offset) }?;
        Ok(())
    }

    fn place(&self, range: PageRange) -> io::Result<(NonZeroUsize, NonZeroUsize)> {
        let address = NonZeroUsize::new(self.address().addr() + range.offset());
        let place = address.zip(NonZeroUsize::new(range.bytes()));
        let is_inside = range.offset() + range.bytes() <= self.len();
        Ok(place.filter(|_| is_inside).ok_or(ErrorKind::InvalidInput)?)
    }
}

impl Drop for Aside {
    fn drop(&mut self) {
        // SAFETY: `move_aside` made this mapping, and nothing points into it.
        let _ = unsafe { mman::munmap(self.0, self.1) };
    }
}
