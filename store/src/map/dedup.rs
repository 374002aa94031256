//! What a writer knows to be stored already. There is no global index: it learns from a few maps.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use super::node::{Leaf, NodeRef};
use super::{Audit, LeafReader, MapReader};
use crate::chunk::ChunkRef;
use crate::error::unless_damaged;
use crate::id::{Salt, TableId};
use crate::lease::Lease;
use crate::locations::{LeafLocations, PackUse, Part};
use crate::pack::{self, Location};
use crate::read::for_all;
use crate::{ChunkId, ContentHash, Header, NONCE_MAP, Namespace, Result, Store, key};

/// 14 GiB of distinct pages, which fill a hash table of 200 MiB. Later pages are still stored,
/// but not remembered.
const MAX_PAGES: usize = 7 << 19;
/// How many of its own new pages an image remembers: 896 MiB, in a table of 12 MiB. Disks repeat
/// themselves less than RAM does, and an import's memory must not follow the size of its source.
const MAX_NEW_IMAGE_PAGES: usize = 7 << 15;

/// How many encrypted images an image looks for its chunks in.
const MAX_SEALED_RELATIVES: usize = 4;

/// A chunk's reference and location. A new chunk gets them when it is packed, which is before any leaf
/// that refers to it is assembled.
pub(super) type ChunkCell = Arc<OnceLock<(ChunkRef, Location)>>;

/// A node's content, and where its children lie. Two nodes that agree in both can stand in for each
/// other, though their keys differ.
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

/// Where one page is, or is about to be.
#[derive(Clone)]
pub(super) struct Home {
    pub chunk: ChunkCell,
    pub slot: u8,
    /// Whether the chunk is this writer's own.
    pub is_new: bool,
}

impl Home {
    /// The chunk, if an earlier writer stored it.
    pub fn older_chunk(&self) -> Option<(Location, ChunkId)> {
        self.chunk.get().filter(|_| !self.is_new).map(|&(chunk, at)| (at, chunk.id))
    }
}

pub(crate) struct Dedup {
    pub(super) pages: PageIndex,
    /// The leaves and sections that are stored.
    pub(super) nodes: Nodes,
    /// The chunks of images that it has no key to.
    pub(super) sealed: HashMap<ChunkId, Location>,
    /// The maps that the writer's lease keeps.
    pub adopted: HashSet<TableId>,
    /// Without one, all of that is taken on trust.
    pub audit: Option<Arc<Audit>>,
}

pub(super) struct PageIndex {
    homes: HashMap<ContentHash, Home>,
    room_for_new: usize,
}

impl PageIndex {
    pub fn get(&self, hash: &ContentHash) -> Option<Home> {
        self.homes.get(hash).cloned()
    }

    pub fn insert(&mut self, hash: ContentHash, home: &Home) {
        if !self.is_full() {
            self.homes.entry(hash).or_insert_with(|| home.clone());
        }
    }

    /// Like `insert`, for a page that this writer stores.
    pub fn insert_new(&mut self, hash: ContentHash, home: &Home) {
        if let Some(room) = self.room_for_new.checked_sub(1) {
            self.room_for_new = room;
            self.insert(hash, home);
        }
    }

    fn is_full(&self) -> bool {
        self.homes.len() >= MAX_PAGES
    }
}

/// The index, hash and home of each page of a stored leaf.
pub(super) fn homes(leaf: &Leaf, at: &LeafLocations) -> Vec<(u8, ContentHash, Home)> {
    let chunks = leaf.chunks.iter().zip(&at.chunks);
    let cells: Vec<ChunkCell> = chunks.map(|(&id, &at)| Arc::new((id, at).into())).collect();
    let home = |chunk: u8, slot: u8| Home {
        chunk: cells[usize::from(chunk)].clone(),
        slot,
        is_new: false,
    };
    leaf.pages.iter().map(|page| (page.index, page.hash, home(page.chunk, page.slot))).collect()
}

impl Dedup {
    pub fn new(space: Namespace) -> Self {
        let room_for_new = match space {
            Namespace::Snapshots => MAX_PAGES,
            Namespace::Images => MAX_NEW_IMAGE_PAGES,
        };
        Self {
            pages: PageIndex { homes: HashMap::new(), room_for_new },
            nodes: Nodes::default(),
            sealed: HashMap::new(),
            adopted: HashSet::new(),
            audit: None,
        }
    }

    /// Forgets where pages and nodes are stored, so that the next map shares none with earlier ones.
    pub fn forget(&mut self, space: Namespace) {
        let (adopted, audit) = (std::mem::take(&mut self.adopted), self.audit.take());
        *self = Self { adopted, audit, ..Self::new(space) };
    }

    /// Learns the pages of `map`, but for the leaves that it has in common with `base`. The writer
    /// loads those as it needs them, so the work here grows with the difference.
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
                self.learn_leaf(&leaf).await?;
            }
            self.nodes.learn_section(
                section.node,
                map.leaf_refs(position).await?,
                &*map.part(position).await?,
            );
        }
        Ok(())
    }

    /// Learns from their packs' indexes which chunks other public images have, those nearest in
    /// size first. A writer that comes to the same bytes has the same key, so it needs none of theirs.
    pub async fn learn_sealed(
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
        for (map, _) in maps.into_iter().take(MAX_SEALED_RELATIVES) {
            let parts = unless_damaged(images.read_table(map.table).await)?.unwrap_or_default();
            used.add(parts.iter().flat_map(Part::locations));
        }
        lease.keep(used.keys().collect::<Vec<_>>()).await?;
        let read_index = |(id, end)| async move {
            let tail =
                unless_damaged(images.read(&key::pack(id), end..pack::MAX_SIZE.max(end)).await)?;
            Ok(tail.and_then(|tail| pack::index(id, end, &tail).ok()).unwrap_or_default())
        };
        self.sealed.extend(
            for_all(used.0, read_index).await?.into_iter().flatten().map(|(at, id)| (id, at)),
        );
        Ok(())
    }

    async fn learn_leaf(&mut self, leaf: &LeafReader) -> Result<()> {
        for (_, hash, home) in homes(&leaf.leaf, &leaf.part().await?.leaves[leaf.rank]) {
            self.pages.insert(hash, &home);
        }
        Ok(())
    }
}
