//! The store's low-level reads of objects and chunks. They handle expired objects, hedge urgent
//! requests, and read garbled replies again.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Instant;

use bytes::Bytes;
use futures::stream::{self, FuturesUnordered};
use futures::{StreamExt, TryStreamExt};
use tokio::time::timeout;

use crate::chunk::Chunk;
use crate::error::{Flaw, optional};
use crate::id::PackId;
use crate::locations::PackUse;
use crate::pack::{self, Location};
use crate::store::{IfExpired, PARALLEL_READS, ReadMode};
use crate::{ChunkId, Error, Result, Store, key};

/// How often an object is read again while its bytes are wrong in a different way each time.
const GARBLED_ATTEMPTS: usize = 6;
/// How many copies of an urgent request may be under way at once.
const MAX_HEDGED_REQUESTS: u32 = 3;

pub(crate) type Chunks = HashMap<ChunkId, Chunk>;

impl Store {
    /// Reads a range of an object. A missing pack or table is looked for under `expired/`, and is
    /// reported as `Missing` only if the store itself is there.
    pub(crate) async fn read(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        match self.request(key, range.clone()).await {
            Err(Error::Missing { object }) if key::is_map_data(key) => {
                if let Some(bytes) = self.read_expired(key, range.clone()).await? {
                    return Ok(bytes);
                }
                if optional(self.request(key::FORMAT, 0..1).await)?.is_none() {
                    return Err(Error::store_is_gone("read", object));
                }
                // The store, or the object, may have come back between the requests.
                self.request(key, range).await
            }
            other => other,
        }
    }

    /// Looks for an object under `expired/`, and treats it as `if_expired` says.
    async fn read_expired(&self, key: &str, range: Range<u64>) -> Result<Option<Bytes>> {
        let range = if self.if_expired == IfExpired::Fail { 0..1 } else { range };
        let Some(bytes) = optional(self.request(&key::expired(key), range).await)? else {
            return Ok(None);
        };
        let object = self.object(key);
        match self.if_expired {
            IfExpired::Fail => return Err(Error::Expired { object }),
            IfExpired::Read => {}
            IfExpired::ReadAndRaiseAlarm => {
                self.shared_state.caches.note_expired_read();
                match self.backend().create(&key::alarm(key), Bytes::new()).await {
                    Ok(_) => {
                        tracing::error!("{object} has expired and is in use; run `mvm store gc`")
                    }
                    Err(error) => {
                        tracing::error!("{object} has expired and is in use, and {error}")
                    }
                }
            }
        }
        Ok(Some(bytes))
    }

    /// Makes one read of the back end, and counts it. If an urgent read of a remote store is late,
    /// it is sent again and the first reply wins.
    async fn request(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        let (caches, is_small) = (&self.shared_state.caches, range.end - range.start <= 1 << 20);
        let once = || async {
            let began = Instant::now();
            self.traffic().count_request();
            let bytes = self.backend().read(key, range.clone()).await?;
            self.traffic().count_bytes(bytes.len());
            if self.is_remote() && is_small {
                caches.note_round_trip(began.elapsed());
            }
            Ok(bytes)
        };
        if self.read_mode != ReadMode::Urgent || !self.is_remote() {
            return once().await;
        }
        let mut attempts = FuturesUnordered::new();
        for count in 1..MAX_HEDGED_REQUESTS {
            attempts.push(once());
            if let Ok(Some(result)) = timeout(caches.hedge_delay() * count, attempts.next()).await {
                return result;
            }
            caches.note_hedge();
        }
        attempts.push(once());
        attempts.select_next_some().await
    }

    /// Reads and parses a whole object. Bytes that `parse` refuses may have been garbled on the
    /// way, so the error is final only when the same bytes arrive twice.
    pub(crate) async fn read_parsed<T>(
        &self,
        key: &str,
        limit: u64,
        parse: impl Fn(&Bytes) -> Result<T>,
    ) -> Result<T> {
        let mut refused = Vec::new();
        loop {
            let bytes = self.read(key, 0..limit + 1).await?;
            if bytes.len() as u64 > limit {
                let flaw = Flaw::new(format!("it is larger than the limit of {} MiB", limit >> 20));
                return Err(self.damage_in(key)(flaw));
            }
            match parse(&bytes) {
                Err(_) if !refused.contains(&bytes) && refused.len() < GARBLED_ATTEMPTS => {
                    refused.push(bytes);
                }
                other => return other,
            }
        }
    }

    /// Gets chunks from the nearest tier that has them. `fetch` gets the others from the store.
    pub(crate) async fn chunks<F: Future<Output = Result<Vec<Chunk>>>>(
        &self,
        ids: Vec<ChunkId>,
        fetch: impl Fn(Vec<ChunkId>) -> F,
    ) -> Result<Chunks> {
        let caches = &self.shared_state.caches;
        match self.is_remote() && self.read_mode != ReadMode::Uncached {
            true => caches.get(ids, self.read_mode, fetch).await,
            false => Ok(by_id(caches.fetch(ids, &fetch).await?)),
        }
    }

    /// Reads and verifies chunks, with one request for each run that lies end to end in a pack.
    pub(crate) async fn read_chunks(
        &self,
        mut wanted: Vec<(Location, ChunkId)>,
    ) -> Result<Vec<Chunk>> {
        wanted.sort_unstable();
        let reads: Vec<_> = runs(&wanted).map(|run| self.read_run(run)).collect();
        stream::iter(reads).buffer_unordered(PARALLEL_READS).try_concat().await
    }

    async fn read_run(&self, run: &[(Location, ChunkId)]) -> Result<Vec<Chunk>> {
        self.read_each(run, Chunk::verify).await?.into_iter().collect()
    }

    /// Reads a run of adjacent chunks only to see whether each is intact.
    pub(crate) async fn read_back(&self, run: &[(Location, ChunkId)]) -> Result<Vec<Result<()>>> {
        let checksums = &self.shared_state.checksums;
        let verify = |id, stored: Bytes| match checksums.matches(id, &stored) {
            true => Ok(()),
            false => Chunk::verify(id, stored).map(|chunk| checksums.remember(&chunk)),
        };
        self.read_each(run, verify).await
    }

    /// Reads a run of adjacent chunks in one request, and gives a result for each chunk. As in
    /// `read_parsed`, damage is reported only once the same bytes have arrived twice.
    async fn read_each<T>(
        &self,
        run: &[(Location, ChunkId)],
        verify: impl Fn(ChunkId, Bytes) -> Result<T, Flaw>,
    ) -> Result<Vec<Result<T>>> {
        let (first, last) = (run[0].0, run[run.len() - 1].0);
        let (key, start) = (key::pack(first.pack), first.range().start);
        let mut refused = Vec::new();
        loop {
            let Some(bytes) = optional(self.read(&key, start..last.range().end).await)? else {
                let missing = |_| Err(Error::Missing { object: self.object(&key) });
                return Ok(run.iter().map(missing).collect());
            };
            let check = |&(at, id): &(Location, ChunkId)| {
                let stored = slice(&bytes, &(at.range().start - start..at.range().end - start));
                let chunk = stored.ok_or_else(cut_off).and_then(|it| verify(id, it));
                chunk.map_err(self.damage_in(&key))
            };
            let chunks: Vec<_> = run.iter().map(check).collect();
            let is_final = refused.contains(&bytes) || refused.len() == GARBLED_ATTEMPTS;
            if is_final || chunks.iter().all(Result::is_ok) {
                return Ok(chunks);
            }
            refused.push(bytes);
        }
    }

    /// Reads and checks all of a pack.
    pub(crate) async fn read_pack(&self, id: PackId) -> Result<Vec<(Location, Chunk)>> {
        let (store, key) = (self.clone(), key::pack(id));
        let read = async move {
            let parse = |bytes: &_| pack::parse(id, bytes).map_err(store.damage_in(&key));
            store.read_parsed(&key, pack::MAX_SIZE, parse).await
        };
        tokio::spawn(read).await?
    }

    /// Checks that packs exist and are long enough, without reading them.
    pub(crate) async fn check_packs(&self, used: &PackUse) -> Result<()> {
        run_concurrently(used.0.clone(), |(id, end)| self.check_pack(id, end)).await.map(drop)
    }

    pub(crate) async fn check_pack(&self, id: PackId, end: u64) -> Result<()> {
        self.check_length(key::pack(id), end).await
    }

    /// Checks that an object exists and has at least `end` bytes.
    pub(crate) async fn check_length(&self, key: String, end: u64) -> Result<()> {
        if self.read(&key, end - 1..end).await?.is_empty() {
            return Err(self.damage_in(&key)(cut_off()));
        }
        Ok(())
    }
}

/// Runs `work` on all items, a few at a time, and gives the results in any order.
pub(crate) async fn run_concurrently<I, T, F: Future<Output = Result<T>>>(
    items: impl IntoIterator<Item = I>,
    work: impl FnMut(I) -> F,
) -> Result<Vec<T>> {
    let tasks: Vec<F> = items.into_iter().map(work).collect();
    stream::iter(tasks).buffer_unordered(PARALLEL_READS).try_collect().await
}

pub(crate) fn by_id(chunks: Vec<Chunk>) -> Chunks {
    chunks.into_iter().map(|chunk| (chunk.id(), chunk)).collect()
}

/// Splits sorted chunks into the runs that lie end to end in a pack.
pub(crate) fn runs(chunks: &[(Location, ChunkId)]) -> impl Iterator<Item = &[(Location, ChunkId)]> {
    chunks.chunk_by(|(a, _), (b, _)| a.pack == b.pack && a.range().end == b.range().start)
}

fn cut_off() -> Flaw {
    Flaw::new("it is cut off")
}

/// Like `Bytes::slice`, but returns `None` instead of panicking, for a range that came from a
/// store.
pub(crate) fn slice(bytes: &Bytes, range: &Range<u64>) -> Option<Bytes> {
    let range = usize::try_from(range.start).ok()?..usize::try_from(range.end).ok()?;
    bytes.get(range).map(|part| bytes.slice_ref(part))
}
