//! The last step of writing a page map: puts its new chunks into packs, and builds its leaves,
//! sections and location table from the bottom up.

use std::collections::{BTreeMap, HashMap};
use std::mem;
use std::sync::Arc;

use futures::future::try_join_all;
use tokio::task::{JoinHandle, spawn_blocking};

use super::dedup::{ChunkCell, LeafSlots, NodeKey, Nodes};
use super::node::{Leaf, Node, NodeRef, PageRef, Section, SectionRef};
use super::{LeafNo, MapReader, MapRoot, ReuseVerifier, Tree};
use crate::chunk::{Chunk, ChunkRef, Coding};
use crate::id::Salt;
use crate::locations::{LeafLocations, PackUse, Part, TableBuilder};
use crate::pack::Location;
use crate::packer::Packer;
use crate::{ChunkId, Result, Store};

/// An encoded chunk, and the cell that receives its location once it is packed.
pub(super) type NewChunk = (ChunkCell, (ChunkRef, Chunk));

/// How many leaves' nodes one task encodes.
const LEAVES_PER_TASK: usize = 16;

/// A leaf that replaces the base map's leaf of the same number.
pub(super) struct NewLeaf {
    pub number: LeafNo,
    pub pages: LeafSlots,
}

/// A new leaf's node, and the locations of its chunks.
struct EncodedLeaf {
    node: (NodeRef, Chunk),
    chunks: Vec<Location>,
}

/// Leaves by their numbers. One that has become all zero has no node.
type EncodedLeaves = Vec<(LeafNo, Option<EncodedLeaf>)>;

/// The packer that takes new chunks, and the indexes of the nodes and chunks that are stored
/// already.
pub(super) struct Destination<'a> {
    pub packer: &'a mut Packer,
    pub nodes: &'a mut Nodes,
    pub encrypted_chunks: &'a HashMap<ChunkId, Location>,
    pub verifier: Option<&'a Arc<ReuseVerifier>>,
    pub coding: Coding,
}

/// Builds one map from its changed leaves and the unchanged parts of its base.
pub(super) struct Assembler<'a> {
    to: Destination<'a>,
    base: Option<&'a MapReader>,
    /// How many of the base's sections have been taken over or replaced.
    base_done: usize,
    /// The section that leaves are being added to. Their nodes are packed together when it is
    /// closed, so one request can read them all.
    section: Option<u32>,
    /// The tasks that encode the nodes of that section's new leaves.
    encoding: Vec<JoinHandle<EncodedLeaves>>,
    /// The leaves that no such task has been given yet.
    pending: Vec<NewLeaf>,
    pages: u32,
    sections: Vec<SectionRef>,
    table: TableBuilder,
    used: PackUse,
}

impl<'a> Assembler<'a> {
    pub fn new(to: Destination<'a>, pages: u32, base: Option<&'a MapReader>) -> Self {
        Self {
            to,
            base,
            base_done: 0,
            section: None,
            encoding: Vec::new(),
            pending: Vec::new(),
            pages,
            sections: Vec::new(),
            table: TableBuilder::default(),
            used: PackUse::default(),
        }
    }

    /// Packs a leaf's new chunks, and queues the leaf for its section. Leaves must come in
    /// ascending order.
    pub async fn add(&mut self, leaf: NewLeaf, chunks: Vec<NewChunk>) -> Result<()> {
        if self.section != Some(leaf.number.section()) {
            self.close_section().await?;
            self.section = Some(leaf.number.section());
        }
        let known = |(_, (chunk, _)): &NewChunk| {
            Some((*self.to.encrypted_chunks.get(&chunk.id)?, chunk.id))
        };
        self.to.read_back(chunks.iter().filter_map(known).collect()).await?;
        for (cell, (reference, chunk)) in chunks {
            let location = self.to.place(&chunk).await?;
            cell.get_or_init(|| (reference, location));
        }
        self.pending.push(leaf);
        if self.pending.len() == LEAVES_PER_TASK {
            self.encode_pending();
        }
        Ok(())
    }

    fn encode_pending(&mut self) {
        let (leaves, coding) = (mem::take(&mut self.pending), self.to.coding);
        if !leaves.is_empty() {
            let encode = move |leaf: NewLeaf| (leaf.number, leaf.encode(coding));
            self.encoding.push(spawn_blocking(move || leaves.into_iter().map(encode).collect()));
        }
    }

    /// Takes over the rest of the base, makes the map durable, and returns its root.
    pub async fn finish(mut self, store: &Store, salt: Salt) -> Result<MapRoot> {
        self.close_section().await?;
        self.keep_base_sections(u32::MAX).await?;
        // Pages that the caller did not supply cannot be moved out of a damaged chunk, so that
        // damage is an error.
        if let Some(verifier) = self.to.verifier.filter(|verifier| verifier.found_damage()) {
            verifier.refuse_damaged(self.table.locations())?;
        }
        // Lease and check the older packs, since the caller may be about to give up its only good
        // copy of their pages.
        let packer = self.to.packer;
        self.used.0.retain(|&pack, _| !packer.has_filled(pack));
        packer.lease.keep(self.used.keys().collect::<Vec<_>>()).await?;
        tokio::try_join!(store.check_packs(&self.used), packer.flush())?;
        let table = packer.add_table(self.table.finish()).await?;
        packer.flush().await?;
        let tree = Tree { pages: self.pages, sections: self.sections.into() };
        Ok(MapRoot { tree, table, salt, is_encrypted: self.to.coding.salt.is_some() })
    }

    /// Takes over the base's sections below `number` as they are, without loading their nodes.
    async fn keep_base_sections(&mut self, number: u32) -> Result<()> {
        while let Some(base) = self.base
            && let Some(section) = base.root().tree.sections.get(self.base_done)
            && section.number < number
        {
            self.push_section(*section, &*base.part(self.base_done).await?);
            self.base_done += 1;
        }
        Ok(())
    }

    /// Returns the base's leaves in the section `number`, after taking over the base's sections
    /// before it.
    async fn take_base_section(
        &mut self,
        number: u32,
    ) -> Result<BTreeMap<LeafNo, (NodeRef, LeafLocations)>> {
        self.keep_base_sections(number).await?;
        let Some(base) = self.base else { return Ok(BTreeMap::new()) };
        let Some(position) = base.root().tree.find_section(number) else {
            return Ok(BTreeMap::new());
        };
        self.base_done += 1;
        let section = base.root().tree.sections[position];
        let (refs, part) = (base.leaf_refs(position).await?, base.part(position).await?);
        self.to.nodes.learn_section(section.node, refs, &part);
        Ok(section.leaf_numbers().zip(refs.iter().copied().zip(part.leaves.clone())).collect())
    }

    /// Merges the new leaves with the base's, and stores the nodes of those leaves and of their
    /// section.
    async fn close_section(&mut self) -> Result<()> {
        let Some(number) = self.section.take() else { return Ok(()) };
        self.encode_pending();
        let mut leaves = self.take_base_section(number).await?;
        let mut built = Vec::new();
        let encoded = try_join_all(mem::take(&mut self.encoding)).await?;
        for (number, leaf) in encoded.into_iter().flatten() {
            leaves.remove(&number);
            if let Some(EncodedLeaf { node, chunks }) = leaf {
                built.push((number, NodeKey::of_leaf(node.0.content, &chunks), node, chunks));
            }
        }
        self.to
            .read_back(built.iter().filter_map(|(_, key, ..)| self.to.older(key)).collect())
            .await?;
        for (number, key, leaf, chunks) in built {
            let (node, leaf) = self.to.place_node(key, leaf).await?;
            leaves.insert(number, (node, LeafLocations { leaf, chunks }));
        }
        if !leaves.is_empty() {
            let mask = leaves.keys().fold(0, |mask, leaf| mask | 1 << leaf.index_in_section());
            let (refs, leaves): (_, Vec<_>) = leaves.into_values().unzip();
            let section = Section { leaves: refs }.encode(self.to.coding);
            let key = NodeKey::of_section(section.0.content, &leaves);
            self.to.read_back(Vec::from_iter(self.to.older(&key))).await?;
            let (node, section) = self.to.place_node(key, section).await?;
            self.push_section(SectionRef { number, leaves: mask, node }, &Part { section, leaves });
        }
        Ok(())
    }

    fn push_section(&mut self, section: SectionRef, part: &Part) {
        self.sections.push(section);
        self.table.push(part);
        self.used.add(part.locations());
    }
}

impl Destination<'_> {
    /// The location and id of an equal node that an earlier writer has stored, if there is one.
    fn older(&self, key: &NodeKey) -> Option<(Location, ChunkId)> {
        let &(node, at) = self.nodes.0.get(key)?;
        (!self.packer.has_filled(at.pack)).then_some((at, node.chunk.id))
    }

    /// Reads older chunks back, if there is a verifier, so that damaged ones are stored again
    /// instead of being reused.
    async fn read_back(&self, chunks: Vec<(Location, ChunkId)>) -> Result<()> {
        match self.verifier {
            Some(verifier) => verifier.check(chunks).await,
            None => Ok(()),
        }
    }

    fn is_sound(&self, at: Location) -> bool {
        self.verifier.is_none_or(|verifier| !verifier.is_damaged(at))
    }

    /// Returns the location of a sound stored copy of the chunk, and packs the chunk if there is
    /// none.
    async fn place(&mut self, chunk: &Chunk) -> Result<Location> {
        match self.encrypted_chunks.get(&chunk.id()) {
            Some(&at) if at.len as usize == chunk.stored().len() && self.is_sound(at) => Ok(at),
            _ => self.packer.add(chunk).await,
        }
    }

    /// Like `place`, for a leaf's or a section's node.
    async fn place_node(
        &mut self,
        key: NodeKey,
        (reference, chunk): (NodeRef, Chunk),
    ) -> Result<(NodeRef, Location)> {
        if let Some(&known) = self.nodes.0.get(&key).filter(|&&(_, at)| self.is_sound(at)) {
            return Ok(known);
        }
        self.read_back(Vec::from_iter(
            self.encrypted_chunks.get(&chunk.id()).map(|&at| (at, chunk.id())),
        ))
        .await?;
        let placed = (reference, self.place(&chunk).await?);
        self.nodes.0.insert(key, placed);
        Ok(placed)
    }
}

impl NewLeaf {
    /// Builds and encodes the leaf's node, or returns `None` if all its pages are zero.
    fn encode(&self, coding: Coding) -> Option<EncodedLeaf> {
        let (mut leaf, mut locations) = (Leaf::default(), Vec::new());
        for (index, page) in (0..).zip(&self.pages) {
            let Some((hash, page_slot)) = page else { continue };
            let &(id, location) = page_slot.chunk.get().expect("chunks are packed in leaf order");
            let chunk = leaf.chunks.iter().rposition(|&known| known == id).unwrap_or_else(|| {
                leaf.chunks.push(id);
                locations.push(location);
                locations.len() - 1
            });
            let chunk = chunk.try_into().expect("a leaf has no more chunks than pages");
            leaf.pages.push(PageRef { index, hash: *hash, chunk, slot: page_slot.slot });
        }
        (!leaf.pages.is_empty())
            .then(|| EncodedLeaf { node: leaf.encode(coding), chunks: locations })
    }
}
