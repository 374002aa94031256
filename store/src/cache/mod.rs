//! The cache tiers in front of a remote store: the local disk, and then the servers that a fleet
//! shares.
//!
//! No tier is trusted, and no failure in a tier fails a read. Each chunk is checked against its
//! hash, and a wrong one counts as a miss. Chunks are cached as they are stored, so encrypted
//! chunks stay encrypted.

mod disk;
mod in_flight;
mod loads;
mod primer;
mod server;
mod shared;
mod stripes;

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use mvm_api::CacheStats;
use parking_lot::Mutex;

pub(crate) use self::disk::DiskCache;
use self::in_flight::{FetchClaim, InFlightFetches};
pub(crate) use self::primer::Primer;
pub use self::shared::CacheServers;
use self::shared::SharedCache;
use crate::chunk::Chunk;
use crate::read::{Chunks, by_id};
use crate::store::ReadMode;
use crate::{ChunkId, Meter, Result, Tuning};

/// How long a bulk read waits for another caller's fetch, which may be from a store that is down.
const BULK_MAX_WAIT: Duration = Duration::from_secs(5);
/// How long a working set's chunks wait before they are written to the disk cache. A file for each
/// chunk costs more CPU time than loading the chunk into a base.
const PREFETCH_WRITE_DELAY: Duration = Duration::from_millis(300);
/// An urgent request is sent again (hedged) after this many average round trips.
const HEDGE_AFTER_ROUND_TRIPS: u32 = 3;
const MIN_HEDGE_DELAY: Duration = Duration::from_millis(50);
const MAX_HEDGE_DELAY: Duration = Duration::from_secs(1);

/// The caches of one process, and their statistics.
pub(crate) struct Caches {
    pub disk: DiskCache,
    shared: Mutex<Option<Arc<SharedCache>>>,
    primes_shared: AtomicBool,
    in_flight: Arc<InFlightFetches>,
    meters: Meters,
    /// A moving average of the round trip to the store.
    round_trip: Mutex<Option<Duration>>,
    hedges: AtomicU64,
    expired_reads: AtomicU64,
}

#[derive(Default)]
struct Meters {
    disk: Meter,
    shared: Meter,
    store: Meter,
}

impl Caches {
    pub fn new(folder: &Path, disk_bytes: u64) -> Self {
        let (shared, in_flight, meters, round_trip, hedges, expired_reads) = Default::default();
        Self {
            disk: DiskCache::new(folder, disk_bytes),
            shared,
            primes_shared: AtomicBool::default(),
            in_flight,
            meters,
            round_trip,
            hedges,
            expired_reads,
        }
    }

    /// Applies the host's cache settings.
    pub fn tune(&self, tuning: &Tuning) {
        let servers = &tuning.shared_cache;
        self.disk.set_limit(tuning.disk_cache_bytes);
        self.primes_shared.store(tuning.primes_shared_cache, Relaxed);
        let mut shared = self.shared.lock();
        if shared.as_ref().is_none_or(|shared| shared.config != *servers) {
            *shared = SharedCache::new(servers).map(Arc::new);
        }
    }

    /// Returns a primer, if this host primes a shared cache.
    pub fn primer(&self) -> Option<Primer> {
        self.shared.lock().clone().filter(|_| self.primes_shared.load(Relaxed)).map(Primer::new)
    }

    pub fn stats(&self) -> CacheStats {
        let (shared, (disk_bytes, disk_limit_bytes)) =
            (self.shared.lock().clone(), self.disk.usage());
        CacheStats {
            disk: self.meters.disk.stats(),
            shared: self.meters.shared.stats(),
            store: self.meters.store.stats(),
            disk_bytes,
            disk_limit_bytes,
            servers: shared.as_ref().map_or(0, |shared| shared.config.len()),
            servers_down: shared.map(|shared| shared.down()).unwrap_or_default(),
            hedged_requests: self.hedges.load(Relaxed),
            expired_reads: self.expired_reads.load(Relaxed),
        }
    }

    /// Gets chunks from the nearest tier that has them, and calls `fetch` for those that only the
    /// store has.
    ///
    /// Callers that miss the same chunk share one fetch. An urgent caller waits for another's fetch
    /// only as long as it would wait before it hedged a request of its own.
    pub async fn get<F: Future<Output = Result<Vec<Chunk>>>>(
        &self,
        mut ids: Vec<ChunkId>,
        read_mode: ReadMode,
        fetch: impl Fn(Vec<ChunkId>) -> F,
    ) -> Result<Chunks> {
        // A working set may have one chunk many times.
        let mut seen = HashSet::new();
        ids.retain(|&id| seen.insert(id));
        let (claim, others) = self.in_flight.join(ids);
        let max_wait =
            if read_mode == ReadMode::Urgent { self.hedge_delay() } else { BULK_MAX_WAIT };
        let follow = async {
            let (mut found, late) = others.wait(max_wait).await;
            found.extend(self.load(late, None, read_mode, &fetch).await?);
            Ok(found)
        };
        let (mut own, followed) =
            tokio::try_join!(self.load(claim.ids(), Some(claim), read_mode, &fetch), follow)?;
        own.extend(followed);
        Ok(own)
    }

    /// Looks for chunks on the disk, in the shared cache and then in the store, and writes them to
    /// the tiers that missed.
    async fn load<F: Future<Output = Result<Vec<Chunk>>>>(
        &self,
        mut missing: Vec<ChunkId>,
        claim: Option<FetchClaim>,
        read_mode: ReadMode,
        fetch: &impl Fn(Vec<ChunkId>) -> F,
    ) -> Result<Chunks> {
        if missing.is_empty() {
            return Ok(Chunks::new());
        }
        let cached = look_up(&self.meters.disk, self.disk.get(missing.clone()), &mut missing).await;
        let (shared, mut new) = (self.shared.lock().clone(), Vec::new());
        if let Some(shared) = shared.as_ref().filter(|_| !missing.is_empty()) {
            new = look_up(&self.meters.shared, shared.get(missing.clone()), &mut missing).await;
        }
        let mut shared_write = None;
        if !missing.is_empty() {
            let fetched = self.fetch(missing, fetch).await?;
            shared_write = shared.map(|shared| shared.put(fetched.clone()));
            new.extend(fetched);
        }
        let found = by_id([cached, new.clone()].concat());
        claim.iter().for_each(|claim| claim.complete(&found));
        if read_mode == ReadMode::FillCaches {
            futures::future::join_all(shared_write).await;
            self.disk.put_now(new).await?;
        } else {
            // The claim lives until the disk has the chunks, so that other callers get them from it
            // meanwhile.
            let delay =
                if read_mode == ReadMode::Prefetch { PREFETCH_WRITE_DELAY } else { Duration::ZERO };
            self.disk.put(new, delay, claim);
        }
        Ok(found)
    }

    /// Reads chunks from the store through `fetch`, and counts that in the statistics.
    pub async fn fetch<F: Future<Output = Result<Vec<Chunk>>>>(
        &self,
        ids: Vec<ChunkId>,
        fetch: &impl Fn(Vec<ChunkId>) -> F,
    ) -> Result<Vec<Chunk>> {
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        let (began, count) = (Instant::now(), ids.len());
        let fetched = fetch(ids).await;
        let hits = if fetched.is_ok() { count } else { 0 };
        self.meters.store.note(hits, count - hits, began.elapsed());
        fetched
    }

    pub fn note_round_trip(&self, took: Duration) {
        let mut usual = self.round_trip.lock();
        *usual = Some(usual.map_or(took, |usual| (usual * 7 + took.min(MAX_HEDGE_DELAY)) / 8));
    }

    pub fn note_expired_read(&self) {
        self.expired_reads.fetch_add(1, Relaxed);
    }

    pub fn note_hedge(&self) {
        self.hedges.fetch_add(1, Relaxed);
    }

    /// How long an urgent request may take before it is sent again.
    pub fn hedge_delay(&self) -> Duration {
        let usual = self.round_trip.lock().unwrap_or(2 * MIN_HEDGE_DELAY);
        (usual * HEDGE_AFTER_ROUND_TRIPS).clamp(MIN_HEDGE_DELAY, MAX_HEDGE_DELAY)
    }
}

/// Awaits one tier's `lookup`, counts its hits and misses, and removes the hits from `missing`.
async fn look_up(
    meter: &Meter,
    lookup: impl Future<Output = Vec<Chunk>>,
    missing: &mut Vec<ChunkId>,
) -> Vec<Chunk> {
    let began = Instant::now();
    let found = lookup.await;
    let ids: HashSet<ChunkId> = found.iter().map(Chunk::id).collect();
    missing.retain(|id| !ids.contains(id));
    meter.note(found.len(), missing.len(), began.elapsed());
    found
}
