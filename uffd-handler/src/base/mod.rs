//! One page map on this host, be it RAM or a disk, shared by all the VMs that use it.
//!
//! The masks here say what the base holds; the file does not. Any mapping that is not registered
//! with userfaultfd, even a dying VMM's, turns a hole in the file into a page of zeroes. Clones
//! fault on those too, and a page is only ever mapped into one after it is marked here.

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

pub(crate) struct Base {
    file: File,
    /// The descriptor that clones get, through which none can change what another reads.
    pub read_only: Fd,
    pub content: ContentHash,
    map: MapReader,
    /// The file came from an earlier handler, so it may hold good pages that are not marked.
    inherited: bool,
    leaves: Mutex<HashMap<LeafNo, Known>>,
    /// Makes clones that miss the same chunk share one fetch.
    fetches: Mutex<HashMap<(LeafNo, ChunkId), Weak<FetchLock>>>,
    filled: Notify,
    own: Weak<Self>,
    budget: Arc<Budget>,
    /// Held exclusively to evict. Without it, a page could be mapped whose mark has just gone.
    steady: RwLock<()>,
}

/// What is known of one leaf, with a bit for each page.
#[derive(Clone, Copy, Default)]
pub(crate) struct Known {
    /// In the file, and matching its hash.
    pub verified: u128,
    /// Zero by the page map. What the file holds there does not matter.
    pub zero: u128,
    /// The leaf itself was read, so `zero` is complete.
    is_open: bool,
    /// What the budget was charged for. In an inherited file, it need not be verified.
    charged: u128,
    /// It was filled or faulted on since the budget last came by.
    is_wanted: bool,
    pub evictions: u32,
}

impl Known {
    const ZERO: Self = Self {
        verified: 0,
        zero: u128::MAX,
        is_open: true,
        charged: 0,
        is_wanted: false,
        evictions: 0,
    };

    pub fn has(self, page: PageNo) -> bool {
        (self.verified | self.zero) & bit(page) != 0
    }
}

impl Base {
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
            base.note(leaf, |known| known.charged |= pages);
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
        let (content, (leaves, fetches, filled, steady)) =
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
            steady,
        }))
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn root(&self) -> &MapRoot {
        self.map.root()
    }

    /// A reader for one clone, with that clone's credentials and counters. `root` has this base's
    /// content, though its chunks may be others.
    pub fn reader(&self, store: Store, root: MapRoot) -> MapReader {
        if root == *self.root() { self.map.through(store) } else { MapReader::new(store, root) }
    }

    /// Never waits for the store.
    pub fn known(&self, leaf: LeafNo) -> Known {
        if self.root().is_zero(leaf) {
            return Known::ZERO;
        }
        self.leaves.lock().get(&leaf).copied().unwrap_or_default()
    }

    /// Nothing of the base is evicted while `work` runs. It must not call this again.
    pub fn with_known<T>(&self, leaf: LeafNo, work: impl FnOnce(Known) -> T) -> T {
        let _steady = self.steady.read();
        work(self.known(leaf))
    }

    pub fn note_fault(&self, leaf: LeafNo) {
        self.leaves.lock().entry(leaf).and_modify(|known| known.is_wanted = true);
    }

    /// Returns how many pages that has freed, or `None` if the leaf stays for another round.
    pub fn evict(&self, leaf: LeafNo) -> Option<u32> {
        if std::mem::take(&mut self.leaves.lock().entry(leaf).or_default().is_wanted) {
            return None;
        }
        let _alone = self.steady.write();
        let old = self.known(leaf);
        let new =
            Known { verified: 0, charged: 0, evictions: old.evictions.wrapping_add(1), ..old };
        let old = self.leaves.lock().insert(leaf, new).unwrap_or_default();
        file::punch(&self.file, leaf)
            .unwrap_or_else(|error| tracing::error!("cannot evict pages: {error}"));
        Some(old.charged.count_ones())
    }

    pub fn has(&self, page: PageNo) -> bool {
        self.known(page.leaf()).has(page)
    }

    pub fn lacks(&self, leaf: LeafNo, pages: u128) -> bool {
        let known = self.known(leaf);
        pages & !(known.verified | known.zero) != 0
    }

    /// Looks again each time that someone has made pages known.
    pub async fn wait_until(&self, is_enough: impl Fn() -> bool) {
        loop {
            let filled = self.filled.notified();
            if is_enough() {
                return;
            }
            filled.await;
        }
    }

    /// Makes `page` known, along with the others of its chunk.
    pub async fn load(&self, reader: &MapReader, page: PageNo) -> Result<(), Error> {
        let Some(leaf) = self.open_leaf(reader, page.leaf()).await? else { return Ok(()) };
        let Some((_, _, chunk)) = leaf.pages().find(|&(listed, ..)| listed == page) else {
            return Ok(());
        };
        let fetch = self.fetch_lock(page.leaf(), chunk);
        let _turn = fetch.lock().await;
        self.fill(&leaf, |wanted| wanted == page).await
    }

    /// Makes every page known. It takes no lock that a demand fault could queue behind.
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

    /// Makes the `wanted` pages of a leaf known, likewise.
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

    /// Takes verified pages of one leaf from a working set. Without `bytes`, they are zero.
    pub fn install(&self, pages: Range<PageNo>, bytes: Option<&[u8]>) -> Result<(), Error> {
        let (leaf, new) = (pages.start.leaf(), mask(&pages));
        if pages.end.0 > self.root().pages() || !self.lacks(leaf, new) {
            return Ok(());
        }
        match bytes {
            Some(bytes) => self.put(leaf, |_| self.write(pages.start, bytes).map(|()| new)),
            None => {
                self.note(leaf, |known| known.zero |= new);
                Ok(())
            }
        }
    }

    /// Loads a leaf of the page map, and notes what that alone shows.
    async fn open_leaf(
        &self,
        reader: &MapReader,
        number: LeafNo,
    ) -> Result<Option<LeafReader>, Error> {
        let Some(leaf) = reader.leaf(number).await? else { return Ok(None) };
        if !self.known(number).is_open {
            self.put(number, |_| {
                let zero = leaf.pages().fold(u128::MAX, |zero, (page, ..)| zero & !bit(page));
                let held = leaf
                    .pages()
                    .filter(|&(page, hash, _)| self.inherited && self.holds(page, hash));
                let held = held.fold(0, |held, (page, ..)| held | bit(page));
                self.note(number, |known| {
                    (known.zero, known.verified, known.is_open) =
                        (zero, known.verified | held, true)
                });
                Ok(held)
            })?;
        }
        Ok(Some(leaf))
    }

    fn holds(&self, page: PageNo, hash: ContentHash) -> bool {
        let mut bytes = [0; PAGE_SIZE];
        self.file.read_exact_at(&mut bytes, page.byte_offset()).is_ok()
            && ContentHash::of(&bytes) == hash
    }

    async fn fill(&self, leaf: &LeafReader, wanted: impl Fn(PageNo) -> bool) -> Result<(), Error> {
        let known = self.known(leaf.number());
        let pages = leaf.read(|page| wanted(page) && !known.has(page)).await?;
        self.put(leaf.number(), |known| {
            let mut new = pages.iter().filter(|(page, _)| !known.has(*page));
            new.try_fold(0, |written, (page, bytes)| {
                self.write(*page, bytes).map(|()| written | bit(*page))
            })
        })
    }

    /// Marks the pages that `write` has put into the file, and makes room for them.
    fn put(
        &self,
        leaf: LeafNo,
        write: impl FnOnce(Known) -> Result<u128, Error>,
    ) -> Result<(), Error> {
        self.with_known(leaf, |known| {
            let new = write(known)?;
            self.note(leaf, |it| {
                (it.verified, it.charged, it.is_wanted) =
                    (it.verified | new, it.charged | new, true)
            });
            Ok::<_, Error>(())
        })?;
        self.budget.enforce();
        Ok(())
    }

    /// If another task gets here too, it writes the same bytes.
    fn write(&self, first: PageNo, bytes: &[u8]) -> Result<(), Error> {
        self.file.write_all_at(bytes, first.byte_offset()).map_err(Error::system("write to a base"))
    }

    fn note(&self, leaf: LeafNo, change: impl FnOnce(&mut Known)) {
        let mut leaves = self.leaves.lock();
        let known = leaves.entry(leaf).or_default();
        let before = known.charged;
        change(known);
        let added = (known.charged & !before).count_ones();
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
