//! Reads what a machine has written, as runs of pages for the store.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use bytes::{BufMut, Bytes, BytesMut};
use futures::{FutureExt, Stream, StreamExt, TryStreamExt, future, stream};
use mvm_store::{BufferPool, LEAF_BYTES, LEAF_PAGES, MapRoot, PAGE_SIZE, PageNo, PageRun};
use mvm_vmm::{DiskChanges, OverlayFile, PageRange, PageSet};
use mvm_wire::Fd;
use tokio::io::AsyncReadExt;
use tokio::task::spawn_blocking;

const PARALLEL_READS: usize = 4;

/// Where a run of the RAM's pages comes from.
#[derive(Clone)]
enum Origin {
    Stream,
    /// A file in which each page lies at its own offset.
    File(Arc<File>),
    Zero,
}

/// The changed pages of the RAM, in ascending order. Those of `pages` that are not in the `frozen`
/// file come end to end from `stream`. The pages that are `freed` come as zeroes, but only where
/// `base` has data.
pub(crate) fn memory(
    stream: Fd,
    frozen: Option<(Fd, PageSet)>,
    (pages, freed): (&PageSet, &PageSet),
    base: Option<&MapRoot>,
) -> io::Result<impl Stream<Item = io::Result<PageRun>> + Send + use<>> {
    let mut ranges =
        Vec::from_iter(ranges_over_base_data(freed, base).map(|it| (it, Origin::Zero)));
    let mut streamed = pages.clone();
    if let Some((file, in_file)) = frozen {
        let origin = Origin::File(Arc::new(file.into_owned()?));
        ranges.extend((pages & &in_file).runs(LEAF_PAGES).map(|range| (range, origin.clone())));
        streamed -= &in_file;
    }
    ranges.extend(streamed.runs(LEAF_PAGES).map(|range| (range, Origin::Stream)));
    ranges.sort_by_key(|(range, _)| range.first);

    let stream: UnixStream = stream.into_owned()?;
    stream.set_nonblocking(true)?;
    let stream = tokio::net::UnixStream::from_std(stream)?;
    let (buffers, block, unread) = (Arc::default(), Bytes::new(), streamed.bytes());
    let state = (PageReceiver { stream, buffers, block, unread }, VecDeque::from(ranges));
    // Each item is a future, so that several reads of the file can be under way.
    let reads = stream::try_unfold(state, async |(mut receiver, mut ranges)| {
        let ready = |range, data| future::ok(run(range, data)).left_future();
        let read = match ranges.pop_front() {
            None => return io::Result::Ok(None),
            Some((range, Origin::Stream)) => {
                let data = receiver.receive(range.bytes()).await?;
                let count = u32::try_from(data.len() / PAGE_SIZE).map_err(io::Error::other)?;
                if count < range.count {
                    let rest = range.first + count..range.numbers().end;
                    ranges.push_front((rest.into(), Origin::Stream));
                }
                ready(range, data)
            }
            Some((range, Origin::File(file))) => {
                let buffers = receiver.buffers.clone();
                let read = spawn_blocking(move || read_run(&file, range, &buffers));
                read.map(|result| result?).right_future()
            }
            Some((range, Origin::Zero)) => ready(range, vec![0; range.bytes()].into()),
        };
        Ok(Some((read, (receiver, ranges))))
    });
    Ok(reads.try_buffered(PARALLEL_READS))
}

fn read_run(file: &File, range: PageRange, buffers: &BufferPool) -> io::Result<PageRun> {
    // A short run must not keep one of the pool's large buffers from being used again.
    let is_long = range.count > LEAF_PAGES / 2;
    let mut data = if is_long { buffers.take(range.bytes()) } else { Vec::new() };
    data.resize(range.bytes(), 0);
    file.read_exact_at(&mut data, range.offset() as u64)?;
    Ok(run(range, if is_long { buffers.freeze(data) } else { data.into() }))
}

/// Reads the holder's stream in large blocks, however short the runs in it are.
struct PageReceiver {
    stream: tokio::net::UnixStream,
    buffers: Arc<BufferPool>,
    /// What is left of the latest block.
    block: Bytes,
    /// How many bytes the stream has yet to deliver.
    unread: u64,
}

impl PageReceiver {
    /// Returns the next pages: `len` bytes, or fewer at the end of a block.
    async fn receive(&mut self, len: usize) -> io::Result<Bytes> {
        if self.block.is_empty() {
            let size = usize::try_from(self.unread.min(LEAF_BYTES)).map_err(io::Error::other)?;
            let mut block = self.buffers.take(size).limit(size);
            while block.has_remaining_mut() {
                if self.stream.read_buf(&mut block).await? == 0 {
                    return Err(io::Error::other(
                        "the process that held the VM's memory has ended",
                    ));
                }
            }
            self.unread -= size as u64;
            self.block = self.buffers.freeze(block.into_inner());
        }
        Ok(self.block.split_to(len.min(self.block.len())))
    }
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

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn content(pages: impl Iterator<Item = u32>) -> Vec<u8> {
        pages.flat_map(|page| page.to_le_bytes().repeat(PAGE_SIZE / 4)).collect()
    }

    /// Puts `in_file` into a file, and sends the content of the other `pages` but for the last
    /// `missing` bytes. Returns what arrives.
    async fn transfer(
        pages: &PageSet,
        in_file: PageSet,
        missing: usize,
    ) -> io::Result<Vec<PageRun>> {
        let ((mut sink, source), file) = (UnixStream::pair()?, tempfile::tempfile()?);
        for range in in_file.runs(u32::MAX) {
            file.write_all_at(&content(range.numbers()), range.offset() as u64)?;
        }
        let bytes = content((pages - &in_file).runs(u32::MAX).flat_map(PageRange::numbers));
        std::thread::spawn(move || sink.write_all(&bytes[..bytes.len() - missing]));
        let frozen = Some((Fd::new(file), in_file));
        memory(Fd::new(source), frozen, (pages, &PageSet::default()), None)?.try_collect().await
    }

    #[tokio::test]
    async fn runs_from_the_stream_and_from_a_file_keep_their_pages_and_their_order() {
        let ranges = [3..4, 10..400, 402..409, 1000..1130];
        let pages: PageSet = ranges.iter().cloned().map(PageRange::from).collect();
        let in_file = [0..4, 150..290, 291..293, 1129..1130].map(PageRange::from);
        for in_file in [PageSet::default(), in_file.into_iter().collect()] {
            let mut received = Vec::new();
            for PageRun { first, data } in transfer(&pages, in_file.clone(), 0).await.unwrap() {
                let numbers = (first.0..).take(data.len() / PAGE_SIZE);
                assert!(data == content(numbers.clone()));
                received.extend(numbers);
            }
            assert!(received.into_iter().eq(ranges.iter().cloned().flatten()));
            let cut_off = transfer(&pages, in_file, 1).await;
            assert!(cut_off.unwrap_err().to_string().contains("has ended"));
        }
    }
}
