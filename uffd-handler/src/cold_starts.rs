//! Counts cold starts. A cold start is the start of a snapshot or image from a remote store for
//! which this host had no base. It lasts for as long as its first VMs wait for that store.
//!
//! When the caches are lost, every start is cold. A limit on cold starts keeps a fleet from
//! overloading its store, and from keeping it overloaded.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crate::base::Base;
use crate::guest::Guest;

/// A start counts for this long while no VM has attached. After that, it is assumed to have failed.
const ATTACH_TIMEOUT: Duration = Duration::from_secs(2);
/// A start that is older than this no longer counts, even if its VMs still wait.
const MAX_START_AGE: Duration = Duration::from_secs(60);

/// The recent cold starts.
#[derive(Default)]
pub(crate) struct ColdStarts(Vec<Start>);

struct Start {
    base: Weak<Base>,
    began: Instant,
    has_had_vm: bool,
    /// Alive while the start's bases are being opened, which takes long for an eager restore.
    opening: Weak<()>,
}

impl ColdStarts {
    /// Records a cold start of `base`. It counts at least until `opening` is dropped.
    pub fn begin(&mut self, base: &Arc<Base>, opening: &Arc<()>) {
        let (base, opening) = (Arc::downgrade(base), Arc::downgrade(opening));
        self.0.push(Start { base, began: Instant::now(), has_had_vm: false, opening });
    }

    /// Records that a VM has attached, for the starts whose base it uses.
    pub fn note_vm(&mut self, guest: &Guest) {
        self.0.iter_mut().for_each(|start| start.has_had_vm |= guest.uses(start.base.as_ptr()));
    }

    /// How many cold starts are under way, given the VMs that are running.
    pub fn count(&mut self, guests: &[Arc<Guest>]) -> usize {
        self.0.retain(|start| {
            start.opening.strong_count() > 0 || start.began.elapsed() < MAX_START_AGE
        });
        let is_under_way = |start: &&Start| {
            start.opening.strong_count() > 0
                || !start.has_had_vm && start.began.elapsed() < ATTACH_TIMEOUT
                || guests.iter().any(|guest| guest.uses(start.base.as_ptr()) && guest.is_waiting())
        };
        self.0.iter().filter(is_under_way).count()
    }
}
