//! The last step of writing a map: packs its chunks and builds its nodes from the bottom up.

use std::collections::{BTreeMap, HashMap};
use std::mem;
use std::sync::Arc;

use super::dedup::{ChunkCell, Home};
use super::node::{Leaf, Node, NodeRef, PageRef, Section, SectionRef};
use super::{Audit, LeafNo, MapReader, MapRoot, Tree};
use crate::chunk::Chunk;
use crate::id::{self, TableId};
use crate::locations::{LeafLocations, PackUse, Part, TableBuilder};
use crate::pack::Location;
use crate::packer::Packer;
use crate::{ChunkId, ContentHash, Result, Store, key};

/// A leaf that replaces the base's. It lists every page that is not zero.
pub(super) struct NewLeaf {
    pub number: LeafNo,
    pub pages: BTreeMap<u8, (ContentHash, Home)>,
}

pub(super) struct Assembler<'a> {
    packer: &'a mut Packer,
    stored_nodes: &'a mut HashMap<ChunkId, Location>,
    audit: Option<&'a Arc<Audit>>,
    base: Option<&'a MapReader>,
    /// How many of the base's sections are dealt with.
    base_done: usize,
    /// The current section's leaves. They are packed together, so one request can read them all.
    pending: Vec<NewLeaf>,
    tree: Tree,
    table: TableBuilder,
    used: PackUse,
}

impl<'a> Assembler<'a> {
    pub fn new(
        packer: &'a mut Packer,
        stored_nodes: &'a mut HashMap<ChunkId, Location>,
        audit: Option<&'a Arc<Audit>>,
        pages: u32,
        base: Option<&'a MapReader>,
    ) -> Self {
        Self {
            packer,
            stored_nodes,
            audit,
            base,
            base_done: 0,
            pending: Vec::new(),
            tree: Tree { pages, sections: Vec::new() },
            table: TableBuilder::default(),
            used: PackUse::default(),
        }
    }

    /// Leaves must come in ascending order.
    pub async fn add(&mut self, leaf: NewLeaf, chunks: Vec<(ChunkCell, Chunk)>) -> Result<()> {
        if self.pending.last().is_some_and(|last| last.number.section() != leaf.number.section()) {
            self.close_section().await?;
        }
        for (cell, chunk) in chunks {
            let location = self.packer.add(&chunk).await?;
            cell.get_or_init(|| (chunk.id(), location));
        }
        self.pending.push(leaf);
        Ok(())
    }

    /// Makes the map durable.
    pub async fn finish(mut self, store: &Store) -> Result<MapRoot> {
        self.close_section().await?;
        self.keep_base_sections(u32::MAX).await?;
        // Pages that the caller did not supply cannot be moved out of a damaged chunk.
        if let Some(audit) = self.audit.filter(|audit| audit.found_damage()) {
            audit.refuse_damaged(self.table.locations())?;
        }
        // The caller may be about to give up its only good copy of the pages in older packs.
        self.used.0.retain(|&pack, _| !self.packer.has_filled(pack));
        tokio::try_join!(store.check_packs(self.used), self.packer.flush())?;
        let table = TableId(id::random());
        self.packer.upload(key::table(table), self.table.finish()).await?;
        self.packer.flush().await?;
        Ok(MapRoot { tree: self.tree, table })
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

    /// The leaves that the base has in a section, if it has any.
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
        self.stored_nodes.insert(section.node.chunk, part.section);
        self.stored_nodes.extend(refs.iter().zip(&part.leaves).map(|(n, at)| (n.chunk, at.leaf)));
        Ok(section.leaf_numbers().zip(refs.iter().copied().zip(part.leaves.clone())).collect())
    }

    async fn close_section(&mut self) -> Result<()> {
        let Some(number) = self.pending.first().map(|leaf| leaf.number.section()) else {
            return Ok(());
        };
        let mut leaves = self.take_base_section(number).await?;
        let mut built = Vec::new();
        for new in mem::take(&mut self.pending) {
            leaves.remove(&new.number);
            if !new.pages.is_empty() {
                let (leaf, chunks) = new.build();
                built.push((new.number, leaf.encode(), chunks));
            }
        }
        self.forget_if_damaged(built.iter().map(|(_, (node, _), _)| node.chunk).collect()).await?;
        for (number, encoded, chunks) in built {
            let (node, leaf) = self.store_node(encoded).await?;
            leaves.insert(number, (node, LeafLocations { leaf, chunks }));
        }
        if !leaves.is_empty() {
            let mask = leaves.keys().fold(0, |mask, leaf| mask | 1 << leaf.index_in_section());
            let (refs, leaves) = leaves.into_values().unzip();
            let encoded = Section { leaves: refs }.encode();
            self.forget_if_damaged(vec![encoded.0.chunk]).await?;
            let (node, section) = self.store_node(encoded).await?;
            self.push_section(SectionRef { number, leaves: mask, node }, &Part { section, leaves });
        }
        Ok(())
    }

    fn push_section(&mut self, section: SectionRef, part: &Part) {
        self.tree.sections.push(section);
        self.table.push(part);
        self.used.add(part.locations());
    }

    /// With an audit, reads back the older copies of `nodes`, so that bad ones are stored again.
    async fn forget_if_damaged(&mut self, nodes: Vec<ChunkId>) -> Result<()> {
        let Some(audit) = self.audit else { return Ok(()) };
        let stored = nodes.into_iter().filter_map(|id| Some((*self.stored_nodes.get(&id)?, id)));
        let older: Vec<_> = stored.filter(|(at, _)| !self.packer.has_filled(at.pack)).collect();
        audit.check(older.clone()).await?;
        for (at, id) in older {
            if audit.is_damaged(at) {
                self.stored_nodes.remove(&id);
            }
        }
        Ok(())
    }

    async fn store_node(&mut self, (node, chunk): (NodeRef, Chunk)) -> Result<(NodeRef, Location)> {
        let location = match self.stored_nodes.get(&node.chunk) {
            Some(&location) => location,
            None => self.packer.add(&chunk).await?,
        };
        self.stored_nodes.insert(node.chunk, location);
        Ok((node, location))
    }
}

impl NewLeaf {
    /// Gives the node, and the locations of its chunks.
    fn build(&self) -> (Leaf, Vec<Location>) {
        let (mut leaf, mut locations) = (Leaf::default(), Vec::new());
        for (&index, (hash, home)) in &self.pages {
            let &(id, location) = home.chunk.get().expect("chunks are packed in leaf order");
            let chunk = leaf.chunks.iter().rposition(|&known| known == id).unwrap_or_else(|| {
                leaf.chunks.push(id);
                locations.push(location);
                locations.len() - 1
            });
            let chunk = chunk.try_into().expect("a leaf has no more chunks than pages");
            leaf.pages.push(PageRef { index, hash: *hash, chunk, slot: home.slot });
        }
        (leaf, locations)
    }
}
