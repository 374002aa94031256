//! One page map on this host, be it RAM or a disk, shared by all the VMs that use it.
//!
//! The masks here say what the base holds; the file does not. Any mapping that is not registered
//! with userfaultfd, even a dying VMM's, turns a hole in the file into a page of zeroes. Clones
//! fault on those too, and a page is only ever mapped into one after it is marked here.

use std::collections::HashMap;
use std::fs::{File, OpenOptions, Permissions};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::sync::{Arc, Weak};

use futures::{StreamExt, TryStreamExt, stream};
use mvm_store::{ChunkId, ContentHash, LeafNo, LeafReader, MapReader, MapRoot, PAGE_SIZE};
use mvm_store::{LEAF_BYTES, PageNo, Progress, Store};
use mvm_wire::Fd;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::Error;
use crate::masks::{bit, mask};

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
}

impl Known {
    const ZERO: Self = Self { verified: 0, zero: u128::MAX, is_open: true };

    pub fn has(self, page: PageNo) -> bool {
        (self.verified | self.zero) & bit(page) != 0
    }
}

impl Base {
    pub fn create(map: MapReader) -> Result<Self, Error> {
        let create = || -> io::Result<File> {
            let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
            let file = File::from(memfd_create("mvm-base", flags)?);
            file.set_len(map.root().bytes())?;
            file.set_permissions(Permissions::from_mode(0o600))?;
            let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
            fcntl(&file, FcntlArg::F_ADD_SEALS(seals))?;
            Ok(file)
        };
        Self::new(create().map_err(Error::system("create a base"))?, map, false)
    }

    /// Takes over the base of a VM whose handler has died.
    pub fn inherit(read_only: &File, map: MapReader) -> Result<Self, Error> {
        let file = reopen(read_only, true).map_err(Error::system("take over a base"))?;
        Self::new(file, map, true)
    }

    fn new(file: File, map: MapReader, inherited: bool) -> Result<Self, Error> {
        let read_only = Fd::new(reopen(&file, false).map_err(Error::system("open a base"))?);
        let (content, (leaves, fetches, filled)) = (map.root().content(), Default::default());
        Ok(Self { file, read_only, content, map, inherited, leaves, fetches, filled })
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

    pub fn has(&self, page: PageNo) -> bool {
        self.known(page.leaf()).has(page)
    }

    pub fn lacks(&self, leaf: LeafNo, pages: u128) -> bool {
        let known = self.known(leaf);
        pages & !(known.verified | known.zero) != 0
    }

    /// Returns once someone has made `page` known.
    pub async fn wait_for(&self, page: PageNo) {
        loop {
            let filled = self.filled.notified();
            if self.has(page) {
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
            Some(bytes) => {
                self.write(pages.start, bytes)?;
                self.note(leaf, |known| known.verified |= new);
            }
            None => self.note(leaf, |known| known.zero |= new),
        }
        Ok(())
    }

    /// Loads a leaf of the page map, and notes what that alone shows.
    async fn open_leaf(
        &self,
        reader: &MapReader,
        number: LeafNo,
    ) -> Result<Option<LeafReader>, Error> {
        let Some(leaf) = reader.leaf(number).await? else { return Ok(None) };
        if !self.known(number).is_open {
            let mut known = Known::ZERO;
            for (page, hash, _) in leaf.pages() {
                known.zero &= !bit(page);
                if self.inherited && self.holds(page, hash) {
                    known.verified |= bit(page);
                }
            }
            self.note(number, |old| {
                *old = Known { verified: old.verified | known.verified, ..known }
            });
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
        let mut written = 0;
        for (page, bytes) in leaf.read(|page| wanted(page) && !known.has(page)).await? {
            if !known.has(page) {
                self.write(page, &bytes)?;
                written |= bit(page);
            }
        }
        self.note(leaf.number(), |known| known.verified |= written);
        Ok(())
    }

    /// If another task gets here too, it writes the same bytes.
    fn write(&self, first: PageNo, bytes: &[u8]) -> Result<(), Error> {
        self.file.write_all_at(bytes, first.byte_offset()).map_err(Error::system("write to a base"))
    }

    fn note(&self, leaf: LeafNo, change: impl FnOnce(&mut Known)) {
        change(self.leaves.lock().entry(leaf).or_default());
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

/// Opens the same file anew. A duplicate would share the old descriptor's access mode.
fn reopen(file: &File, writable: bool) -> io::Result<File> {
    OpenOptions::new()
        .read(true)
        .write(writable)
        .open(format!("/proc/self/fd/{}", file.as_raw_fd()))
}
