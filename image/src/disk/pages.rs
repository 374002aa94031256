//! Gathers writes at ascending offsets into runs of whole pages, and sends them to the store. What
//! is not written is zero.

use std::io::{self, ErrorKind};
use std::mem;
use std::sync::Arc;

use mvm_store::{LEAF_BYTES, PAGE_SIZE, PageNo, PageRun, Progress};
use tokio::sync::mpsc::Sender;

use super::{BLOCK, page_count};
use crate::data::Data;

/// The writer of a disk's bytes. It blocks while the store is behind.
pub(crate) struct PageWriter {
    sender: Sender<io::Result<PageRun>>,
    progress: Arc<Progress>,
    /// The bytes that the progress bar expects, and that have not been sent to the store.
    unsent: u64,
    /// The offset on the disk of `run`, the pages that are being gathered.
    start: u64,
    run: Vec<u8>,
}

impl PageWriter {
    pub fn new(sender: Sender<io::Result<PageRun>>, progress: Arc<Progress>) -> Self {
        Self { sender, progress, unsent: 0, start: 0, run: Vec::new() }
    }

    /// Announces at most how many bytes will be written, in whole pages.
    pub(super) fn expect(&mut self, bytes: u64) {
        self.unsent += bytes;
        self.progress.expect(bytes);
    }

    pub(super) fn write(&mut self, at: u64, mut bytes: &[u8]) -> io::Result<()> {
        self.fill(at, bytes.len() as u64, |part| io::Read::read_exact(&mut bytes, part))
    }

    pub(super) fn copy(&mut self, at: u64, data: &Data) -> io::Result<()> {
        for extent in &data.extents {
            let mut from = extent.from;
            self.fill(at + extent.at, extent.len, |part| {
                data.file.read_exact_at(part, from)?;
                from += part.len() as u64;
                Ok(())
            })?;
        }
        Ok(())
    }

    pub(super) fn finish(mut self) -> io::Result<()> {
        self.flush()?;
        // What was expected and never sent was holes.
        self.progress.advance(self.unsent);
        Ok(())
    }

    /// Adds `len` bytes at offset `at`. `next` is called to fill in each part of them.
    fn fill(
        &mut self,
        mut at: u64,
        len: u64,
        mut next: impl FnMut(&mut [u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let end = at + len;
        while at < end {
            let page = at - at % BLOCK;
            if page > self.start + self.run.len() as u64 || at >= self.start + LEAF_BYTES {
                self.flush()?;
                self.start = page;
            }
            let stop = end.min(self.start + LEAF_BYTES);
            let in_run =
                |offset: u64| usize::try_from(offset - self.start).map_err(io::Error::other);
            let part = in_run(at)?..in_run(stop)?;
            self.run.resize(part.end.next_multiple_of(PAGE_SIZE), 0);
            next(&mut self.run[part])?;
            at = stop;
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.run.is_empty() {
            return Ok(());
        }
        self.unsent = self.unsent.saturating_sub(self.run.len() as u64);
        let (first, data) = (PageNo(page_count(self.start)?), mem::take(&mut self.run).into());
        let sent = self.sender.blocking_send(Ok(PageRun { first, data }));
        sent.map_err(|_| ErrorKind::BrokenPipe.into())
    }
}
