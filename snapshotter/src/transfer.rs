//! Reads what a machine has written, as runs of pages for the store.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use bytes::{BufMut, Bytes, BytesMut};
use futures::{Stream, StreamExt, stream};
use mvm_store::{LEAF_PAGES, MapRoot, PageNo, PageRun};
use mvm_vmm::{DiskChanges, OverlayFile, PageRange, PageSet};
use mvm_wire::Fd;
use tokio::io::AsyncReadExt;
use tokio::task::spawn_blocking;

const PARALLEL_READS: usize = 4;

/// `stream` has the pages end to end.
pub(crate) fn memory(
    stream: Fd,
    pages: &PageSet,
) -> io::Result<impl Stream<Item = io::Result<PageRun>> + Send + use<>> {
    let stream: UnixStream = stream.into_owned()?;
    stream.set_nonblocking(true)?;
    let ranges = pages.runs(LEAF_PAGES).collect::<Vec<_>>().into_iter();
    let state = (tokio::net::UnixStream::from_std(stream)?, ranges);
    Ok(stream::try_unfold(state, async |(mut stream, mut ranges)| {
        let Some(range) = ranges.next() else { return Ok(None) };
        let mut data = BytesMut::with_capacity(range.bytes()).limit(range.bytes());
        while data.has_remaining_mut() {
            if stream.read_buf(&mut data).await? == 0 {
                return Err(io::Error::other("the process that held the VM's memory has ended"));
            }
        }
        Ok(Some((run(range, data.into_inner().freeze()), (stream, ranges))))
    }))
}

/// Also returns the size of all the runs.
pub(crate) fn disk(
    changes: DiskChanges,
    base: Option<&MapRoot>,
) -> io::Result<(impl Stream<Item = io::Result<PageRun>> + Send + use<>, u64)> {
    // A guest may discard a whole disk, and most of that is zero already.
    let hides_data = |range: &PageRange| {
        let ends = [range.first, range.first + range.count - 1].map(|page| PageNo(page).leaf());
        base.is_some_and(|base| ends.into_iter().any(|leaf| !base.is_zero(leaf)))
    };
    let discarded = changes.discarded.runs(LEAF_PAGES).filter(hides_data);
    let mut ranges: Vec<(PageRange, Option<Arc<OverlayFile>>)> =
        discarded.map(|range| (range, None)).collect();
    for layer in changes.layers {
        let file = Arc::new(layer.open()?);
        ranges.extend(layer.pages.runs(LEAF_PAGES).map(|range| (range, Some(Arc::clone(&file)))));
    }
    ranges.sort_by_key(|(range, _)| range.first);
    let bytes = ranges.iter().map(|(range, _)| range.bytes() as u64).sum();

    let read = |(range, file): (PageRange, Option<Arc<OverlayFile>>)| {
        let task = spawn_blocking(move || {
            let (mut data, offset) =
                (BytesMut::zeroed(range.bytes()), PageNo(range.first).byte_offset());
            file.iter().try_for_each(|file| file.read(&mut data, offset))?;
            Ok(run(range, data.freeze()))
        });
        async { task.await? }
    };
    Ok((stream::iter(ranges).map(read).buffered(PARALLEL_READS), bytes))
}

fn run(range: PageRange, data: Bytes) -> PageRun {
    PageRun { first: PageNo(range.first), data }
}
