//! The bases that this handler holds, one for each page map in use, and the store leases that keep
//! those maps from being garbage-collected.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mvm_store::{ContentHash, Hold, MapReader, MapRoot, Store};
use parking_lot::Mutex;

use crate::Error;
use crate::base::Base;
use crate::budget::Budget;

/// How long a base outlives its last clone, so that the next restore finds it resident.
const LINGER: Duration = Duration::from_secs(60);

/// All of a handler's bases. The methods that take a store must be called within the Tokio runtime,
/// because they start to renew a lease.
pub(crate) struct Bases {
    entries: Mutex<Vec<Entry>>,
    pub budget: Arc<Budget>,
}

struct Entry {
    /// The store's realm and the map's content hash. Pages are shared only among VMs that read them
    /// from the same store, with the same key.
    key: (String, ContentHash),
    inode: u64,
    base: Arc<Base>,
    /// A lease for each location of the map. Maps with equal content may be stored in different
    /// places, and each VM reads from its own.
    holds: HashMap<[u8; 16], Hold>,
    last_used: Instant,
}

impl Bases {
    pub fn new() -> Self {
        Self { entries: Mutex::default(), budget: Arc::new(Budget::unlimited()) }
    }

    pub fn has(&self, store: &Store, root: &MapRoot) -> bool {
        let key = (store.realm(), root.content());
        self.entries.lock().iter().any(|entry| entry.key == key)
    }

    /// Finds or creates the base for a new clone.
    pub fn open(&self, store: &Store, root: &MapRoot) -> Result<Arc<Base>, Error> {
        self.find_or_add(store, root, None, Base::create)
    }

    /// Finds the base whose `file` a running clone has mapped. If an earlier handler created the
    /// file, this handler takes it over.
    pub fn of_clone(&self, store: &Store, root: &MapRoot, file: &File) -> Result<Arc<Base>, Error> {
        self.find_or_add(store, root, Some(inode(file)?), |map, budget| {
            Base::inherit(file, map, budget)
        })
    }

    /// Frees the bases that no clone has used for a while.
    pub fn sweep(&self) {
        let is_stale = |entry: &mut Entry| {
            if Arc::strong_count(&entry.base) > 1 {
                entry.last_used = Instant::now();
            }
            entry.last_used.elapsed() > LINGER
        };
        // Freeing gigabytes takes a while, so it happens after the lock is released.
        let _stale: Vec<Entry> = self.entries.lock().extract_if(.., is_stale).collect();
        self.budget.enforce();
    }

    /// Removes and returns the leases of the bases that are not in use. The next clone of such a
    /// base takes a new lease.
    pub fn idle_holds(&self, is_in_use: impl Fn(&Arc<Base>) -> bool) -> Vec<Hold> {
        let mut entries = self.entries.lock();
        let idle = entries.iter_mut().filter(|entry| !is_in_use(&entry.base));
        idle.flat_map(|entry| std::mem::take(&mut entry.holds).into_values()).collect()
    }

    /// Finds a base by the inode that a clone has `mapped`, or else by its key. Adds the one from
    /// `make` if there is none, and makes sure that the map is leased.
    fn find_or_add(
        &self,
        store: &Store,
        root: &MapRoot,
        mapped: Option<u64>,
        make: impl FnOnce(MapReader, Arc<Budget>) -> Result<Arc<Base>, Error>,
    ) -> Result<Arc<Base>, Error> {
        let key = (store.realm(), root.content());
        let fits = |entry: &Entry| match mapped {
            Some(inode) => entry.inode == inode && entry.key.1 == key.1,
            None => entry.key == key,
        };
        let mut entries = self.entries.lock();
        let position = entries.iter().position(fits).unwrap_or(entries.len());
        if position == entries.len() {
            let base = make(MapReader::new(store.clone(), root.clone()), self.budget.clone())?;
            let (inode, holds) = (inode(base.file())?, HashMap::new());
            entries.push(Entry { key, inode, base, holds, last_used: Instant::now() });
        }
        let entry = &mut entries[position];
        entry.last_used = Instant::now();
        entry
            .holds
            .entry(root.location())
            .and_modify(|it| it.offer(store))
            .or_insert_with(|| store.hold([root]));
        Ok(entry.base.clone())
    }
}

fn inode(file: &File) -> Result<u64, Error> {
    Ok(file.metadata().map_err(Error::system("examine a base"))?.ino())
}
