//! Fetches a snapshot's working set into its bases, in the order in which a guest touches the
//! pages.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::thread;

use futures::{StreamExt, TryStreamExt, stream};
use mvm_store::{LeafNo, MapReader, PAGE_SIZE, Store, Touch, Trace, WorkingSet, WorkingSetChunk};
use tokio::task::spawn_blocking;

use super::{PrefetchPlan, are_adjacent, learn, pages_of};
use crate::Error;
use crate::base::Base;
use crate::masks::bit;

/// How many chunks are decoded between two reports of progress. That is about half a millisecond of
/// work, so the guest can follow closely.
const CHUNKS_PER_STEP: usize = 8;
/// How many steps are decoded at once. They take turns at writing the base, so more would only wait.
const MAX_LOADERS: usize = 4;
const PARALLEL_LEAVES: usize = 16;

/// A base, and the reader that fetches its pages.
pub(crate) type BaseSource = (Arc<Base>, MapReader);

/// The base for each of a trace's maps, or `None` where the snapshot has no such map.
struct TraceBases(Vec<Option<BaseSource>>);

impl TraceBases {
    fn new(trace: &Trace, sources: &[BaseSource]) -> Self {
        let source = |map| sources.iter().find(|(base, _)| base.content == map).cloned();
        Self(trace.maps.iter().copied().map(source).collect())
    }

    fn of(&self, touch: &Touch) -> Option<&BaseSource> {
        self.0.get(usize::from(touch.map))?.as_ref()
    }

    /// Puts the pages of `touches` into their bases. `bytes` holds the pages that are not zero, end
    /// to end.
    fn install(&self, touches: &[Touch], mut bytes: &[u8]) -> Result<(), Error> {
        for run in touches.chunk_by(|a, b| are_adjacent(a, b) && a.is_zero == b.is_zero) {
            let data = if run[0].is_zero { None } else { bytes.split_off(..run.len() * PAGE_SIZE) };
            if let Some((base, _)) = self.of(&run[0]).filter(|_| data.is_some() || run[0].is_zero) {
                base.install(pages_of(run), data)?;
            }
        }
        Ok(())
    }
}

impl PrefetchPlan {
    /// Loads the working set that is recorded in the store, or else the one that this host has
    /// learned. Progress is published as it goes, and a failure is only logged.
    pub(super) async fn load(self: Arc<Self>, sources: Vec<BaseSource>) {
        let (store, snapshot) = (&sources[0].1.store().prefetching(), self.key.snapshot);
        let warn = |error: &dyn std::error::Error| {
            tracing::warn!("the working set of {snapshot:.12} is of no use: {error}");
        };
        let recorded = store.working_set(self.key).await.inspect_err(|error| {
            self.progress.send_modify(|progress| progress.is_provisional = !error.is_damage());
            warn(error);
        });
        if let Ok(Some(set)) = recorded {
            let trace = self.begin(set.trace.clone());
            if let Err(error) = self.load_recorded(&set, &trace, store, &sources).await {
                warn(&error);
                // The list of pages is still good, so fetch them through the page maps.
                let _ = self.load_by_maps(&trace, &sources).await;
            }
        } else if let Some(trace) = learn::read(self.file.clone(), self.key).await {
            let loaded = self.load_by_maps(&self.begin(trace), &sources).await;
            loaded.unwrap_or_else(|error| warn(&error));
        }
        self.progress.send_modify(|progress| progress.is_done = true);
    }

    fn begin(&self, trace: Trace) -> Arc<Trace> {
        let trace = Arc::new(trace);
        self.progress.send_modify(|progress| progress.trace = Some(trace.clone()));
        trace
    }

    fn advance(&self, ready: usize) {
        self.progress.send_modify(|progress| progress.ready = progress.ready.max(ready));
    }

    /// Loads a recorded working set from its own chunks, which takes a few large reads.
    async fn load_recorded(
        &self,
        set: &WorkingSet,
        trace: &Arc<Trace>,
        store: &Store,
        sources: &[BaseSource],
    ) -> Result<(), Error> {
        let bases = Arc::new(TraceBases::new(trace, sources));
        let is_there = |touch| bases.of(touch).is_none_or(|(base, _)| base.has(touch.page));
        if trace.touches.iter().all(is_there) {
            return Ok(());
        }
        let install = |chunks: Vec<mvm_store::Result<WorkingSetChunk>>| {
            let (bases, trace) = (bases.clone(), trace.clone());
            spawn_blocking(move || {
                chunks.into_iter().try_fold(0, |_, chunk| {
                    let chunk = chunk?;
                    bases.install(&trace.touches[chunk.touches.clone()], &chunk.decode()?)?;
                    Ok::<_, Error>(chunk.touches.end)
                })
            })
        };
        // One core is left to the guest, which has to follow the loading.
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let loaders = (cores - 1).clamp(1, MAX_LOADERS);
        let mut steps =
            pin!(set.read(store).ready_chunks(CHUNKS_PER_STEP).map(install).buffered(loaders));
        let mut ready = 0;
        while let Some(step) = steps.try_next().await.map_err(mvm_store::Error::from)? {
            ready = step?;
            self.advance(ready);
        }
        bases.install(&trace.touches[ready..], &[])
    }

    /// Loads the pages that a trace lists through the page maps, leaf by leaf.
    async fn load_by_maps(&self, trace: &Trace, sources: &[BaseSource]) -> Result<(), Error> {
        let bases = TraceBases::new(trace, sources);
        let mut leaves: HashMap<(u8, LeafNo), (usize, u128)> = HashMap::new();
        for (position, touch) in trace.touches.iter().enumerate() {
            leaves.entry((touch.map, touch.page.leaf())).or_insert((position, 0)).1 |=
                bit(touch.page);
        }
        let mut leaves: Vec<(usize, u128)> = leaves.into_values().collect();
        leaves.sort_unstable();
        let load = |(first, wanted): (usize, u128)| {
            let touch = trace.touches[first];
            let source = bases.of(&touch).cloned();
            tokio::spawn(async move {
                let Some((base, reader)) = source else { return Ok(first) };
                base.load_some(reader, touch.page.leaf(), wanted).await.map(|()| first)
            })
        };
        let mut loads = stream::iter(leaves).map(load).buffered(PARALLEL_LEAVES);
        while let Some(first) = loads.try_next().await.map_err(mvm_store::Error::from)? {
            self.advance(first? + 1);
        }
        Ok(())
    }
}
