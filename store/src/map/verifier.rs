//! Reads back the older chunks that a writer is about to reuse for data that it holds, so that a
//! new snapshot does not inherit damage.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use foldhash::fast::RandomState;
use futures::future::try_join_all;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::id::PackId;
use crate::pack::Location;
use crate::read::runs;
use crate::store::PARALLEL_READS;
use crate::{ChunkId, Error, Result, Store};

/// Verifies chunks for one draft, each of them once, and remembers which are damaged.
pub(crate) struct ReuseVerifier {
    store: Store,
    requests: Semaphore,
    /// The chunks that have been read, or are being read.
    claimed: Mutex<HashSet<(Location, ChunkId), RandomState>>,
    damaged: Mutex<HashMap<Location, Error>>,
    /// Each pack in which a chunk was ever found damaged.
    damaged_packs: Mutex<HashSet<PackId>>,
}

impl ReuseVerifier {
    pub fn new(store: Store) -> Arc<Self> {
        let requests = Semaphore::new(PARALLEL_READS);
        let (claimed, damaged, damaged_packs) = Default::default();
        Arc::new(Self { store, requests, claimed, damaged, damaged_packs })
    }

    /// Reads those of `chunks` that no earlier call was given, from the store itself and not from a
    /// cache. So `is_damaged` is reliable for all of `chunks` only once this call and the earlier
    /// ones have ended.
    pub(super) fn check(
        self: &Arc<Self>,
        mut chunks: Vec<(Location, ChunkId)>,
    ) -> impl Future<Output = Result<()>> + Send + use<> {
        let mut claimed = self.claimed.lock();
        chunks.retain(|&chunk| claimed.insert(chunk));
        drop(claimed);
        chunks.sort_unstable();
        let verifier = self.clone();
        async move {
            let checks: Vec<_> = runs(&chunks).map(|run| verifier.check_run(run)).collect();
            try_join_all(checks).await.map(drop)
        }
    }

    async fn check_run(&self, run: &[(Location, ChunkId)]) -> Result<()> {
        let _permit = self.requests.acquire().await;
        let chunks = match self.store.read_back(run).await {
            Err(Error::Expired { object }) => {
                run.iter().map(|_| Err(Error::Expired { object: object.clone() })).collect()
            }
            other => other?,
        };
        for (&(at, _), chunk) in run.iter().zip(chunks) {
            if let Err(error) = chunk {
                let mut damaged = self.damaged.lock();
                if damaged.is_empty() {
                    tracing::warn!("pages that the store should have are stored again: {error}");
                }
                damaged.insert(at, error);
                self.damaged_packs.lock().insert(at.pack);
            }
        }
        Ok(())
    }

    pub(super) fn is_damaged(&self, at: Location) -> bool {
        self.damaged.lock().contains_key(&at)
    }

    pub fn found_damage(&self) -> bool {
        !self.damaged_packs.lock().is_empty()
    }

    pub fn damaged_packs(&self) -> HashSet<PackId> {
        self.damaged_packs.lock().clone()
    }

    /// Fails if one of `used` was found damaged.
    pub(super) fn refuse_damaged(&self, mut used: impl Iterator<Item = Location>) -> Result<()> {
        let mut damaged = self.damaged.lock();
        let Some((at, error)) = used.find_map(|at| damaged.remove_entry(&at)) else {
            return Ok(());
        };
        // The error has been taken out of `damaged`, so another map that uses the chunk must read
        // it again.
        self.claimed.lock().retain(|&(claimed, _)| claimed != at);
        Err(error)
    }
}
