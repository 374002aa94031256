//! Sends a snapshot's pages to the daemon as they were at the capture, while the guest runs on.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use super::{CapturedRam, HolderProcess, MAX_COPIED_IN_PAUSE, PAGE_SIZE, PageSet};
use crate::confine::ThreadRole;
use crate::error::{Context, Result};

/// The sending end of a snapshot's pages.
pub(crate) struct PageStream {
    sink: UnixStream,
    /// The memory into which a few pages are copied. It is allocated before the pause.
    buffer: Vec<u8>,
    holder: Option<HolderProcess>,
}

impl PageStream {
    /// Returns a stream for about `expected` pages, and its receiving end.
    pub fn open(expected: u64) -> Result<(Self, UnixStream)> {
        let (sink, source) = UnixStream::pair().context("make a socket")?;
        let expected = usize::try_from(expected).ok().filter(|_| expected <= MAX_COPIED_IN_PAUSE);
        // Unlike zeroes, ones make the kernel provide the pages now.
        let buffer = vec![1; expected.unwrap_or(0) * PAGE_SIZE];
        Ok((Self { sink, buffer, holder: None }, source))
    }

    /// Preserves `pages` as they are now, which must come from `CapturedRam::changes`. It copies a
    /// few pages, and starts a holder process for many.
    pub fn hold(&mut self, ram: &CapturedRam, pages: &PageSet) -> io::Result<()> {
        let mapping = &ram.ram.mapping;
        if pages.len() > MAX_COPIED_IN_PAUSE {
            let (mut runs, sink) = (mapping.gather(pages)?, self.sink.as_fd());
            self.buffer = Vec::new();
            self.holder =
                Some(HolderProcess::start(mapping, pages, [sink], || runs.write_to(sink))?);
            return Ok(());
        }
        self.buffer.resize(usize::try_from(pages.bytes()).map_err(io::Error::other)?, 0);
        let mut offset = 0;
        for run in pages.runs(u32::MAX) {
            offset += mapping.slice(run)?.copy_to(&mut self.buffer[offset..][..run.bytes()]);
        }
        Ok(())
    }

    /// Sends the pages end to end in the background, until all are sent or the receiving end is
    /// closed. Dropping the result waits for the holder process, if there is one.
    pub fn send(self) -> Result<Option<HolderProcess>> {
        let Self { mut sink, buffer, holder } = self;
        if !buffer.is_empty() {
            ThreadRole::Control.spawn("pages", move || drop(sink.write_all(&buffer)))?;
        }
        Ok(holder)
    }
}
