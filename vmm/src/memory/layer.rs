//! A layer: a file with the pages that a VM wrote between two forks.

use std::io;

use mvm_wire::Fd;
use serde::{Deserialize, Serialize};

use super::layer_copy::CopyProgress;
use super::{PAGE_SIZE, PageRange, PageSet};

/// How many of a layer's pages are copied, and waited for, as one block.
pub(super) const BLOCK_PAGES: u32 = 8;
pub(super) const BLOCK_BYTES: usize = BLOCK_PAGES as usize * PAGE_SIZE;

/// A file whose pages lie end to end, which takes half as long to write as a sparse file.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct PackedLayer {
    pub file: Fd,
    /// The pages that the file holds, in ascending order.
    pub stored: PageSet,
    /// The stored pages that are still current, because no later layer has them.
    pub pages: PageSet,
    /// Present while a holder process may still be copying the pages into the file.
    #[serde(default)]
    pub progress: Option<CopyProgress>,
}

impl PackedLayer {
    /// Where a run of stored pages starts in the file.
    pub fn offset(&self, run: PageRange) -> u64 {
        self.stored.count_below(run.first) * PAGE_SIZE as u64
    }

    /// The block that holds a stored page.
    pub fn block_of(&self, page: u32) -> u32 {
        u32::try_from(self.stored.count_below(page)).unwrap_or(u32::MAX) / BLOCK_PAGES
    }

    /// Reads a block, which must have been copied. The last block may leave the end of `buffer` as
    /// it is.
    pub fn read_block(&self, block: u32, buffer: &mut [u8; BLOCK_BYTES]) -> io::Result<()> {
        let offset = u64::from(block) * BLOCK_BYTES as u64;
        let len = rustix::io::pread(&self.file, &mut buffer[..], offset)?;
        let is_whole = len == BLOCK_BYTES || offset + len as u64 == self.stored.bytes();
        if is_whole { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
    }
}

/// How many blocks a layer of `stored` has.
pub(super) fn block_count(stored: &PageSet) -> u32 {
    u32::try_from(stored.len()).unwrap_or(u32::MAX).div_ceil(BLOCK_PAGES)
}

/// The pages in one block of a layer of `stored`.
pub(super) fn block_pages(stored: &PageSet, block: u32) -> impl Iterator<Item = u32> {
    stored.starting_at_index(block.saturating_mul(BLOCK_PAGES)).take(BLOCK_PAGES as usize)
}
