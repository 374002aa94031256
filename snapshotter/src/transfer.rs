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

/// The changed pages of the RAM, in ascending order. `stream` delivers `pages` end to end. The
/// pages that are `freed` come as zeroes, but only where `base` has data.
pub(crate) fn memory(
    stream: Fd,
    (pages, freed): (&PageSet, &PageSet),
    base: Option<&MapRoot>,
) -> io::Result<impl Stream<Item = io::Result<PageRun>> + Send + use<>> {
    let stream: UnixStream = stream.into_owned()?;
    stream.set_nonblocking(true)?;
    let sent = pages.runs(LEAF_PAGES).map(|range| (range, true));
    let mut ranges: Vec<_> =
        sent.chain(ranges_over_base_data(freed, base).map(|it| (it, false))).collect();
    ranges.sort_by_key(|(range, _)| range.first);
    let state = (tokio::net::UnixStream::from_std(stream)?, ranges.into_iter());
    Ok(stream::try_unfold(state, async |(mut stream, mut ranges)| {
        let data = match ranges.next() {
            None => return Ok(None),
            Some((range, true)) => run(range, receive(&mut stream, range.bytes()).await?),
            Some((range, false)) => run(range, vec![0; range.bytes()].into()),
        };
        Ok(Some((data, (stream, ranges))))
    }))
}

async fn receive(stream: &mut tokio::net::UnixStream, len: usize) -> io::Result<Bytes> {
    let mut data = BytesMut::with_capacity(len).limit(len);
    while data.has_remaining_mut() {
        if stream.read_buf(&mut data).await? == 0 {
            return Err(io::Error::other("the process that held the VM's memory has ended"));
        }
    }
    Ok(data.into_inner().freeze())
}

/// The runs of `zeroed` that may cover data in `base`. A guest may give up all of a disk or of its
/// memory, and the runs where the base is zero already need not be stored.
fn ranges_over_base_data(
    zeroed: &PageSet,
    base: Option<&MapRoot>,
) -> impl Iterator<Item = PageRange> {
    zeroed.runs(LEAF_PAGES).filter(move |range| {
        let ends = [range.first, range.first + range.count - 1].map(|page| PageNo(page).leaf());
        base.is_some_and(|base| ends.into_iter().any(|leaf| !base.is_zero(leaf)))
    })
}

/// The changed pages of a disk, in ascending order, and their total size. Discarded pages come as
/// zeroes.
pub(crate) fn disk(
    changes: DiskChanges,
    base: Option<&MapRoot>,
) -> io::Result<(impl Stream<Item = io::Result<PageRun>> + Send + use<>, u64)> {
    let discarded = ranges_over_base_data(&changes.discarded, base);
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
