//! The bases that were opened lately, so that the next restore need not ask the handler for them.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use mvm_store::{ContentHash, MapRoot, Store};
use mvm_wire::Fd;
use parking_lot::Mutex;

/// How long a base is remembered. This is well within the time for which the handler keeps a base that no clone uses. A base that it has
/// lost all the same is taken over and checked again, as after a restart.
const LIFETIME: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct RecentBases(Mutex<HashMap<Key, (Instant, Vec<Fd>)>>);

/// A store, and the content of the maps that were opened in it.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Key(String, Vec<ContentHash>);

impl Key {
    pub fn new(store: &Store, maps: &[MapRoot]) -> Self {
        Self(store.realm(), maps.iter().map(MapRoot::content).collect())
    }
}

impl RecentBases {
    pub fn get(&self, key: &Key) -> Option<Vec<Fd>> {
        self.0.lock().get(key).map(|(_, bases)| bases.clone())
    }

    pub fn insert(&self, key: Key, bases: Vec<Fd>) {
        self.0.lock().insert(key, (Instant::now(), bases));
    }

    pub fn sweep(&self) {
        self.0.lock().retain(|_, (opened, _)| opened.elapsed() < LIFETIME);
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }
}
