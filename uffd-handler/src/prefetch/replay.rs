//! Puts a working set into one clone, just ahead of its guest.

use std::io;
use std::sync::Arc;

use mvm_store::{Touch, Trace};
use tokio::task::spawn_blocking;

use super::{Script, Stage, adjoin, pages_of};
use crate::Prefetch;
use crate::guest::Guest;
use crate::masks::mask;

impl Script {
    /// Says whether there was a working set. It follows the loading, and holds no thread meanwhile.
    pub async fn replay(&self, guest: &Arc<Guest>) -> io::Result<bool> {
        let (mut stages, mut done) = (self.stage.subscribe(), 0);
        loop {
            let stage = stages.wait_for(|stage| stage.is_done || stage.ready > done).await;
            let Stage { trace, ready, is_done, .. } = stage.map_err(io::Error::other)?.clone();
            let Some(trace) = trace.or_else(|| self.lesson_so_far(guest)) else { return Ok(false) };
            let (guest, end) = (guest.clone(), if is_done { trace.touches.len() } else { ready });
            spawn_blocking(move || put(&guest, &trace, &trace.touches[done..end])).await??;
            if is_done {
                return Ok(true);
            }
            done = end;
        }
    }
}

fn put(guest: &Guest, trace: &Trace, touches: &[Touch]) -> io::Result<()> {
    let is_copied = |touch: &Touch| touch.is_written || guest.vm.prefetch == Prefetch::Copy;
    let mut buffer = Vec::new();
    for run in touches.chunk_by(|a, b| adjoin(a, b) && is_copied(a) == is_copied(b)) {
        let (map, pages) = (trace.maps.get(usize::from(run[0].map)), pages_of(run));
        for window in guest.windows.iter().filter(|window| Some(&window.base.content) == map) {
            match is_copied(&run[0]) {
                true => window.copy(pages.start.leaf(), mask(&pages), &mut buffer)?,
                false => window.map(pages.start.leaf(), mask(&pages))?,
            }
        }
    }
    Ok(())
}
