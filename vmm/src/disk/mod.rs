//! A disk's content: a shared base that is paged in on demand, under overlays with what the guest
//! has written.

mod backend;
mod file;
mod index;
#[cfg(test)]
mod index_tests;
mod layers;
#[cfg(test)]
pub(crate) mod tests;

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;

use mvm_wire::Fd;
use nix::fcntl::{FallocateFlags, fallocate};
use parking_lot::{Mutex, MutexGuard, RwLock};
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_blk::{VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_FLUSH};
use vm_memory::{MmapRegion, VolatileMemory, VolatileSlice};

pub use self::backend::DriveFile;
pub(crate) use self::backend::{BlockBackend, Drive};
pub use self::file::{OverlayFile, OverlayKey};
pub use self::index::DiskIndex;
pub use self::layers::{DiskChanges, DiskLayer, Overlay};
use self::layers::{Layers, MAX_SEALED, PageSource, PendingFlush, TopOverlay};
use crate::error::{Context, Error, Result};
use crate::memory::{JournalMark, LazyMapper, PAGE_SIZE, PageSet};
use crate::vectored::{self, ReadMode};

pub const MAX_DISKS: usize = 14;
pub const MAX_DISK_BYTES: u64 = 256 << 30;
const PAGE: u64 = PAGE_SIZE as u64;

/// The size and the access mode of a disk, which a clone inherits.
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

/// The files from which a VMM opens a disk.
#[derive(Clone, Serialize, Deserialize)]
pub struct DiskFiles {
    pub pages: u32,
    /// The stored base, which a page handler fills. Without one, unwritten pages read as zeroes.
    pub base: Option<Fd>,
    /// What a fork's parent had written.
    pub inherited: DiskChanges,
    /// The file that takes the guest's writes. A disk without one is read-only. The overlay must be
    /// empty, unless the disk has no base and no inherited layer.
    pub overlay: Option<Overlay>,
    /// A [`DiskIndex`] that has the entries of `inherited`. Each flush brings it up to date.
    #[serde(default)]
    pub index: Option<Fd>,
}

/// An open disk whose content snapshots include.
pub(crate) struct Disk {
    pages: u32,
    base: Option<MmapRegion>,
    /// What has been written over the base, or `None` for a read-only disk.
    layers: Option<Mutex<Layers>>,
    /// Writes take this lock shared. `copy_up` takes it exclusively, so that its copy undoes no
    /// write.
    writing: RwLock<()>,
    /// The index, and whether a flush has made it durable. Each flush holds the lock, so that none
    /// returns before an earlier one has written its entries.
    index: Option<Mutex<(DiskIndex, bool)>>,
}

impl Disk {
    pub fn open(files: DiskFiles, mapper: &mut LazyMapper) -> Result<Self> {
        if !(1..=MAX_DISK_BYTES).contains(&(u64::from(files.pages) * PAGE)) {
            return Err(Error::Limit(format!("a disk has 4 KiB to {} GiB", MAX_DISK_BYTES >> 30)));
        }
        let base = files.base.clone().map(|base| mapper.map(base, files.pages)).transpose()?;
        Self::over(base, files).context("open a disk")
    }

    fn over(base: Option<MmapRegion>, files: DiskFiles) -> io::Result<Self> {
        let DiskFiles { pages, inherited, overlay, index, .. } = files;
        let adoptable = if base.is_none() && inherited.layers.is_empty() { pages } else { 0 };
        let layers =
            overlay.map(|overlay| Layers::new(overlay, inherited, adoptable)).transpose()?;
        let index = index.map(Fd::into_owned).transpose()?;
        let index = index.map(|file| Mutex::new((DiskIndex(file), false)));
        let disk =
            Self { pages, base, layers: layers.map(Mutex::new), writing: RwLock::new(()), index };
        // Each start of a VM on its old files adds a layer.
        if disk.layers().is_ok_and(|layers| layers.layer_count() > MAX_SEALED) {
            disk.compact()?;
        }
        Ok(disk)
    }

    /// Merges sealed layers into the top overlay, if there are too many or if nearly all of a
    /// layer's pages were written again. The guest may run meanwhile, but `seal` must not be
    /// called.
    pub fn compact(&self) -> io::Result<()> {
        self.merge(Layers::pages_to_merge)
    }

    /// Like `compact`. Once that has anything to merge, this also merges each layer that is no larger
    /// than the top overlay. So a disk that is sealed again and again copies each page only a few times.
    pub fn compact_in_tiers(&self) -> io::Result<()> {
        if self.layers().is_ok_and(|layers| layers.pages_to_merge().is_none()) {
            return Ok(());
        }
        self.merge(|layers| layers.pages_to_merge().or_else(|| layers.layer_smaller_than_top()))
    }

    /// Whether `seal` would return any change.
    pub fn has_changed_since(&self, mark: Option<&JournalMark>) -> bool {
        self.layers().is_ok_and(|layers| layers.has_changed_since(mark))
    }

    fn merge(&self, choose: impl Fn(&Layers) -> Option<PageSet>) -> io::Result<()> {
        let Ok(top) = self.top() else { return Ok(()) };
        let pages_to_merge = || self.layers().map(|layers| choose(&layers));
        while let Some(pages) = pages_to_merge()? {
            pages.runs(1).try_for_each(|page| self.copy_up(&top, page.offset() as u64))?;
        }
        Ok(())
    }

    /// Seals the top overlay, and puts `next` in its place. Returns what has changed since `mark`,
    /// or else since the base, and a mark for this instant. No request may be in flight.
    pub fn seal(
        &self,
        next: Overlay,
        mark: Option<&JournalMark>,
    ) -> io::Result<(DiskChanges, JournalMark)> {
        self.layers()?.seal(TopOverlay::new(next)?, mark)
    }

    /// Copies the page at `offset` to the top overlay, so that a part of the page can be written.
    fn copy_up(&self, top: &OverlayFile, offset: u64) -> io::Result<()> {
        let (pages, mut bytes) = (self.pages_of(offset, PAGE)?, [0; PAGE_SIZE]);
        let source = || self.layers().map(|layers| layers.source(pages.start));
        while !self.layers()?.is_on_top(pages.start) {
            let before = source()?;
            self.read(offset, &mut bytes)?;
            let _exclusive = self.writing.write();
            if source()? == before && !self.layers()?.is_on_top(pages.start) {
                top.write(&bytes, offset)?;
                self.layers()?.note_moved(pages.clone());
            }
        }
        Ok(())
    }

    /// Runs `write`, which writes `pages` of the top overlay, and records that they have changed.
    fn write_to_top(
        &self,
        pages: Range<u32>,
        write: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        let _writing = self.writing.read();
        let (written, mut layers) = (write(), self.layers()?);
        match written {
            Ok(()) => layers.note_written(pages),
            // The write may have been done in part. That shows only in the pages that the top
            // overlay had already.
            Err(_) => pages.for_each(|page| {
                if layers.is_on_top(page) {
                    layers.note_written(page..page + 1);
                }
            }),
        }
        written
    }

    fn layers(&self) -> io::Result<MutexGuard<'_, Layers>> {
        Ok(self.layers.as_ref().ok_or(ErrorKind::ReadOnlyFilesystem)?.lock())
    }

    fn top(&self) -> io::Result<Arc<OverlayFile>> {
        Ok(self.layers()?.top.file.clone())
    }

    /// The pages that a range touches, if it lies on the disk.
    fn pages_of(&self, offset: u64, len: u64) -> io::Result<Range<u32>> {
        let end = offset.checked_add(len).filter(|&end| end <= self.bytes());
        let number = |page: u64| u32::try_from(page).expect("it lies on the disk");
        let end = number(end.ok_or(ErrorKind::InvalidInput)?.div_ceil(PAGE));
        Ok(if len == 0 { end } else { number(offset / PAGE) }..end)
    }
}

impl BlockBackend for Disk {
    fn shape(&self) -> DiskShape {
        DiskShape { pages: self.pages, read_only: self.layers.is_none() }
    }

    fn bytes(&self) -> u64 {
        self.shape().bytes()
    }

    fn features(&self) -> u64 {
        1 << VIRTIO_BLK_F_FLUSH | 1 << VIRTIO_BLK_F_DISCARD
    }

    /// Blocks on the page handler where the base lacks a page.
    fn read(&self, mut offset: u64, mut buffer: &mut [u8]) -> io::Result<()> {
        let (pages, layers) = (self.pages_of(offset, buffer.len() as u64)?, self.layers().ok());
        let source = |page| layers.as_ref().map_or(PageSource::Base, |layers| layers.source(page));
        let sources: Vec<PageSource> = pages.map(source).collect();
        drop(layers);
        for run in sources.chunk_by(PageSource::eq) {
            let len = (run.len() * PAGE_SIZE - index(offset % PAGE)).min(buffer.len());
            let (part, rest) = buffer.split_at_mut(len);
            match (&run[0], &self.base) {
                (PageSource::File(file), _) => file.read(part, offset)?,
                (PageSource::Base, Some(base)) => {
                    base.get_slice(index(offset), len).map_err(io::Error::other)?.copy_to(part);
                }
                _ => part.fill(0),
            }
            (offset, buffer) = (offset + len as u64, rest);
        }
        Ok(())
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let (top, pages) = (self.top()?, self.pages_of(offset, bytes.len() as u64)?);
        for edge in [offset, offset + bytes.len() as u64] {
            if !edge.is_multiple_of(PAGE) {
                self.copy_up(&top, edge - edge % PAGE)?;
            }
        }
        self.write_to_top(pages, || top.write(bytes, offset))
    }

    /// Reads a range that lies in one unencrypted overlay or layer.
    fn read_directly(&self, offset: u64, to: &[VolatileSlice], mode: ReadMode) -> io::Result<bool> {
        let mut pages = self.pages_of(offset, vectored::total_len(to) as u64)?;
        let Ok(layers) = self.layers() else { return Ok(false) };
        let first = pages.next().map(|page| layers.source(page));
        let source = first.filter(|first| pages.all(|page| layers.source(page) == *first));
        drop(layers);
        let Some(PageSource::File(overlay)) = source else { return Ok(false) };
        let Some(file) = overlay.plain() else { return Ok(false) };
        vectored::read_exact_at(file, to, offset, mode).map(|()| true)
    }

    /// Writes whole pages to an unencrypted overlay. A part of a page may need the base's page.
    fn write_directly(&self, offset: u64, from: &[VolatileSlice]) -> io::Result<bool> {
        let (top, len) = (self.top()?, vectored::total_len(from) as u64);
        let is_whole = offset.is_multiple_of(PAGE) && len.is_multiple_of(PAGE);
        let Some(file) = top.plain().filter(|_| is_whole) else { return Ok(false) };
        let write = || vectored::write_all_at(file, from, offset);
        self.write_to_top(self.pages_of(offset, len)?, write).map(|()| true)
    }

    /// Turns the whole pages in a range to zeroes, which take no space here or in a snapshot.
    fn discard(&self, offset: u64, len: u64) -> io::Result<()> {
        self.pages_of(offset, len)?;
        let (start, end) = (offset.next_multiple_of(PAGE), (offset + len) / PAGE * PAGE);
        if start < end {
            let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
            let _writing = self.writing.read();
            self.layers()?.note_discarded(self.pages_of(start, end - start)?, self.base.is_some());
            fallocate(&self.top()?.file, punch, start.cast_signed(), (end - start).cast_signed())?;
        }
        Ok(())
    }

    fn flush(&self) -> io::Result<()> {
        let Some(index) = &self.index else {
            return self.top().ok().map_or(Ok(()), |top| top.file.sync_data());
        };
        let (index, is_durable) = &mut *index.lock();
        let flush = self.layers()?.begin_flush();
        let result = write_index(index, &flush, *is_durable);
        match result {
            Ok(()) => *is_durable = true,
            Err(_) => self.layers()?.undo_flush(&flush),
        }
        result
    }
}

/// Syncs the overlays, and then writes and syncs the entries that lead to their new pages.
fn write_index(index: &DiskIndex, flush: &PendingFlush, is_durable: bool) -> io::Result<()> {
    flush.files.iter().try_for_each(rustix::fs::fdatasync)?;
    flush.entries.iter().try_for_each(|(pages, entry)| index.write(pages, *entry))?;
    match (is_durable, flush.entries.is_empty()) {
        (false, _) => index.make_durable(),
        (true, false) => index.0.sync_data(),
        (true, true) => Ok(()),
    }
}

fn index(offset: u64) -> usize {
    offset.try_into().expect("the host has 64 bits")
}
