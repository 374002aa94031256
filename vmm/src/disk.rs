//! A disk's content: a shared base that is paged in on demand, under a private overlay.
//!
//! The overlay is a sparse file of the disk's size. A bitmap says which pages are its own, and
//! those among them that are holes in it are zero. A disk without a base is all overlay.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use mvm_wire::Fd;
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::unistd::{Whence, lseek};
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use vm_memory::{MmapRegion, VolatileMemory};

use crate::error::{Context, Error, Result};
use crate::memory::{LazyMapper, PAGE_SIZE, PageSet};

pub const MAX_DISKS: usize = 10;
pub const MAX_DISK_BYTES: u64 = 256 << 30;
const PAGE: u64 = PAGE_SIZE as u64;

/// What a clone inherits of a disk, besides its content.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskShape {
    pub pages: u32,
    pub read_only: bool,
}

impl DiskShape {
    pub fn bytes(self) -> u64 {
        u64::from(self.pages) * PAGE
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct DiskFiles {
    pub pages: u32,
    pub base: Option<Fd>,
    /// A disk without one is read-only. Over a base, it must start out as one hole.
    pub overlay: Option<Fd>,
}

/// How a writable disk differs from its base, or from zero. It holds while the machine is frozen.
#[derive(Serialize, Deserialize)]
pub struct DiskChanges {
    /// Has the pages of `written`, at their own offsets.
    pub overlay: Fd,
    pub written: PageSet,
    pub discarded: PageSet,
}

pub(crate) struct Disk {
    pages: u32,
    base: Option<MmapRegion>,
    overlay: Option<File>,
    own: Mutex<PageSet>,
    /// Held exclusively while a page is copied up, so that the copy undoes no write.
    writing: RwLock<()>,
}

impl Disk {
    pub fn open(files: DiskFiles, mapper: &mut LazyMapper) -> Result<Self> {
        let bytes = u64::from(files.pages) * PAGE;
        if !(1..=MAX_DISK_BYTES).contains(&bytes) {
            return Err(Error::Limit(format!("a disk has 4 KiB to {} GiB", MAX_DISK_BYTES >> 30)));
        }
        let base = files.base.map(|base| mapper.map(base, bytes)).transpose()?;
        let overlay = files.overlay.map(Fd::into_owned).transpose().context("open a disk")?;
        Ok(Self::new(files.pages, base, overlay))
    }

    pub fn new(pages: u32, base: Option<MmapRegion>, overlay: Option<File>) -> Self {
        Self {
            pages,
            base,
            overlay,
            own: Mutex::new(PageSet::new(pages)),
            writing: RwLock::new(()),
        }
    }

    pub fn shape(&self) -> DiskShape {
        DiskShape { pages: self.pages, read_only: self.overlay.is_none() }
    }

    pub fn bytes(&self) -> u64 {
        self.shape().bytes()
    }

    /// Waits for the page handler where the base lacks a page.
    pub fn read(&self, mut offset: u64, mut buffer: &mut [u8]) -> io::Result<()> {
        let pages = self.pages_of(offset, buffer.len() as u64)?;
        let owned: Vec<bool> = pages.map(|page| self.owns(page)).collect();
        for run in owned.chunk_by(bool::eq) {
            let len = (run.len() * PAGE_SIZE - index(offset % PAGE)).min(buffer.len());
            let (part, rest) = buffer.split_at_mut(len);
            match &self.base {
                Some(base) if !run[0] => {
                    base.get_slice(index(offset), len).map_err(io::Error::other)?.copy_to(part);
                }
                _ => self.overlay()?.read_exact_at(part, offset)?,
            }
            (offset, buffer) = (offset + len as u64, rest);
        }
        Ok(())
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let (overlay, pages) = (self.overlay()?, self.pages_of(offset, bytes.len() as u64)?);
        for edge in [offset, offset + bytes.len() as u64] {
            if !edge.is_multiple_of(PAGE) {
                self.copy_up(overlay, edge - edge % PAGE)?;
            }
        }
        let _writing = self.writing.read();
        overlay.write_all_at(bytes, offset)?;
        self.take(pages);
        Ok(())
    }

    /// Turns the whole pages in a range to zeroes, which take no space here or in a snapshot.
    pub fn discard(&self, offset: u64, len: u64) -> io::Result<()> {
        self.pages_of(offset, len)?;
        let (start, end) = (offset.next_multiple_of(PAGE), (offset + len) / PAGE * PAGE);
        if start < end {
            let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
            let _writing = self.writing.read();
            fallocate(self.overlay()?, punch, start.cast_signed(), (end - start).cast_signed())?;
            self.take(self.pages_of(start, end - start)?);
        }
        Ok(())
    }

    pub fn flush(&self) -> io::Result<()> {
        self.overlay.as_ref().map_or(Ok(()), File::sync_data)
    }

    /// `None` for a read-only disk. No request may be in flight.
    pub fn changes(&self) -> io::Result<Option<DiskChanges>> {
        let Some(overlay) = &self.overlay else { return Ok(None) };
        let (mut written, mut discarded) = (PageSet::new(self.pages), PageSet::new(self.pages));
        let mut offset = 0;
        loop {
            let start = match lseek(overlay, offset, Whence::SeekData) {
                Err(Errno::ENXIO) => break,
                other => other?,
            };
            offset = lseek(overlay, start, Whence::SeekHole)?;
            let pages = self.pages_of(start.cast_unsigned(), (offset - start).cast_unsigned())?;
            // The host's blocks may be larger than pages, and a write may have failed halfway.
            pages.filter(|&page| self.owns(page)).for_each(|page| written.insert(page));
        }
        for run in self.own.lock().runs(u32::MAX) {
            let pages = run.first..run.first + run.count;
            pages.filter(|&page| !written.contains(page)).for_each(|page| discarded.insert(page));
        }
        Ok(Some(DiskChanges { overlay: Fd::new(overlay.try_clone()?), written, discarded }))
    }

    /// Makes the page at `offset` the overlay's own, so that a part of it can be written.
    fn copy_up(&self, overlay: &File, offset: u64) -> io::Result<()> {
        let pages = self.pages_of(offset, PAGE)?;
        if self.owns(pages.start) {
            return Ok(());
        }
        let mut bytes = [0; PAGE_SIZE];
        self.read(offset, &mut bytes)?;
        let _alone = self.writing.write();
        if !self.owns(pages.start) {
            overlay.write_all_at(&bytes, offset)?;
            self.take(pages);
        }
        Ok(())
    }

    fn owns(&self, page: u32) -> bool {
        self.base.is_none() || self.own.lock().contains(page)
    }

    fn take(&self, pages: Range<u32>) {
        let mut own = self.own.lock();
        pages.for_each(|page| own.insert(page));
    }

    fn overlay(&self) -> io::Result<&File> {
        self.overlay.as_ref().ok_or_else(|| ErrorKind::ReadOnlyFilesystem.into())
    }

    /// The pages that a range touches, if it lies on the disk.
    fn pages_of(&self, offset: u64, len: u64) -> io::Result<Range<u32>> {
        let end = offset.checked_add(len).filter(|&end| end <= self.bytes());
        let number = |page: u64| u32::try_from(page).expect("it lies on the disk");
        let end = number(end.ok_or(ErrorKind::InvalidInput)?.div_ceil(PAGE));
        Ok(if len == 0 { end } else { number(offset / PAGE) }..end)
    }
}

fn index(offset: u64) -> usize {
    offset.try_into().expect("the host has 64 bits")
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    const PAGES: u32 = 12;
    const SIZE: usize = PAGES as usize * PAGE_SIZE;

    fn over(content: &[u8]) -> Disk {
        let (base, overlay) = (MmapRegion::new(SIZE).unwrap(), tempfile::tempfile().unwrap());
        base.as_volatile_slice().copy_from(content);
        overlay.set_len(SIZE as u64).unwrap();
        Disk::new(PAGES, Some(base), Some(overlay))
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn it_reads_as_a_plain_array_would_and_so_do_its_changes(
            steps in vec((0..SIZE / 512, 0..30usize, any::<Option<u8>>()), 0..12),
        ) {
            let original: Vec<u8> = (1..=251).cycle().take(SIZE).collect();
            let (disk, mut model) = (over(&original), original.clone());
            for (sector, count, fill) in steps {
                let (start, end) = (sector * 512, SIZE.min((sector + count) * 512));
                if let Some(byte) = fill {
                    model[start..end].fill(byte);
                    disk.write(start as u64, &model[start..end]).unwrap();
                } else {
                    let whole = start.next_multiple_of(PAGE_SIZE)..end / PAGE_SIZE * PAGE_SIZE;
                    model.get_mut(whole).unwrap_or_default().fill(0);
                    disk.discard(start as u64, (end - start) as u64).unwrap();
                }
                let mut seen = vec![0xee; SIZE - start];
                disk.read(start as u64, &mut seen).unwrap();
                assert!(seen == model[start..]);
            }

            let (changes, mut rebuilt) = (disk.changes().unwrap().unwrap(), original);
            let overlay: File = changes.overlay.into_owned().unwrap();
            for (page, bytes) in (0..).zip(rebuilt.chunks_mut(PAGE_SIZE)) {
                if changes.written.contains(page) {
                    overlay.read_exact_at(bytes, u64::from(page) * PAGE).unwrap();
                } else if changes.discarded.contains(page) {
                    bytes.fill(0);
                }
            }
            assert!(rebuilt == model);
        }
    }

    #[test]
    fn writes_to_the_sectors_of_one_page_at_once_all_stay() {
        for _ in 0..200 {
            let (disk, gate) = (over(&[0xff; SIZE]), std::sync::Barrier::new(4));
            std::thread::scope(|scope| {
                for sector in 0..4u8 {
                    let (disk, gate) = (&disk, &gate);
                    scope.spawn(move || {
                        gate.wait();
                        disk.write(u64::from(sector) * 512, &[sector; 512]).unwrap();
                    });
                }
            });
            let mut page = [0; PAGE_SIZE];
            disk.read(0, &mut page).unwrap();
            let firsts: Vec<u8> = page.into_iter().step_by(512).collect();
            assert_eq!(firsts, [0, 1, 2, 3, 0xff, 0xff, 0xff, 0xff]);
        }
    }

    #[test]
    fn nothing_past_the_end_is_touched() {
        let disk = over(&[1; SIZE]);
        for offset in [SIZE as u64 - 511, u64::MAX - 100] {
            assert!(disk.read(offset, &mut [0; 512]).is_err());
            assert!(disk.write(offset, &[0; 512]).is_err() && disk.discard(offset, 512).is_err());
        }
        assert_eq!(disk.changes().unwrap().unwrap().written.bytes(), 0);
    }
}
