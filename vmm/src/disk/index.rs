//! A disk's index: a file that says which overlay has each page, so that the disk's content can be
//! found again after its VMM has ended.
//!
//! The file is sparse. After a header, it has a little-endian `u32` for each page: 0 for a page of
//! the base, 1 for a discarded page, or else an overlay's id. An entry is written only after the
//! page that it leads to has been synced. So whichever entries outlast a power cut, each page reads
//! as it was at the last flush, or as it was written since.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use mvm_files::data_ranges;

use crate::memory::{PageRange, PageSet};

const MAGIC: &[u8; 8] = b"mvmdisk1";
/// The offset of a byte that is 1 once the index and all that it refers to have been synced.
const IS_DURABLE: usize = 8;
/// The offset and the length of the id of the host's boot in which the index was made.
const BOOT_ID: usize = 16;
const BOOT_ID_LEN: usize = 36;
const HEADER: u64 = 4096;
const ENTRY: usize = size_of::<u32>();
/// How many entries are read or written in one call.
const BATCH: u32 = 1 << 16;

/// An open index.
pub struct DiskIndex(pub File);

impl DiskIndex {
    /// The entry of a discarded page. Each overlay's id is higher.
    pub const DISCARDED: u32 = 1;

    /// Writes the header into an empty file.
    pub fn create(file: File, boot_id: &[u8; BOOT_ID_LEN]) -> io::Result<Self> {
        file.write_all_at(&[&MAGIC[..], &[0; 8], boot_id].concat(), 0).map(|()| Self(file))
    }

    pub fn write(&self, pages: &PageSet, entry: u32) -> io::Result<()> {
        pages.runs(BATCH).try_for_each(|run| {
            let offset = HEADER + u64::from(run.first) * ENTRY as u64;
            self.0.write_all_at(&entry.to_le_bytes().repeat(run.count as usize), offset)
        })
    }

    /// Syncs the index, and then notes that it can be trusted after a power cut. The overlays that
    /// it refers to must have been synced.
    pub fn make_durable(&self) -> io::Result<()> {
        self.0.sync_data()?;
        self.0.write_all_at(&[1], IS_DURABLE as u64)?;
        self.0.sync_data()
    }

    /// Whether the index is whole: it was made durable, or the host has not restarted since.
    pub fn is_whole(&self, boot_id: &[u8; BOOT_ID_LEN]) -> io::Result<bool> {
        let mut header = [0; BOOT_ID + BOOT_ID_LEN];
        let len = self.0.read_at(&mut header, 0)?;
        let is_trusted = header[IS_DURABLE] == 1 || header.ends_with(boot_id);
        Ok(len == header.len() && header.starts_with(MAGIC) && is_trusted)
    }

    /// The pages of each entry other than the base's, on a disk of `pages` pages. The VMM writes the
    /// file, so it may hold anything.
    pub fn read(&self, pages: u32) -> io::Result<BTreeMap<u32, PageSet>> {
        const MAX_OVERLAYS: usize = 200;
        let page_at = |offset: u64| {
            u32::try_from(offset.saturating_sub(HEADER) / ENTRY as u64)
                .map_or(pages, |it| it.min(pages))
        };
        let mut entries = BTreeMap::<u32, PageSet>::new();
        for range in data_ranges(&self.0) {
            let range = range?;
            for PageRange { mut first, count } in
                PageSet::from(page_at(range.start)..page_at(range.end)).runs(BATCH)
            {
                let mut bytes = vec![0; count as usize * ENTRY];
                self.0.read_exact_at(&mut bytes, HEADER + u64::from(first) * ENTRY as u64)?;
                for run in bytes.as_chunks::<ENTRY>().0.chunk_by(PartialEq::eq) {
                    let end = first + u32::try_from(run.len()).map_err(io::Error::other)?;
                    if let entry @ 1.. = u32::from_le_bytes(run[0]) {
                        entries.entry(entry).or_default().insert(first..end);
                    }
                    first = end;
                }
                if entries.len() > MAX_OVERLAYS {
                    return Err(io::Error::other("it names too many overlays"));
                }
            }
        }
        Ok(entries)
    }
}
