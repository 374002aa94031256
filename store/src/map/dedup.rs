//! A writer's deduplication index: the pages, nodes and chunks that it knows to be stored already.
//! There is no global index, so a writer fills its own from a few related maps.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use foldhash::fast::RandomState;

use super::node::NodeRef;
use super::{LEAF_PAGES, LeafReader, MapReader, ReuseVerifier};
use crate::chunk::ChunkRef;
use crate::error::unless_damaged;
use crate::id::{Salt, TableId};
use crate::lease::Lease;
use crate::locations::{LeafLocations, PackUse, Part};
use crate::pack::{self, Location};
use crate::read::run_concurrently;
use crate::{ChunkId, ContentHash, Header, NONCE_MAP, Namespace, Result, Store, key};

/// The most pages in the index: 14 GiB of distinct pages, in a hash table of 200 MiB. Later pages
/// are still stored, but not indexed.
const MAX_PAGES: usize = 7 << 19;
/// How many of an image's own new pages are indexed: 896 MiB, in a table of 12 MiB. Disks repeat
/// themselves less than RAM does, and an import's memory must not grow with the size of its source.
const MAX_NEW_IMAGE_PAGES: usize = 7 << 15;

/// How many encrypted images a new image looks for its chunks in.
const MAX_ENCRYPTED_RELATIVES: usize = 4;

/// A chunk's reference and location. A new chunk gets them when it is packed, which is before any
/// leaf that refers to it is assembled.
pub(super) type ChunkCell = Arc<OnceLock<(ChunkRef, Location)>>;

/// A node's content hash, and the locations of its children. Two nodes that agree in both are
/// interchangeable, even if their encryption keys differ.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct NodeKey(ContentHash, Vec<Location>);

impl NodeKey {
    pub fn of_leaf(content: ContentHash, chunks: &[Location]) -> Self {
        Self(content, chunks.to_vec())
    }

    pub fn of_section(content: ContentHash, leaves: &[LeafLocations]) -> Self {
        Self(content, leaves.iter().map(|at| at.leaf).collect())
    }
}

/// The stored leaves and sections that can be reused.
#[derive(Default)]
pub(super) struct Nodes(pub HashMap<NodeKey, (NodeRef, Location)>);

impl Nodes {
    pub fn learn_section(&mut self, section: NodeRef, leaves: &[NodeRef], part: &Part) {
        self.0.insert(NodeKey::of_section(section.content, &part.leaves), (section, part.section));
        for (&leaf, at) in leaves.iter().zip(&part.leaves) {
            self.0.insert(NodeKey::of_leaf(leaf.content, &at.chunks), (leaf, at.leaf));
        }
    }
}

/// The chunk that holds a page, or is about to, and the page's position in that chunk.
#[derive(Clone)]
pub(super) struct PageSlot {
    pub chunk: ChunkCell,
    pub slot: u8,
    /// Whether this writer made the chunk.
    pub is_new: bool,
}

impl PageSlot {
    /// The chunk, if an earlier writer stored it.
    pub fn older_chunk(&self) -> Option<(Location, ChunkId)> {
        self.chunk.get().filter(|_| !self.is_new).map(|&(chunk, at)| (at, chunk.id))
    }
}

/// Everything that one draft can reuse.
pub(crate) struct Dedup {
    pub(super) pages: PageIndex,
    /// The leaves and sections that are stored.
    pub(super) nodes: Nodes,
    /// The chunks of other tenants' public images, which this writer has no key to, by their ids.
    pub(super) encrypted_chunks: HashMap<ChunkId, Location>,
    /// The maps that the writer's lease protects.
    pub adopted: HashSet<TableId>,
    /// Reads reused chunks back. Without a verifier, they are trusted.
    pub verifier: Option<Arc<ReuseVerifier>>,
}

/// Where pages are stored, by their hashes.
pub(super) struct PageIndex {
    page_slots: HashMap<ContentHash, PageSlot, RandomState>,
    /// How many more of the writer's own pages may be indexed.
    room_for_new: usize,
}

impl PageIndex {
    pub fn get(&self, hash: &ContentHash) -> Option<PageSlot> {
        self.page_slots.get(hash).cloned()
    }

    fn insert(&mut self, hash: ContentHash, page_slot: &PageSlot) {
        if !self.is_full() {
            self.page_slots.entry(hash).or_insert_with(|| page_slot.clone());
        }
    }

    pub fn insert_leaf(&mut self, leaf: &LeafSlots) {
        leaf.iter().flatten().for_each(|(hash, page_slot)| self.insert(*hash, page_slot));
    }

    /// Like `insert`, for a page that this writer stores.
    pub fn insert_new(&mut self, hash: ContentHash, page_slot: &PageSlot) {
        if let Some(room) = self.room_for_new.checked_sub(1) {
            self.room_for_new = room;
            self.insert(hash, page_slot);
        }
    }

    fn is_full(&self) -> bool {
        self.page_slots.len() >= MAX_PAGES
    }
}

/// The hash and the slot of each page of a leaf, by its index. A zero page has `None`.
pub(super) type LeafSlots = Vec<Option<(ContentHash, PageSlot)>>;

pub(super) fn zero_leaf() -> LeafSlots {
    vec![None; LEAF_PAGES as usize]
}

/// The pages of a stored leaf.
pub(super) async fn page_slots(reader: &LeafReader) -> Result<LeafSlots> {
    let (leaf, at) = (&reader.leaf, &reader.part().await?.leaves[reader.rank]);
    let chunks = leaf.chunks.iter().zip(&at.chunks);
    let cells: Vec<ChunkCell> = chunks.map(|(&id, &at)| Arc::new((id, at).into())).collect();
    let page_slot = |chunk: u8, slot: u8| PageSlot {
        chunk: cells[usize::from(chunk)].clone(),
        slot,
        is_new: false,
    };
    let mut slots = zero_leaf();
    for page in &leaf.pages {
        slots[usize::from(page.index)] = Some((page.hash, page_slot(page.chunk, page.slot)));
    }
    Ok(slots)
}

impl Dedup {
    pub fn new(space: Namespace) -> Self {
        let room_for_new = match space {
            Namespace::Snapshots | Namespace::Volumes | Namespace::Vms => MAX_PAGES,
            Namespace::Images => MAX_NEW_IMAGE_PAGES,
        };
        Self {
            pages: PageIndex { page_slots: HashMap::default(), room_for_new },
            nodes: Nodes::default(),
            encrypted_chunks: HashMap::new(),
            adopted: HashSet::new(),
            verifier: None,
        }
    }

    /// Forgets where pages and nodes are stored, so that the next map shares none with earlier
    /// ones.
    pub fn forget(&mut self, space: Namespace) {
        let (adopted, verifier) = (std::mem::take(&mut self.adopted), self.verifier.take());
        *self = Self { adopted, verifier, ..Self::new(space) };
    }

    /// Indexes the pages of `map`, except the leaves that it has in common with `base`. The writer
    /// loads those as it needs them, so the work here grows only with the difference.
    pub async fn learn(&mut self, map: &MapReader, base: Option<&MapReader>) -> Result<()> {
        for (position, section) in map.root().tree.sections.iter().enumerate() {
            if self.pages.is_full() {
                break;
            }
            let in_base = match base {
                Some(base) if base.root().tree.sections.contains(section) => continue,
                Some(base) => base.leaf_contents(section.number).await?,
                None => HashMap::new(),
            };
            let differs = |leaf, content| in_base.get(&leaf) != Some(&content);
            for leaf in map.scan_section(position, differs).await? {
                self.pages.insert_leaf(&page_slots(&leaf).await?);
            }
            self.nodes.learn_section(
                section.node,
                map.leaf_refs(position).await?,
                &*map.part(position).await?,
            );
        }
        Ok(())
    }

    /// Indexes the chunks of other encrypted public images, those nearest in size first. The ids
    /// come from their packs' indexes. A writer that encrypts the same bytes derives the same chunk
    /// key, so it needs none of the other tenants' keys.
    pub async fn learn_encrypted_chunks(
        &mut self,
        images: &Store,
        lease: &Lease,
        salt: Salt,
        pages: u32,
    ) -> Result<()> {
        let is_public = |it: &Header| it.envelope.is_some() && !it.maps.contains_key(NONCE_MAP);
        let headers = images.list().await?.headers.into_iter().filter(is_public);
        let mut maps: Vec<_> = headers
            .flat_map(|it| it.maps.into_values().map(move |map| (map, it.created)))
            .collect();
        maps.retain(|(map, _)| map.salt == salt && !self.adopted.contains(&map.table));
        maps.sort_by_key(|&(map, created)| (map.pages.abs_diff(pages), Reverse(created)));
        let mut used = PackUse::default();
        for (map, _) in maps.into_iter().take(MAX_ENCRYPTED_RELATIVES) {
            let parts = unless_damaged(images.read_table(map.table).await)?.unwrap_or_default();
            used.add(parts.iter().flat_map(Part::locations));
        }
        lease.keep(used.keys().collect::<Vec<_>>()).await?;
        let read_index = |(id, end)| async move {
            let tail =
                unless_damaged(images.read(&key::pack(id), end..pack::MAX_SIZE.max(end)).await)?;
            Ok(tail.and_then(|tail| pack::index(id, end, &tail).ok()).unwrap_or_default())
        };
        self.encrypted_chunks.extend(
            run_concurrently(used.0, read_index)
                .await?
                .into_iter()
                .flatten()
                .map(|(at, id)| (id, at)),
        );
        Ok(())
    }
}
