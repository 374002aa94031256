//! Reads a working set's pages as a stream of verified chunks.

use std::ops::Range;
use std::{iter, mem};

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};

use super::WorkingSet;
use crate::chunk::{Chunk, ChunkRef};
use crate::crypto::Secret;
use crate::error::Flaw;
use crate::map::CHUNK_PAGES;
use crate::pack::Location;
use crate::store::{PARALLEL_READS, ReadMode};
use crate::{ChunkId, Error, PAGE_SIZE, Result, Store};

/// The chunks in the first read and in the largest. The first is small, so that the guest gets
/// going, and each later one is twice the one before.
const READ_CHUNKS: Range<usize> = 16..128;

/// One verified chunk of a working set.
pub struct WorkingSetChunk {
    /// The range of the trace's touches that this chunk covers: those whose pages it holds, and the
    /// zero pages among them.
    pub touches: Range<usize>,
    pages: usize,
    chunk: Chunk,
    key: Option<Secret>,
}

impl WorkingSetChunk {
    /// Decodes the chunk into its pages, end to end.
    pub fn decode(&self) -> Result<Bytes> {
        let fits = |bytes: Bytes| {
            Flaw::unless(bytes.len() == self.pages * PAGE_SIZE, "it has the wrong length")?;
            Ok(bytes)
        };
        let object = || format!("chunk {:.12} of a working set", self.chunk.id());
        self.chunk
            .decode(self.key)
            .and_then(fits)
            .map_err(|flaw| Error::Damaged { object: object(), flaw })
    }
}

/// A chunk that is yet to be read, with its range of the trace. The two stay together, so that a
/// failed read cannot shift the chunks after it onto the wrong pages.
struct PendingChunk {
    at: (Location, ChunkRef),
    touches: Range<usize>,
    pages: usize,
}

impl WorkingSet {
    /// Reads the whole working set from the store itself, and fails if it is damaged.
    pub(crate) async fn check(&self, store: &Store) -> Result<()> {
        self.read(&store.with_read_mode(ReadMode::Uncached))
            .try_for_each(|_| async { Ok(()) })
            .await
    }
    /// Reads the chunks in parallel, and yields them in order.
    pub fn read(
        &self,
        store: &Store,
    ) -> impl Stream<Item = Result<WorkingSetChunk>> + Send + use<> {
        let stored = self.trace.touches.iter().enumerate().filter(|(_, touch)| !touch.is_zero);
        let positions: Vec<usize> = stored.map(|(position, _)| position).collect();
        let mut start = 0;
        let mut wanted = positions.chunks(CHUNK_PAGES).zip(&self.chunks).map(|(held, &at)| {
            let end = held.last().map_or(start, |last| last + 1);
            PendingChunk { at, touches: mem::replace(&mut start, end)..end, pages: held.len() }
        });
        let sizes =
            iter::successors(Some(READ_CHUNKS.start), |size| Some(READ_CHUNKS.end.min(2 * size)));
        let batches = sizes.map(|size| wanted.by_ref().take(size).collect::<Vec<_>>());
        let (batches, store): (Vec<_>, _) =
            (batches.take_while(|it| !it.is_empty()).collect(), store.clone());
        let read = move |batch| {
            let task = tokio::spawn(read_batch(store.clone(), batch));
            async { Ok::<_, Error>(stream::iter(task.await??).map(Ok)) }
        };
        stream::iter(batches).map(read).buffered(PARALLEL_READS).try_flatten()
    }
}

async fn read_batch(store: Store, batch: Vec<PendingChunk>) -> Result<Vec<WorkingSetChunk>> {
    let all: Vec<(Location, ChunkId)> = batch.iter().map(|it| (it.at.0, it.at.1.id)).collect();
    // Fetch from the first missing chunk to the last. One request for all of them costs less than
    // one for each gap.
    let fetch = |missing: Vec<ChunkId>| {
        let is_missing = |(_, id): &(_, ChunkId)| missing.contains(id);
        let span = all.iter().position(is_missing).zip(all.iter().rposition(is_missing));
        store.read_chunks(span.map_or(Vec::new(), |(first, last)| all[first..=last].to_vec()))
    };
    let found = store.chunks(all.iter().map(|&(_, id)| id).collect(), fetch).await?;
    let with_bytes = |PendingChunk { at: (_, chunk), touches, pages }| WorkingSetChunk {
        touches,
        pages,
        chunk: found[&chunk.id].clone(),
        key: chunk.key,
    };
    Ok(batch.into_iter().map(with_bytes).collect())
}
