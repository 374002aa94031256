//! Tracks which chunks are being fetched, so that callers who miss the same chunk share one fetch.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use crate::ChunkId;
use crate::read::Chunks;

/// Receives the chunks of another caller's fetch once that has succeeded.
type FetchResult = watch::Receiver<Option<Chunks>>;

/// The chunks that are being fetched in this process.
#[derive(Default)]
pub(super) struct InFlightFetches(Mutex<HashMap<ChunkId, FetchResult>>);

/// One caller's claim to fetch some chunks for everyone. If it is dropped before `complete`, each
/// waiting caller fetches those chunks itself.
pub(super) struct FetchClaim {
    in_flight: Arc<InFlightFetches>,
    ids: Vec<ChunkId>,
    result: watch::Sender<Option<Chunks>>,
}

/// The chunks that a caller needs, and that other callers are already fetching.
pub(super) struct SharedFetches(Vec<(ChunkId, FetchResult)>);

impl InFlightFetches {
    /// Claims those of `ids` that no one is fetching, and subscribes to the fetches of the rest.
    pub fn join(self: &Arc<Self>, ids: Vec<ChunkId>) -> (FetchClaim, SharedFetches) {
        let mut claim = FetchClaim {
            in_flight: self.clone(),
            ids: Vec::new(),
            result: watch::Sender::new(None),
        };
        let (mut in_flight, mut others) = (self.0.lock(), Vec::new());
        for id in ids {
            match in_flight.entry(id) {
                Entry::Occupied(fetch) => others.push((id, fetch.get().clone())),
                Entry::Vacant(free) => {
                    free.insert(claim.result.subscribe());
                    claim.ids.push(id);
                }
            }
        }
        (claim, SharedFetches(others))
    }
}

impl FetchClaim {
    pub fn ids(&self) -> Vec<ChunkId> {
        self.ids.clone()
    }

    /// Hands the fetched chunks to the callers that wait for them.
    pub fn complete(&self, chunks: &Chunks) {
        self.result.send_replace(Some(chunks.clone()));
    }
}

impl Drop for FetchClaim {
    fn drop(&mut self) {
        let mut in_flight = self.in_flight.0.lock();
        self.ids.iter().for_each(|id| drop(in_flight.remove(id)));
    }
}

impl SharedFetches {
    /// Waits for at most `max_wait`. Returns the chunks that have arrived, and the ids of the rest.
    pub async fn wait(self, max_wait: Duration) -> (Chunks, Vec<ChunkId>) {
        let (deadline, mut found, mut late) =
            (Instant::now() + max_wait, Chunks::new(), Vec::new());
        for (id, mut receiver) in self.0 {
            let result = timeout_at(deadline, receiver.wait_for(Option::is_some)).await;
            match result.ok().and_then(|it| it.ok()?.as_ref()?.get(&id).cloned()) {
                Some(chunk) => drop(found.insert(id, chunk)),
                None => late.push(id),
            }
        }
        (found, late)
    }
}
