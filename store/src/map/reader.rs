//! Reads a map from the top down, loading only the nodes on the way to a page.

use std::collections::HashMap;
use std::iter;
use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::{OnceCell, Semaphore};

use super::node::{Leaf, Node, NodeRef, PageRef, Section};
use super::{LEAF_PAGES, LeafNo, MapRoot, PageNo};
use crate::chunk::{Chunk, ChunkRef};
use crate::error::Flaw;
use crate::locations::{PackUse, Part, Table};
use crate::pack::Location;
use crate::read::Chunks;
use crate::store::{IfExpired, PARALLEL_READS};
use crate::{ChunkId, ContentHash, Error, Result, Store, key};

/// How many chunks a bulk read holds at once: 16 MiB, and as much again decoded. A count of leaves
/// would not bound the memory, because after deduplication each page of a leaf may lie in another
/// chunk.
const CHUNKS_IN_FLIGHT: usize = 2 * LEAF_PAGES as usize;

/// Reads and verifies the pages of one map. Clones of a reader share the nodes that any of them has
/// loaded.
#[derive(Clone)]
pub struct MapReader {
    store: Store,
    loaded: Arc<Loaded>,
}

struct Loaded {
    root: MapRoot,
    sections: Vec<OnceCell<LoadedSection>>,
    table: Mutex<Arc<Table>>,
}

struct LoadedSection {
    node: Section,
    leaves: Vec<OnceCell<Arc<Leaf>>>,
}

impl LoadedSection {
    fn new(node: Section) -> Self {
        Self { leaves: cells(node.leaves.len()), node }
    }
}

/// A chunk's position under its section, which is also its position in the location table.
#[derive(Clone, Copy)]
enum ChunkPosition {
    Section,
    Leaf(usize),
    Data { leaf: usize, chunk: usize },
}

impl ChunkPosition {
    fn in_part(self, part: &Part) -> Option<Location> {
        match self {
            Self::Section => Some(part.section),
            Self::Leaf(leaf) => Some(part.leaves.get(leaf)?.leaf),
            Self::Data { leaf, chunk } => part.leaves.get(leaf)?.chunks.get(chunk).copied(),
        }
    }
}

impl MapReader {
    pub fn new(store: Store, root: MapRoot) -> Self {
        let count = root.tree.sections.len();
        let table = Mutex::new(Arc::new(Table::new(root.table, count)));
        Self { store, loaded: Arc::new(Loaded { root, sections: cells(count), table }) }
    }

    /// A reader that shares this one's nodes, and fetches through another handle on its store.
    pub fn through(&self, store: Store) -> Self {
        Self { store, loaded: self.loaded.clone() }
    }

    /// A reader that shares what this one has loaded of the location table, but none of its nodes.
    pub(crate) fn with_same_table(&self, store: Store) -> Self {
        let (root, table) = (self.root().clone(), Mutex::new(self.loaded.table.lock().clone()));
        let sections = cells(self.section_count());
        Self { store, loaded: Arc::new(Loaded { root, sections, table }) }
    }

    pub fn root(&self) -> &MapRoot {
        &self.loaded.root
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Loads a leaf, or returns `None` if the leaf is all zero.
    pub async fn leaf(&self, number: LeafNo) -> Result<Option<LeafReader>> {
        let Some((section, rank)) = self.root().tree.find_leaf(number) else {
            return Ok(None);
        };
        let load = async || Ok::<_, Error>(self.load_leaves(section, &[rank]).await?.remove(0));
        let leaf = self.section(section).await?.leaves[rank].get_or_try_init(load).await?;
        Ok(Some(LeafReader { map: self.clone(), number, section, rank, leaf: leaf.clone() }))
    }

    /// Loads those of `numbers` that the reader lacks, in few requests. They must be in ascending
    /// order.
    pub(super) async fn preload(&self, numbers: Vec<LeafNo>) -> Result<()> {
        let places: Vec<_> =
            numbers.into_iter().filter_map(|it| self.root().tree.find_leaf(it)).collect();
        for group in places.chunk_by(|(one, _), (next, _)| one == next) {
            let (section, cells) = (group[0].0, &self.section(group[0].0).await?.leaves);
            let ranks = group.iter().map(|&(_, rank)| rank);
            let missing: Vec<usize> = ranks.filter(|&rank| !cells[rank].initialized()).collect();
            for (&rank, leaf) in iter::zip(&missing, self.load_leaves(section, &missing).await?) {
                // If another task has loaded the leaf meanwhile, it is the same.
                let _ = cells[rank].set(leaf);
            }
        }
        Ok(())
    }

    /// Keeps leaves that another reader of the same map has loaded, and their sections.
    pub(super) fn keep_nodes(&self, leaves: &[LeafReader]) {
        for LeafReader { map, section, rank, leaf, .. } in leaves {
            let own = &self.loaded.sections[*section];
            if let (None, Some(other)) = (own.get(), map.loaded.sections[*section].get()) {
                let _ = own.set(LoadedSection::new(other.node.clone()));
            }
            if let Some(own) = own.get() {
                let _ = own.leaves[*rank].set(leaf.clone());
            }
        }
    }

    /// Loads the leaves of a section that `wanted` picks, in few requests. The reader does not
    /// cache them.
    pub(crate) async fn scan_section(
        &self,
        section: usize,
        mut wanted: impl FnMut(LeafNo, ContentHash) -> bool,
    ) -> Result<Vec<LeafReader>> {
        let (ranks, numbers): (Vec<usize>, Vec<LeafNo>) = iter::zip(
            self.root().tree.sections[section].leaf_numbers().enumerate(),
            self.leaf_refs(section).await?,
        )
        .filter_map(|((rank, number), node)| wanted(number, node.content).then_some((rank, number)))
        .unzip();
        let leaves = self.load_leaves(section, &ranks).await?;
        let reader =
            |((rank, number), leaf)| LeafReader { map: self.clone(), number, section, rank, leaf };
        Ok(iter::zip(ranks, numbers).zip(leaves).map(reader).collect())
    }

    pub(crate) fn section_count(&self) -> usize {
        self.loaded.sections.len()
    }

    /// How many leaves of a section are not all zero.
    pub(super) fn leaf_count(&self, section: usize) -> u64 {
        self.root().tree.sections[section].leaf_numbers().count() as u64
    }

    pub(super) async fn leaf_refs(&self, section: usize) -> Result<&[NodeRef]> {
        Ok(&self.section(section).await?.node.leaves)
    }

    /// The locations under a section, one entry for each of its leaves.
    pub(crate) async fn part(&self, section: usize) -> Result<Arc<Part>> {
        match self.part_through(&self.store, section).await {
            // A compaction may have rewritten the table since its header was read.
            Err(error) if error.is_damage() => self.reload(),
            other => return other,
        }
        self.part_through(&self.store, section).await
    }

    /// Drops the cached location table, so that it is read again when it is next needed.
    pub(crate) fn reload(&self) {
        *self.loaded.table.lock() = Arc::new(Table::new(self.root().table, self.section_count()));
    }

    async fn part_through(&self, store: &Store, section: usize) -> Result<Arc<Part>> {
        let table = self.loaded.table.lock().clone();
        let part = table.part(store, section).await?;
        if part.leaves.len() != self.root().tree.sections[section].leaves.count_ones() as usize {
            return Err(self.table_mismatch());
        }
        Ok(part)
    }

    /// Checks that the packs of this map exist and are long enough, without reading them.
    pub async fn check_packs(&self) -> Result<()> {
        self.store.check_packs(&self.pack_use().await?).await
    }

    /// Checks that the map's location table exists, which also shows that its store is there.
    pub async fn check_store(&self) -> Result<()> {
        self.store.check_length(key::table(self.root().table), 1).await
    }

    /// The packs that hold this map, from its location table alone.
    pub(crate) async fn pack_use(&self) -> Result<PackUse> {
        let parts: Vec<_> = (0..self.section_count()).map(|section| self.part(section)).collect();
        let add = async |mut used: PackUse, part: Arc<Part>| {
            used.add(part.locations());
            Ok(used)
        };
        stream::iter(parts).buffer_unordered(PARALLEL_READS).try_fold(PackUse::default(), add).await
    }

    async fn section(&self, section: usize) -> Result<&LoadedSection> {
        let load = async || {
            let reference = self.root().tree.sections[section];
            let chunks =
                self.chunks(section, &[(ChunkPosition::Section, reference.node.chunk.id)]).await?;
            let node: Section = self.decode(&chunks, reference.node)?;
            if node.leaves.len() != reference.leaves.count_ones() as usize {
                return Err(self.malformed(Flaw::new("a section has the wrong number of leaves")));
            }
            Ok(LoadedSection::new(node))
        };
        self.loaded.sections[section].get_or_try_init(load).await
    }

    async fn load_leaves(&self, section: usize, ranks: &[usize]) -> Result<Vec<Arc<Leaf>>> {
        let refs = self.leaf_refs(section).await?;
        let wanted: Vec<_> =
            ranks.iter().map(|&n| (ChunkPosition::Leaf(n), refs[n].chunk.id)).collect();
        let chunks = self.chunks(section, &wanted).await?;
        ranks.iter().map(|&rank| self.decode(&chunks, refs[rank]).map(Arc::new)).collect()
    }

    fn decode<N: Node>(&self, chunks: &Chunks, node: NodeRef) -> Result<N> {
        N::decode(&chunks[&node.chunk.id], node).map_err(|flaw| self.malformed(flaw))
    }

    /// Gets every chunk in `wanted`. The table is only read for those that are not cached.
    async fn chunks(&self, section: usize, wanted: &[(ChunkPosition, ChunkId)]) -> Result<Chunks> {
        let places: &HashMap<ChunkId, ChunkPosition> =
            &wanted.iter().map(|&(at, id)| (id, at)).collect();
        let fetch = |ids: Vec<ChunkId>| async move {
            let wanted: Vec<_> = ids.into_iter().map(|id| (places[&id], id)).collect();
            let mut fetched = self.fetch(&self.store, section, &wanted).await;
            // The chunks may have been moved since the table was read. Only if a fresh table still
            // leads to an expired pack has a collector gone wrong, and then the pack is read and an
            // alarm is raised.
            if fetched.as_ref().is_err_and(Error::is_damage) {
                self.reload();
                fetched = self.fetch(&self.store, section, &wanted).await;
            }
            if let Err(Error::Expired { .. } | Error::Missing { .. }) = fetched {
                self.reload();
                fetched = self
                    .fetch(&self.store.on_expiry(IfExpired::ReadAndRaiseAlarm), section, &wanted)
                    .await;
            }
            fetched
        };
        self.store.chunks(places.keys().copied().collect(), fetch).await
    }

    async fn fetch(
        &self,
        store: &Store,
        section: usize,
        wanted: &[(ChunkPosition, ChunkId)],
    ) -> Result<Vec<Chunk>> {
        let part = self.part_through(store, section).await?;
        let located = wanted.iter().map(|&(place, id)| Some((place.in_part(&part)?, id)));
        let located = located.collect::<Option<_>>().ok_or_else(|| self.table_mismatch())?;
        store.read_chunks(located).await
    }

    pub(super) fn table_mismatch(&self) -> Error {
        self.store.damage_in(&key::table(self.root().table))(Flaw::new(
            "it does not fit its page map",
        ))
    }

    /// The error for bytes that match their hash but make no sense. Their writer is at fault, and
    /// no one object is.
    fn malformed(&self, flaw: Flaw) -> Error {
        let object = format!("map {:.12} in {}", self.root().content(), self.store.config().url);
        Error::Damaged { object, flaw }
    }
}

fn cells<T>(count: usize) -> Vec<OnceCell<T>> {
    iter::repeat_with(OnceCell::new).take(count).collect()
}

/// Reads the pages of one leaf that are not zero.
#[derive(Clone)]
pub struct LeafReader {
    map: MapReader,
    number: LeafNo,
    section: usize,
    /// The leaf's position among its section's leaves that are not zero.
    pub(super) rank: usize,
    pub(super) leaf: Arc<Leaf>,
}

impl LeafReader {
    pub fn number(&self) -> LeafNo {
        self.number
    }

    /// Each page with its hash, and the chunk that holds it.
    pub fn pages(&self) -> impl Iterator<Item = (PageNo, ContentHash, ChunkId)> {
        self.leaf
            .pages
            .iter()
            .map(|page| (self.number.page(page.index), page.hash, self.chunk(page).id))
    }

    /// Fetches the chunks that hold a wanted page. Returns, verified and in order, all the
    /// pages of this leaf that lie in those chunks.
    pub async fn read(&self, wanted: impl Fn(PageNo) -> bool) -> Result<Vec<(PageNo, Bytes)>> {
        let pages = self.leaf.pages.iter().filter(|page| wanted(self.number.page(page.index)));
        let place =
            |page: &PageRef| ChunkPosition::Data { leaf: self.rank, chunk: page.chunk.into() };
        let wanted: Vec<_> = pages.map(|page| (place(page), self.chunk(page).id)).collect();
        let chunks = self.map.chunks(self.section, &wanted).await?;
        self.unpack(&chunks).map_err(|flaw| self.map.malformed(flaw))
    }

    /// Reads and verifies every page of some leaves, in parallel, and keeps none.
    pub(crate) async fn read_all(leaves: Vec<Self>) -> Result<()> {
        let room = &Semaphore::new(CHUNKS_IN_FLIGHT);
        let reads = stream::iter(leaves).map(|leaf| async move {
            let chunks = u32::try_from(leaf.leaf.chunks.len()).unwrap_or(LEAF_PAGES);
            let _share = room.acquire_many(chunks).await;
            tokio::spawn(async move { leaf.read(|_| true).await.map(drop) }).await?
        });
        reads.buffer_unordered(PARALLEL_READS).try_collect().await
    }

    /// The location table's part for the leaf's section, checked against the leaf.
    pub(super) async fn part(&self) -> Result<Arc<Part>> {
        let part = self.map.part(self.section).await?;
        if part.leaves[self.rank].chunks.len() != self.leaf.chunks.len() {
            return Err(self.map.table_mismatch());
        }
        Ok(part)
    }

    /// Decodes `chunks`, and verifies the leaf's pages in them against their hashes.
    fn unpack(&self, chunks: &Chunks) -> Result<Vec<(PageNo, Bytes)>, Flaw> {
        let decode =
            |it: &ChunkRef| chunks.get(&it.id).map(|chunk| chunk.decode(it.key)).transpose();
        let plain = self.leaf.chunks.iter().map(decode).collect::<Result<Vec<_>, Flaw>>()?;
        let mismatch = || Flaw::new("a page does not match its hash");
        let (mut pages, mut contents, mut hashes) = (Vec::new(), Vec::new(), Vec::new());
        for page in &self.leaf.pages {
            if let Some(chunk) = &plain[usize::from(page.chunk)] {
                let bytes = chunk.as_chunks().0.get(usize::from(page.slot)).ok_or_else(mismatch)?;
                contents.push(bytes);
                hashes.push(page.hash);
                pages.push((self.number.page(page.index), chunk.slice_ref(bytes)));
            }
        }
        if ContentHash::of_pages(&contents) != hashes {
            return Err(mismatch());
        }
        Ok(pages)
    }

    fn chunk(&self, page: &PageRef) -> ChunkRef {
        self.leaf.chunks[usize::from(page.chunk)]
    }
}
