//! What a writer knows to be stored already. There is no global index: it learns from a few maps.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use super::node::Leaf;
use super::{Audit, LeafNo, LeafReader, MapReader};
use crate::locations::LeafLocations;
use crate::pack::Location;
use crate::{ChunkId, ContentHash, Namespace, Result};

/// 14 GiB of distinct pages, which fill a hash table of 200 MiB. Later pages are still stored,
/// but not remembered.
const MAX_PAGES: usize = 7 << 19;
/// How many of its own new pages an image remembers: 896 MiB, in a table of 12 MiB. Disks repeat
/// themselves less than RAM does, and an import's memory must not follow the size of its source.
const MAX_NEW_IMAGE_PAGES: usize = 7 << 15;

/// A chunk's id and location. A new chunk gets them when it is packed, which is before any leaf
/// that refers to it is assembled.
pub(super) type ChunkCell = Arc<OnceLock<(ChunkId, Location)>>;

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
        self.chunk.get().filter(|_| !self.is_new).map(|&(id, at)| (at, id))
    }
}

pub(crate) struct Dedup {
    pub(super) pages: PageIndex,
    /// The leaves and sections that are stored.
    pub(super) nodes: HashMap<ChunkId, Location>,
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
            nodes: HashMap::new(),
            audit: None,
        }
    }

    /// Learns the pages of `map`, but for the leaves that it has in common with `base`. The writer
    /// loads those as it needs them, so the work here grows with the difference.
    pub async fn learn(&mut self, map: &MapReader, base: Option<&MapReader>) -> Result<()> {
        map.check_packs().await?;
        for (position, section) in map.root().tree.sections.iter().enumerate() {
            let mut in_base: HashMap<LeafNo, ContentHash> = HashMap::new();
            if let Some(base) = base
                && let Some(twin) = base.root().tree.find_section(section.number)
            {
                let twin_ref = base.root().tree.sections[twin];
                if twin_ref == *section {
                    continue;
                }
                let contents = base.leaf_refs(twin).await?.iter().map(|leaf| leaf.content);
                in_base.extend(twin_ref.leaf_numbers().zip(contents));
            }
            if self.pages.is_full() {
                break;
            }
            let differs = |leaf, content| in_base.get(&leaf) != Some(&content);
            let refs = map.leaf_refs(position).await?;
            for leaf in map.scan_section(position, differs).await? {
                self.learn_leaf(&leaf, refs[leaf.rank].chunk).await?;
            }
            self.nodes.insert(section.node.chunk, map.part(position).await?.section);
        }
        Ok(())
    }

    async fn learn_leaf(&mut self, leaf: &LeafReader, id: ChunkId) -> Result<()> {
        let at = &leaf.part().await?.leaves[leaf.rank];
        self.nodes.insert(id, at.leaf);
        for (_, hash, home) in homes(&leaf.leaf, at) {
            self.pages.insert(hash, &home);
        }
        Ok(())
    }
}
