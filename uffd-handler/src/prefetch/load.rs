//! Fills the bases with a working set, in the order of its pages.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::thread;

use futures::{StreamExt, TryStreamExt, stream};
use mvm_store::{LeafNo, MapReader, PAGE_SIZE, Piece, Store, Touch, Trace, WorkingSet};
use tokio::task::spawn_blocking;

use super::{Script, adjoin, learn, pages_of};
use crate::Error;
use crate::base::Base;
use crate::masks::bit;

/// One step is about half a millisecond of work, so the guest can follow closely.
const PIECES_IN_STEP: usize = 8;
const PARALLEL_LEAVES: usize = 16;

/// A base, and the way to fetch its pages.
pub(crate) type Source = (Arc<Base>, MapReader);

/// The source for each of a trace's maps, if the snapshot has that map.
struct Targets(Vec<Option<Source>>);

impl Targets {
    fn new(trace: &Trace, sources: &[Source]) -> Self {
        let source = |map| sources.iter().find(|(base, _)| base.content == map).cloned();
        Self(trace.maps.iter().copied().map(source).collect())
    }

    fn of(&self, touch: &Touch) -> Option<&Source> {
        self.0.get(usize::from(touch.map))?.as_ref()
    }

    /// `bytes` has the pages that are not zero.
    fn install(&self, touches: &[Touch], mut bytes: &[u8]) -> Result<(), Error> {
        for run in touches.chunk_by(|a, b| adjoin(a, b) && a.is_zero == b.is_zero) {
            let data = if run[0].is_zero { None } else { bytes.split_off(..run.len() * PAGE_SIZE) };
            if let Some((base, _)) = self.of(&run[0]).filter(|_| data.is_some() || run[0].is_zero) {
                base.install(pages_of(run), data)?;
            }
        }
        Ok(())
    }
}

impl Script {
    pub(super) async fn load(self: Arc<Self>, sources: Vec<Source>) {
        let (store, snapshot) = (sources[0].1.store(), self.key.snapshot);
        let warn = |error: &dyn std::error::Error| {
            tracing::warn!("the working set of {snapshot:.12} is of no use: {error}");
        };
        let recorded = store.working_set(self.key).await.inspect_err(|error| {
            self.stage.send_modify(|stage| stage.is_makeshift = !error.is_damage());
            warn(error);
        });
        if let Ok(Some(set)) = recorded {
            let trace = self.begin(set.trace.clone());
            if let Err(error) = self.load_recorded(&set, &trace, store, &sources).await {
                warn(&error);
                // The list is still good.
                let _ = self.load_by_maps(&trace, &sources).await;
            }
        } else if let Some(trace) = learn::read(self.file.clone(), self.key).await {
            let loaded = self.load_by_maps(&self.begin(trace), &sources).await;
            loaded.unwrap_or_else(|error| warn(&error));
        }
        self.stage.send_modify(|stage| stage.is_done = true);
    }

    fn begin(&self, trace: Trace) -> Arc<Trace> {
        let trace = Arc::new(trace);
        self.stage.send_modify(|stage| stage.trace = Some(trace.clone()));
        trace
    }

    fn advance(&self, ready: usize) {
        self.stage.send_modify(|stage| stage.ready = stage.ready.max(ready));
    }

    async fn load_recorded(
        &self,
        set: &WorkingSet,
        trace: &Arc<Trace>,
        store: &Store,
        sources: &[Source],
    ) -> Result<(), Error> {
        let targets = Arc::new(Targets::new(trace, sources));
        let is_there = |touch| targets.of(touch).is_none_or(|(base, _)| base.has(touch.page));
        if trace.touches.iter().all(is_there) {
            return Ok(());
        }
        let install = |pieces: Vec<mvm_store::Result<Piece>>| {
            let (targets, trace) = (targets.clone(), trace.clone());
            spawn_blocking(move || {
                pieces.into_iter().try_fold(0, |_, piece| {
                    let piece = piece?;
                    targets.install(&trace.touches[piece.touches.clone()], &piece.decode()?)?;
                    Ok::<_, Error>(piece.touches.end)
                })
            })
        };
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let mut steps =
            pin!(set.read(store).ready_chunks(PIECES_IN_STEP).map(install).buffered(cores));
        let mut ready = 0;
        while let Some(step) = steps.try_next().await.map_err(mvm_store::Error::from)? {
            ready = step?;
            self.advance(ready);
        }
        targets.install(&trace.touches[ready..], &[])
    }

    /// Takes the trace as no more than a list of what to fetch.
    async fn load_by_maps(&self, trace: &Trace, sources: &[Source]) -> Result<(), Error> {
        let targets = Targets::new(trace, sources);
        let mut leaves: HashMap<(u8, LeafNo), (usize, u128)> = HashMap::new();
        for (position, touch) in trace.touches.iter().enumerate() {
            leaves.entry((touch.map, touch.page.leaf())).or_insert((position, 0)).1 |=
                bit(touch.page);
        }
        let mut leaves: Vec<(usize, u128)> = leaves.into_values().collect();
        leaves.sort_unstable();
        let load = |(first, wanted): (usize, u128)| {
            let touch = trace.touches[first];
            let source = targets.of(&touch).cloned();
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
