//! One range of this process's address space, seen as the guest's one or two ranges of RAM.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::num::NonZeroUsize;

use nix::sys::mman::{self, MapFlags, ProtFlags};
use vm_memory::{FileOffset, GuestMemoryMmap, GuestRegionMmap, MmapRegion, VolatileMemory};

use super::PageRange;
use crate::error::{Context, Error, Result};
use crate::layout;

const PROT: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);
/// Memory is oversubscribed by design: a clone uses only what it writes.
const FLAGS: MapFlags = MapFlags::MAP_PRIVATE.union(MapFlags::MAP_NORESERVE);

pub(super) struct Mapping {
    guest: GuestMemoryMmap,
    whole: MmapRegion,
}

impl Mapping {
    pub fn anonymous(bytes: u64) -> Result<Self> {
        Self::new(None, bytes, FLAGS | MapFlags::MAP_ANONYMOUS).context("map the guest's memory")
    }

    /// Writes go to private copies, so `file` may be read-only.
    pub fn over(file: &File, bytes: u64) -> Result<Self> {
        let map = || Self::new(Some(FileOffset::new(file.try_clone()?, 0)), bytes, FLAGS);
        map().context("map the snapshot's memory")
    }

    fn new(file: Option<FileOffset>, bytes: u64, flags: MapFlags) -> io::Result<Self> {
        let size = |bytes: u64| usize::try_from(bytes).map_err(io::Error::other);
        let (prot, flags) = (PROT.bits(), flags.bits());
        let whole = MmapRegion::build(file, size(bytes)?, prot, flags).map_err(io::Error::other)?;
        let (mut regions, mut offset) = (Vec::new(), 0);
        for (start, len) in layout::ram_ranges(bytes) {
            let (address, len) = (whole.as_ptr().wrapping_add(offset), size(len)?);
            // SAFETY: the ranges add up to `bytes`, so this one lies inside `whole`. That lives
            // as long as `guest`, which is only lent out, and never cloned.
            let part = unsafe { MmapRegion::build_raw(address, len, prot, flags) };
            regions.extend(GuestRegionMmap::new(part.map_err(io::Error::other)?, start));
            offset += len;
        }
        Ok(Self { guest: GuestMemoryMmap::from_regions(regions).map_err(io::Error::other)?, whole })
    }

    /// Puts fresh, zeroed memory in the place of `range`.
    pub fn make_anonymous(&mut self, range: PageRange) -> Result<()> {
        let inside = range.offset() + range.bytes() <= self.len();
        let Some(len) = NonZeroUsize::new(range.bytes()).filter(|_| inside) else {
            return Err(Error::BadState("a hole lies outside the memory".to_owned()));
        };
        let address = NonZeroUsize::new(self.address().addr() + range.offset());
        // SAFETY: the range lies inside this mapping, and `&mut self` shows that nothing is
        // borrowed from it.
        unsafe { mman::mmap_anonymous(address, len, PROT, FLAGS | MapFlags::MAP_FIXED) }
            .map(drop)
            .context("map zeroed memory")
    }

    pub fn read(&self, range: PageRange, buffer: &mut [u8]) -> io::Result<()> {
        let source = self.whole.get_slice(range.offset(), range.bytes());
        source.map_err(io::Error::other)?.copy_to(buffer);
        Ok(())
    }

    pub fn guest(&self) -> &GuestMemoryMmap {
        &self.guest
    }

    pub fn address(&self) -> *mut c_void {
        self.whole.as_ptr().cast()
    }

    pub fn len(&self) -> usize {
        self.whole.size()
    }
}
