//! The tiers in front of a remote store: the local disk, and servers that a fleet shares.
//!
//! None is trusted, and no failure in one fails a read. Each chunk is checked by its hash, and
//! whatever is wrong counts as a miss. Chunks are kept as they are stored, so encrypted ones stay so.

mod disk;
mod flights;
mod server;
mod shared;
mod stripes;

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use mvm_api::CacheStats;
use parking_lot::Mutex;

pub(crate) use self::disk::DiskCache;
use self::flights::{Flights, Lead};
pub use self::shared::CacheServers;
use self::shared::SharedCache;
use crate::chunk::Chunk;
use crate::read::{Chunks, by_id};
use crate::store::Pace;
use crate::{ChunkId, Meter, Result};

/// How long bulk reads wait for another's fetch, which may be from a store that is down.
const PATIENCE: Duration = Duration::from_secs(5);
/// A request is late after so many of the usual round trips.
const LATE_AFTER: u32 = 3;
const MIN_HEDGE_DELAY: Duration = Duration::from_millis(50);
const MAX_HEDGE_DELAY: Duration = Duration::from_secs(1);

pub(crate) struct Caches {
    pub disk: DiskCache,
    shared: Mutex<Option<Arc<SharedCache>>>,
    flights: Arc<Flights>,
    meters: Meters,
    /// A moving average.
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
        let (shared, flights, meters, round_trip, hedges, expired_reads) = Default::default();
        Self {
            disk: DiskCache::new(folder, disk_bytes),
            shared,
            flights,
            meters,
            round_trip,
            hedges,
            expired_reads,
        }
    }

    pub fn tune(&self, disk_bytes: u64, servers: &CacheServers) {
        self.disk.set_limit(disk_bytes);
        let mut shared = self.shared.lock();
        if shared.as_ref().is_none_or(|shared| shared.config != *servers) {
            *shared = SharedCache::new(servers).map(Arc::new);
        }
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

    /// Callers that miss the same chunk share one fetch. An urgent one waits for another's only as
    /// long as it would for a request of its own.
    pub async fn get<F: Future<Output = Result<Vec<Chunk>>>>(
        &self,
        mut ids: Vec<ChunkId>,
        pace: Pace,
        fetch: impl Fn(Vec<ChunkId>) -> F,
    ) -> Result<Chunks> {
        // A working set may have one chunk many times.
        let mut seen = HashSet::new();
        ids.retain(|&id| seen.insert(id));
        let (lead, others) = self.flights.join(ids);
        let patience = if pace == Pace::Urgent { self.hedge_delay() } else { PATIENCE };
        let follow = async {
            let (mut found, late) = others.wait(patience).await;
            found.extend(self.load(late, None, pace, &fetch).await?);
            Ok(found)
        };
        let (mut own, followed) =
            tokio::try_join!(self.load(lead.ids(), Some(lead), pace, &fetch), follow)?;
        own.extend(followed);
        Ok(own)
    }

    async fn load<F: Future<Output = Result<Vec<Chunk>>>>(
        &self,
        mut missing: Vec<ChunkId>,
        lead: Option<Lead>,
        pace: Pace,
        fetch: &impl Fn(Vec<ChunkId>) -> F,
    ) -> Result<Chunks> {
        if missing.is_empty() {
            return Ok(Chunks::new());
        }
        let cached = look(&self.meters.disk, self.disk.get(missing.clone()), &mut missing).await;
        let (shared, mut new) = (self.shared.lock().clone(), Vec::new());
        if let Some(shared) = shared.as_ref().filter(|_| !missing.is_empty()) {
            new = look(&self.meters.shared, shared.get(missing.clone()), &mut missing).await;
        }
        let mut spreading = None;
        if !missing.is_empty() {
            let fetched = self.fetch(missing, fetch).await?;
            spreading = shared.map(|shared| shared.put(fetched.clone()));
            new.extend(fetched);
        }
        let found = by_id([cached, new.clone()].concat());
        lead.iter().for_each(|lead| lead.land(&found));
        if pace == Pace::Patient {
            futures::future::join_all(spreading).await;
            self.disk.put_now(new).await?;
        } else {
            // Until the disk has them, they are still to be had from the flight.
            self.disk.put(new, lead);
        }
        Ok(found)
    }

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

    pub fn hedge_delay(&self) -> Duration {
        let usual = self.round_trip.lock().unwrap_or(2 * MIN_HEDGE_DELAY);
        (usual * LATE_AFTER).clamp(MIN_HEDGE_DELAY, MAX_HEDGE_DELAY)
    }
}

/// Takes what `lookup` finds out of `missing`.
async fn look(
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
