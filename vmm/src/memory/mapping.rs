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

/// Writes go to private copies, so `file` may be read-only. Without one, the memory is zeroed.
pub(super) fn map(file: Option<File>, bytes: u64) -> io::Result<MmapRegion> {
    let flags = if file.is_some() { FLAGS } else { FLAGS | MapFlags::MAP_ANONYMOUS };
    let file = file.map(|file| FileOffset::new(file, 0));
    MmapRegion::build(file, size(bytes)?, PROT.bits(), flags.bits()).map_err(io::Error::other)
}

fn size(bytes: u64) -> io::Result<usize> {
    bytes.try_into().map_err(io::Error::other)
}

impl Mapping {
    pub fn anonymous(bytes: u64) -> Result<Self> {
        map(None, bytes).and_then(Self::new).context("map the guest's memory")
    }

    pub fn new(whole: MmapRegion) -> io::Result<Self> {
        let (bytes, prot, flags) = (whole.size() as u64, whole.prot(), whole.flags());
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
