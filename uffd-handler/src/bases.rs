//! The bases that this handler holds, one for each page map in use.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mvm_store::{ContentHash, MapReader, MapRoot, Store};
use parking_lot::Mutex;

use crate::Error;
use crate::base::Base;

/// How long a base outlives its last clone, so that the next restore finds it resident.
const LINGER: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Bases(Mutex<Vec<Entry>>);

struct Entry {
    /// Pages are shared only among those who read them from the same store.
    key: (String, ContentHash),
    inode: u64,
    base: Arc<Base>,
    last_used: Instant,
}

impl Bases {
    /// The base for a new clone.
    pub fn open(&self, store: &Store, root: &MapRoot) -> Result<Arc<Base>, Error> {
        self.find_or_add(store, root, None, Base::create)
    }

    /// The base that a clone has mapped.
    pub fn of_clone(&self, store: &Store, root: &MapRoot, file: &File) -> Result<Arc<Base>, Error> {
        self.find_or_add(store, root, Some(inode(file)?), |map| Base::inherit(file, map))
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
        let _stale: Vec<Entry> = self.0.lock().extract_if(.., is_stale).collect();
    }

    fn find_or_add(
        &self,
        store: &Store,
        root: &MapRoot,
        mapped: Option<u64>,
        make: impl FnOnce(MapReader) -> Result<Base, Error>,
    ) -> Result<Arc<Base>, Error> {
        let key = (store.identity(), root.content());
        let fits = |entry: &&mut Entry| match mapped {
            Some(inode) => entry.inode == inode && entry.key.1 == key.1,
            None => entry.key == key,
        };
        let mut entries = self.0.lock();
        if let Some(entry) = entries.iter_mut().find(fits) {
            entry.last_used = Instant::now();
            return Ok(entry.base.clone());
        }
        let base = Arc::new(make(MapReader::new(store.clone(), root.clone()))?);
        let inode = inode(base.file())?;
        entries.push(Entry { key, inode, base: base.clone(), last_used: Instant::now() });
        Ok(base)
    }
}

fn inode(file: &File) -> Result<u64, Error> {
    Ok(file.metadata().map_err(Error::system("examine a base"))?.ino())
}
