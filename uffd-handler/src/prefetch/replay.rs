//! Maps a working set into one clone while its guest already runs, so that the guest faults less.

use std::io;
use std::sync::Arc;

use mvm_store::{Touch, Trace};
use tokio::task::spawn_blocking;

use super::{LoadProgress, PrefetchPlan, are_adjacent, pages_of};
use crate::Prefetch;
use crate::guest::Guest;
use crate::masks::mask;

impl PrefetchPlan {
    /// Maps the working set into `guest` as it is loaded, and returns whether there was one. No
    /// thread is held while this waits for the loading.
    pub async fn replay(&self, guest: &Arc<Guest>) -> io::Result<bool> {
        let (mut updates, mut done) = (self.progress.subscribe(), 0);
        loop {
            let progress =
                updates.wait_for(|progress| progress.is_done || progress.ready > done).await;
            let LoadProgress { trace, ready, is_done, .. } =
                progress.map_err(io::Error::other)?.clone();
            let Some(trace) = trace.or_else(|| self.trace_learned_so_far(guest)) else {
                return Ok(false);
            };
            let (guest, end) = (guest.clone(), if is_done { trace.touches.len() } else { ready });
            spawn_blocking(move || put(&guest, &trace, &trace.touches[done..end])).await??;
            if is_done {
                return Ok(true);
            }
            done = end;
        }
    }
}

/// Maps the pages of `touches` into the guest. A page that the guest will write is given as a
/// private copy, which saves a copy-on-write fault.
fn put(guest: &Guest, trace: &Trace, touches: &[Touch]) -> io::Result<()> {
    let is_copied = |touch: &Touch| touch.is_written || guest.vm.prefetch == Prefetch::Copy;
    let mut buffer = Vec::new();
    for run in touches.chunk_by(|a, b| are_adjacent(a, b) && is_copied(a) == is_copied(b)) {
        let (map, pages) = (trace.maps.get(usize::from(run[0].map)), pages_of(run));
        for mapping in guest.mappings.iter().filter(|mapping| Some(&mapping.base.content) == map) {
            match is_copied(&run[0]) {
                true => mapping.copy(pages.start.leaf(), mask(&pages), &mut buffer)?,
                false => mapping.map(pages.start.leaf(), mask(&pages))?,
            }
        }
    }
    Ok(())
}
