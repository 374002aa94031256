//! A base: the host's copy of one page map (RAM or a disk), shared by all VMs that use that map. It
//! is a sparse memfd, which the handler fills with verified pages as they are needed.
//!
//! The bit masks in `LeafState` say which pages the base holds. The file cannot say so, because any
//! mapping that is not registered with userfaultfd, even a dying VMM's, turns a hole in the file
//! into a page of zeroes. Clones fault on such pages too, and a page is mapped into a clone only
//! after it is marked here.

mod file;

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Weak};

use futures::{StreamExt, TryStreamExt, stream};
use mvm_store::{ChunkId, ContentHash, LeafNo, LeafReader, MapReader, MapRoot, PAGE_SIZE};
use mvm_store::{LEAF_BYTES, PageNo, Progress, Store};
use mvm_wire::Fd;
use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;

use crate::Error;
use crate::budget::Budget;
use crate::masks::{bit, by_leaf, mask};

const PARALLEL_LEAVES: usize = 16;

type FetchLock = tokio::sync::Mutex<()>;

/// One page map's shared file, and the state of each of its leaves.
pub(crate) struct Base {
    file: File,
    /// The descriptor that clones get. It is read-only, so no clone can change what another reads.
    pub read_only: Fd,
    /// The content hash of the page map.
    pub content: ContentHash,
    map: MapReader,
    /// Whether the file came from an earlier handler, and so may hold good pages that are not
    /// marked.
    inherited: bool,
    leaves: Mutex<HashMap<LeafNo, LeafState>>,
    /// A lock for each chunk that is being fetched, so that clones that miss the same chunk share
    /// one fetch.
    fetches: Mutex<HashMap<(LeafNo, ChunkId), Weak<FetchLock>>>,
    /// Notified whenever a leaf's state changes.
    filled: Notify,
    own: Weak<Self>,
    budget: Arc<Budget>,
    /// Held exclusively to evict a leaf, and shared to write or map pages. Without it, a page could
    /// be mapped just after it was evicted.
    eviction_lock: RwLock<()>,
}

/// The state of one leaf of a base. Each mask has a bit for each page of the leaf.
#[derive(Clone, Copy, Default)]
pub(crate) struct LeafState {
    /// The pages that are in the file and match their hashes.
    pub verified: u128,
    /// The pages that the page map says are zero. What the file holds there does not matter.
    pub zero: u128,
    /// Whether the leaf's node has been read from the page map, so that `zero` is complete.
    is_open: bool,
    /// The pages that count against the memory budget. In an inherited file, these need not be
    /// verified.
    charged: u128,
    /// Whether the leaf was filled or faulted on since eviction last looked at it.
    is_referenced: bool,
    /// How often the leaf has been evicted. A change tells a VM's mapping that its pages are gone.
    pub evictions: u32,
}

impl LeafState {
    const ZERO: Self = Self {
        verified: 0,
        zero: u128::MAX,
        is_open: true,
        charged: 0,
        is_referenced: false,
        evictions: 0,
    };

    /// Whether the page can be mapped without a fetch.
    pub fn has(self, page: PageNo) -> bool {
        (self.verified | self.zero) & bit(page) != 0
    }
}

impl Base {
    /// Creates an empty base.
    pub fn create(map: MapReader, budget: Arc<Budget>) -> Result<Arc<Self>, Error> {
        let file = file::create(map.root()).map_err(Error::system("create a base"))?;
        Self::new(file, map, budget, false)
    }

    /// Takes over the base of a VM whose handler has died.
    pub fn inherit(
        read_only: &File,
        map: MapReader,
        budget: Arc<Budget>,
    ) -> Result<Arc<Self>, Error> {
        file::check(read_only, map.root()).map_err(Error::system("take over a base"))?;
        let take_over =
            || file::reopen(read_only, true).and_then(|it| Ok((file::occupied(&it)?, it)));
        let (occupied, file) = take_over().map_err(Error::system("take over a base"))?;
        let base = Self::new(file, map, budget, true)?;
        for (leaf, pages) in occupied.into_iter().flat_map(by_leaf) {
            base.update_leaf(leaf, |leaf_state| leaf_state.charged |= pages);
        }
        Ok(base)
    }

    fn new(
        file: File,
        map: MapReader,
        budget: Arc<Budget>,
        inherited: bool,
    ) -> Result<Arc<Self>, Error> {
        let read_only = Fd::new(file::reopen(&file, false).map_err(Error::system("open a base"))?);
        let (content, (leaves, fetches, filled, eviction_lock)) =
            (map.root().content(), Default::default());
        Ok(Arc::new_cyclic(|own| Self {
            file,
            read_only,
            content,
            map,
            inherited,
            leaves,
            fetches,
            filled,
            own: own.clone(),
            budget,
            eviction_lock,
        }))
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn root(&self) -> &MapRoot {
        self.map.root()
    }

    /// Returns a reader that fetches with one clone's credentials, and counts towards that clone's
    /// traffic. `root` must have this base's content, but may refer to other chunks.
    pub fn reader(&self, store: Store, root: MapRoot) -> MapReader {
        if root == *self.root() { self.map.through(store) } else { MapReader::new(store, root) }
    }

    /// The leaf's current state. This never waits for the store.
    pub fn leaf_state(&self, leaf: LeafNo) -> LeafState {
        if self.root().is_zero(leaf) {
            return LeafState::ZERO;
        }
        self.leaves.lock().get(&leaf).copied().unwrap_or_default()
    }

    /// Runs `work` with the leaf's state, and blocks eviction from this base meanwhile. `work` must
    /// not call this function again, since the lock is not reentrant.
    pub fn with_leaf_state<T>(&self, leaf: LeafNo, work: impl FnOnce(LeafState) -> T) -> T {
        let _no_eviction = self.eviction_lock.read();
        work(self.leaf_state(leaf))
    }

    /// Marks the leaf as recently used, which gives it a second chance at eviction.
    pub fn note_fault(&self, leaf: LeafNo) {
        self.leaves.lock().entry(leaf).and_modify(|leaf_state| leaf_state.is_referenced = true);
    }

    /// Evicts a leaf, and returns how many pages that freed. If the leaf was recently used, this
    /// only clears that mark and returns `None`.
    pub fn evict(&self, leaf: LeafNo) -> Option<u32> {
        if std::mem::take(&mut self.leaves.lock().entry(leaf).or_default().is_referenced) {
            return None;
        }
        let _exclusive = self.eviction_lock.write();
        let old = self.leaf_state(leaf);
        let new =
            LeafState { verified: 0, charged: 0, evictions: old.evictions.wrapping_add(1), ..old };
        let old = self.leaves.lock().insert(leaf, new).unwrap_or_default();
        file::punch(&self.file, leaf)
            .unwrap_or_else(|error| tracing::error!("cannot evict pages: {error}"));
        Some(old.charged.count_ones())
    }

    pub fn has(&self, page: PageNo) -> bool {
        self.leaf_state(page.leaf()).has(page)
    }

    /// Whether any of the leaf's `pages` still has to be fetched.
    pub fn lacks(&self, leaf: LeafNo, pages: u128) -> bool {
        let leaf_state = self.leaf_state(leaf);
        pages & !(leaf_state.verified | leaf_state.zero) != 0
    }

    /// Waits until `is_enough` is true. It is evaluated again whenever the base gains pages.
    pub async fn wait_until(&self, is_enough: impl Fn() -> bool) {
        loop {
            let filled = self.filled.notified();
            if is_enough() {
                return;
            }
            filled.await;
        }
    }

    /// Fetches `page` for a fault, along with the leaf's other pages in the same chunk.
    pub async fn load(&self, reader: &MapReader, page: PageNo) -> Result<(), Error> {
        let Some(leaf) = self.open_leaf(reader, page.leaf()).await? else { return Ok(()) };
        let Some((_, _, chunk)) = leaf.pages().find(|&(listed, ..)| listed == page) else {
            return Ok(());
        };
        let fetch = self.fetch_lock(page.leaf(), chunk);
        let _fetching = fetch.lock().await;
        self.fill(&leaf, |wanted| wanted == page).await
    }

    /// Fetches every page of the map. This takes no lock that a fault could queue behind.
    pub async fn load_all(
        self: &Arc<Self>,
        reader: &MapReader,
        progress: &Progress,
    ) -> Result<(), Error> {
        let load = |number| {
            let task = tokio::spawn(self.clone().load_some(reader.clone(), number, u128::MAX));
            async { task.await.map_err(mvm_store::Error::from)? }
        };
        let leaves: Vec<LeafNo> = self.root().leaves().collect();
        progress.expect(leaves.len() as u64 * LEAF_BYTES);
        let loads = stream::iter(leaves).map(load).buffer_unordered(PARALLEL_LEAVES);
        loads.map_ok(|()| progress.advance(LEAF_BYTES)).try_collect().await
    }

    /// Fetches the `wanted` pages of a leaf. This takes no lock that a fault could queue behind.
    pub async fn load_some(
        self: Arc<Self>,
        reader: MapReader,
        number: LeafNo,
        wanted: u128,
    ) -> Result<(), Error> {
        if !self.lacks(number, wanted) {
            return Ok(());
        }
        let Some(leaf) = self.open_leaf(&reader, number).await? else { return Ok(()) };
        self.fill(&leaf, |page| wanted & bit(page) != 0).await
    }

    /// Adds verified pages from a working set. They must lie in one leaf. If `bytes` is `None`, the
    /// pages are zero.
    pub fn install(&self, pages: Range<PageNo>, bytes: Option<&[u8]>) -> Result<(), Error> {
        let (leaf, new) = (pages.start.leaf(), mask(&pages));
        if pages.end.0 > self.root().pages() || !self.lacks(leaf, new) {
            return Ok(());
        }
        match bytes {
            Some(bytes) => self.put(leaf, |_| self.write(pages.start, bytes).map(|()| new)),
            None => {
                self.update_leaf(leaf, |leaf_state| leaf_state.zero |= new);
                Ok(())
            }
        }
    }

    /// Loads a leaf's node from the page map, or returns `None` if the whole leaf is zero. The
    /// first time, this marks the leaf's zero pages, and the pages of an inherited file that match
    /// their hashes.
    async fn open_leaf(
        &self,
        reader: &MapReader,
        number: LeafNo,
    ) -> Result<Option<LeafReader>, Error> {
        let Some(leaf) = reader.leaf(number).await? else { return Ok(None) };
        if !self.leaf_state(number).is_open {
            self.put(number, |_| {
                let zero = leaf.pages().fold(u128::MAX, |zero, (page, ..)| zero & !bit(page));
                let held = leaf
                    .pages()
                    .filter(|&(page, hash, _)| self.inherited && self.file_matches(page, hash));
                let held = held.fold(0, |held, (page, ..)| held | bit(page));
                self.update_leaf(number, |leaf_state| {
                    (leaf_state.zero, leaf_state.verified, leaf_state.is_open) =
                        (zero, leaf_state.verified | held, true)
                });
                Ok(held)
            })?;
        }
        Ok(Some(leaf))
    }

    /// Whether the file's bytes at `page` match `hash`.
    fn file_matches(&self, page: PageNo, hash: ContentHash) -> bool {
        let mut bytes = [0; PAGE_SIZE];
        self.file.read_exact_at(&mut bytes, page.byte_offset()).is_ok()
            && ContentHash::of(&bytes) == hash
    }

    /// Fetches the wanted pages that the base lacks, and writes them to the file.
    async fn fill(&self, leaf: &LeafReader, wanted: impl Fn(PageNo) -> bool) -> Result<(), Error> {
        let leaf_state = self.leaf_state(leaf.number());
        let pages = leaf.read(|page| wanted(page) && !leaf_state.has(page)).await?;
        self.put(leaf.number(), |leaf_state| {
            let mut new = pages.iter().filter(|(page, _)| !leaf_state.has(*page));
            new.try_fold(0, |written, (page, bytes)| {
                self.write(*page, bytes).map(|()| written | bit(*page))
            })
        })
    }

    /// Runs `write`, marks the pages that it returns as verified, and then evicts leaves if the
    /// bases are over their budget.
    fn put(
        &self,
        leaf: LeafNo,
        write: impl FnOnce(LeafState) -> Result<u128, Error>,
    ) -> Result<(), Error> {
        self.with_leaf_state(leaf, |leaf_state| {
            let new = write(leaf_state)?;
            self.update_leaf(leaf, |it| {
                (it.verified, it.charged, it.is_referenced) =
                    (it.verified | new, it.charged | new, true)
            });
            Ok::<_, Error>(())
        })?;
        self.budget.enforce();
        Ok(())
    }

    /// Writes pages to the file. Two tasks may race here, which is harmless because they write the
    /// same bytes.
    fn write(&self, first: PageNo, bytes: &[u8]) -> Result<(), Error> {
        self.file.write_all_at(bytes, first.byte_offset()).map_err(Error::system("write to a base"))
    }

    /// Changes a leaf's state, charges the budget for new pages, and wakes the tasks that wait for
    /// pages.
    fn update_leaf(&self, leaf: LeafNo, change: impl FnOnce(&mut LeafState)) {
        let mut leaves = self.leaves.lock();
        let leaf_state = leaves.entry(leaf).or_default();
        let before = leaf_state.charged;
        change(leaf_state);
        let added = (leaf_state.charged & !before).count_ones();
        self.budget.charge(added, (before == 0 && added > 0).then(|| (self.own.clone(), leaf)));
        drop(leaves);
        self.filled.notify_waiters();
    }

    fn fetch_lock(&self, leaf: LeafNo, chunk: ChunkId) -> Arc<FetchLock> {
        let mut fetches = self.fetches.lock();
        fetches.retain(|_, lock| lock.strong_count() > 0);
        let slot = fetches.entry((leaf, chunk)).or_default();
        let lock = slot.upgrade().unwrap_or_default();
        *slot = Arc::downgrade(&lock);
        lock
    }
}

impl Drop for Base {
    fn drop(&mut self) {
        self.budget.refund(
            self.leaves.get_mut().values().map(|it| u64::from(it.charged.count_ones())).sum(),
        );
    }
}
