//! Counts the cold starts: snapshots and images from a remote store that this host did not hold,
//! for as long as their first VMs wait for that store.
//!
//! When the caches are lost, every start is cold. A limit on them keeps a fleet from overloading its
//! store, and from staying there.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crate::base::Base;
use crate::guest::Guest;

/// A start whose VM has not come by then has failed, and one that is this old is no start any more.
const ARRIVAL_TIME: Duration = Duration::from_secs(2);
const LONGEST: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct ColdStarts(Vec<Start>);

struct Start {
    base: Weak<Base>,
    began: Instant,
    has_had_vm: bool,
    /// Lives while its bases are being opened, which is long for an eager restore.
    opening: Weak<()>,
}

impl ColdStarts {
    pub fn begin(&mut self, base: &Arc<Base>, opening: &Arc<()>) {
        let (base, opening) = (Arc::downgrade(base), Arc::downgrade(opening));
        self.0.push(Start { base, began: Instant::now(), has_had_vm: false, opening });
    }

    pub fn note_vm(&mut self, guest: &Guest) {
        self.0.iter_mut().for_each(|start| start.has_had_vm |= guest.uses(start.base.as_ptr()));
    }

    pub fn count(&mut self, guests: &[Arc<Guest>]) -> usize {
        self.0.retain(|start| start.opening.strong_count() > 0 || start.began.elapsed() < LONGEST);
        let is_under_way = |start: &&Start| {
            start.opening.strong_count() > 0
                || !start.has_had_vm && start.began.elapsed() < ARRIVAL_TIME
                || guests.iter().any(|guest| guest.uses(start.base.as_ptr()) && guest.is_waiting())
        };
        self.0.iter().filter(is_under_way).count()
    }
}
