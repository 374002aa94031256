//! Where the log on flash begins and ends. foyer keeps neither through a restart.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use foyer::{EvictionInfo, EvictionPicker};

/// The offsets of the file's two numbers.
const END: u64 = 0;
const OLDEST_BLOCK: u64 = 8;

/// A small file. It is never synced, because with old numbers a server only loses some entries sooner.
#[derive(Clone, Debug)]
pub(crate) struct LogState(Arc<File>);

impl LogState {
    pub fn new(file: File) -> Self {
        Self(Arc::new(file))
    }

    /// How many bytes have ever been written to the log.
    pub fn end(&self) -> u64 {
        self.read(END)
    }

    pub fn set_end(&self, end: u64) {
        let _ = self.0.write_all_at(&end.to_le_bytes(), END);
    }

    fn read(&self, offset: u64) -> u64 {
        let mut bytes = [0; 8];
        self.0.read_exact_at(&mut bytes, offset).map_or(0, |()| u64::from_le_bytes(bytes))
    }
}

/// Frees the blocks in a ring, which is the order in which they were written. After a restart, foyer's
/// own order is random.
impl EvictionPicker for LogState {
    fn pick(&mut self, info: EvictionInfo<'_>) -> Option<u32> {
        let count = u32::try_from(info.blocks.len()).ok()?;
        let oldest = u32::try_from(self.read(OLDEST_BLOCK)).unwrap_or(0).min(count);
        (oldest..count).chain(0..oldest).find(|block| info.evictable.contains(block))
    }

    fn on_block_evictable(&mut self, _: EvictionInfo<'_>, _: u32) {}

    fn on_block_evict(&mut self, _: EvictionInfo<'_>, block: u32) {
        let _ = self.0.write_all_at(&(u64::from(block) + 1).to_le_bytes(), OLDEST_BLOCK);
    }
}
