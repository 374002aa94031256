//! Reads what a frozen machine has written, as runs of pages for the store.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use futures::{Stream, stream};
use mvm_store::{LEAF_PAGES, MapRoot, PageNo, PageRun, Progress};
use mvm_vmm::{DiskChanges, PageRange, PageSet};
use tokio::io::AsyncReadExt;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

/// How many runs of up to 512 KiB may wait for the store, for each map. A VM that has written less
/// than this goes on without waiting for the store at all.
const QUEUED_RUNS: usize = 128;
/// The VM stands still meanwhile, so a store that takes nothing for this long has failed.
const STORE_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct Runs(mpsc::Sender<PageRun>);

pub(crate) fn channel() -> (Runs, impl Stream<Item = io::Result<PageRun>> + Send) {
    let (sender, mut receiver) = mpsc::channel(QUEUED_RUNS);
    (
        Runs(sender),
        stream::poll_fn(move |context| receiver.poll_recv(context).map(|run| run.map(Ok))),
    )
}

impl Runs {
    /// Closing `stream` lets the machine go on.
    pub async fn of_memory(self, stream: UnixStream, pages: &PageSet) -> io::Result<()> {
        stream.set_nonblocking(true)?;
        let mut stream = tokio::net::UnixStream::from_std(stream)?;
        for range in pages.runs(LEAF_PAGES) {
            let mut data = BytesMut::zeroed(range.bytes());
            stream.read_exact(&mut data).await.map_err(|_| io::Error::other("the VM has ended"))?;
            self.send(range, data).await?;
        }
        Ok(())
    }

    pub async fn of_disk(
        self,
        changes: DiskChanges,
        base: Option<&MapRoot>,
        progress: &Progress,
    ) -> io::Result<()> {
        // A guest may discard a whole disk, and most of that is zero already.
        let hides_data = |range: &PageRange| {
            let ends = [range.first, range.first + range.count - 1].map(|page| PageNo(page).leaf());
            base.is_some_and(|base| ends.into_iter().any(|leaf| !base.is_zero(leaf)))
        };
        let discarded = changes.discarded.runs(LEAF_PAGES).filter(hides_data);
        let mut ranges: Vec<PageRange> =
            changes.written.runs(LEAF_PAGES).chain(discarded).collect();
        ranges.sort_by_key(|range| range.first);
        progress.expect(ranges.iter().map(|range| range.bytes() as u64).sum());

        let overlay: Arc<File> = Arc::new(changes.overlay.into_owned()?);
        for range in ranges {
            let overlay = overlay.clone();
            let read = spawn_blocking(move || {
                let mut data = BytesMut::zeroed(range.bytes());
                overlay.read_exact_at(&mut data, PageNo(range.first).byte_offset()).map(|()| data)
            });
            self.send(range, read.await??).await?;
        }
        Ok(())
    }

    async fn send(&self, range: PageRange, data: BytesMut) -> io::Result<()> {
        let run = PageRun { first: PageNo(range.first), data: data.freeze() };
        let stalled = |_| io::Error::other(format!("the store took none for {STORE_TIMEOUT:?}"));
        self.0.send_timeout(run, STORE_TIMEOUT).await.map_err(stalled)
    }
}
