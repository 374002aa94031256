//! Which chunks are on their way already.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use crate::ChunkId;
use crate::read::Chunks;

type Arrival = watch::Receiver<Option<Chunks>>;

#[derive(Default)]
pub(super) struct Flights(Mutex<HashMap<ChunkId, Arrival>>);

/// The duty to get some chunks. If it is dropped before it lands, each who waits gets its own.
pub(super) struct Lead {
    flights: Arc<Flights>,
    ids: Vec<ChunkId>,
    landed: watch::Sender<Option<Chunks>>,
}

pub(super) struct Others(Vec<(ChunkId, Arrival)>);

impl Flights {
    pub fn join(self: &Arc<Self>, ids: Vec<ChunkId>) -> (Lead, Others) {
        let mut lead =
            Lead { flights: self.clone(), ids: Vec::new(), landed: watch::Sender::new(None) };
        let (mut flights, mut others) = (self.0.lock(), Vec::new());
        for id in ids {
            match flights.entry(id) {
                Entry::Occupied(flight) => others.push((id, flight.get().clone())),
                Entry::Vacant(free) => {
                    free.insert(lead.landed.subscribe());
                    lead.ids.push(id);
                }
            }
        }
        (lead, Others(others))
    }
}

impl Lead {
    pub fn ids(&self) -> Vec<ChunkId> {
        self.ids.clone()
    }

    pub fn land(&self, chunks: &Chunks) {
        self.landed.send_replace(Some(chunks.clone()));
    }
}

impl Drop for Lead {
    fn drop(&mut self) {
        let mut flights = self.flights.0.lock();
        self.ids.iter().for_each(|id| drop(flights.remove(id)));
    }
}

impl Others {
    /// Returns the chunks that have come, and the ids of the rest.
    pub async fn wait(self, patience: Duration) -> (Chunks, Vec<ChunkId>) {
        let (deadline, mut found, mut late) =
            (Instant::now() + patience, Chunks::new(), Vec::new());
        for (id, mut arrival) in self.0 {
            let landed = timeout_at(deadline, arrival.wait_for(Option::is_some)).await;
            match landed.ok().and_then(|it| it.ok()?.as_ref()?.get(&id).cloned()) {
                Some(chunk) => drop(found.insert(id, chunk)),
                None => late.push(id),
            }
        }
        (found, late)
    }
}
