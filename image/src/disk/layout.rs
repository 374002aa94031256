//! Decides where each part of a tree lies on an EROFS disk, and writes the parts in that order.
//!
//! First come the inodes, packed tightly with small folders and link targets, so that looking up
//! paths fetches few chunks. Then come large folders, small files and large files. File data starts
//! on a page, so a page of the guest's cache equals a page of the disk. Large files and groups of
//! small ones start on a leaf of the page map, so that a change elsewhere leaves their leaves as
//! they are.

use std::io;

use mvm_store::LEAF_BYTES;

use super::erofs::{self, DataPlacement, Dirent, INODE_SIZE, InodeRecord, SLOT};
use super::{BLOCK, MAX_BYTES, PageWriter, too_large};
use crate::tree::{InodeNo, Kind, Tree};

/// A file of at least this size gets leaves of its own.
const LARGE: u64 = LEAF_BYTES / 2;
/// The mean size of a group of small files. Smaller groups make more leaves, and in larger groups a
/// change shifts more files.
const GROUP_BLOCKS: u64 = 2 * LEAF_BYTES / BLOCK;

/// The position of every inode and of its data.
pub(super) struct Layout {
    /// The inodes in their order on the disk, with the children of each folder side by side.
    nodes: Vec<Node>,
    /// For each of the tree's inodes that has a name, its index in `nodes`.
    index: Vec<Option<usize>>,
    /// The nodes whose data takes whole blocks, in the order of those blocks.
    in_blocks: Vec<usize>,
    inodes_end: u64,
    pub size: u64,
}

struct Node {
    inode: InodeNo,
    parent: InodeNo,
    /// A hash of the inode's first path.
    path_hash: u64,
    /// The inode's byte offset on the disk.
    at: u64,
    record: InodeRecord,
}

impl Layout {
    pub fn plan(tree: &Tree) -> io::Result<Self> {
        let index = vec![None; tree.capacity()];
        let mut layout =
            Self { nodes: Vec::new(), index, in_blocks: Vec::new(), inodes_end: 0, size: 0 };
        layout.walk(tree);
        layout.place_inodes(tree)?;
        layout.place_files(tree)?;
        Ok(layout)
    }

    pub fn write(&self, tree: &Tree, pages: &mut PageWriter) -> io::Result<()> {
        let in_blocks = || self.in_blocks.iter().map(|&index| &self.nodes[index]);
        let sizes = in_blocks().map(|node| node.record.size).chain([self.inodes_end]);
        pages.expect(sizes.map(|size| size.next_multiple_of(BLOCK)).sum());

        let superblock = erofs::superblock(self.nodes[0].at, self.nodes.len(), self.size)?;
        pages.write(erofs::SUPERBLOCK_AT, &superblock)?;
        for node in &self.nodes {
            let mut bytes = erofs::inode(&tree[node.inode], &node.record)?;
            if let DataPlacement::Inline = node.record.place {
                bytes.extend(self.listing_or_target(tree, node)?);
            }
            pages.write(node.at, &bytes)?;
        }
        for node in in_blocks() {
            let DataPlacement::Blocks(at) = node.record.place else { continue };
            match &tree[node.inode].kind {
                Kind::File(content) => pages.copy(at, &content.open()?)?,
                _ => pages.write(at, &self.listing_or_target(tree, node)?)?,
            }
        }
        Ok(())
    }

    /// Lists the inodes that have names, and counts their links. The order depends on names alone.
    fn walk(&mut self, tree: &Tree) {
        let mut pending = vec![self.enter(Tree::ROOT, Tree::ROOT, 0)];
        while let Some(index) = pending.pop() {
            let Node { inode, path_hash, .. } = self.nodes[index];
            let Some(folder) = tree.folder(inode) else { continue };
            // A folder is also named by its own `.`, and by the `..` of each folder in it.
            self.nodes[index].record.links += 1;
            let first = pending.len();
            for (name, link) in &folder.entries {
                let child = self.enter(link.inode, inode, extend_hash(path_hash, name));
                if tree.folder(link.inode).is_some() {
                    self.nodes[index].record.links += 1;
                    pending.push(child);
                }
            }
            pending[first..].reverse();
        }
    }

    /// Counts one link to an inode, adds its node if it is new, and returns the node's index.
    fn enter(&mut self, inode: InodeNo, parent: InodeNo, path_hash: u64) -> usize {
        let index = *self.index[inode.0].get_or_insert(self.nodes.len());
        if index == self.nodes.len() {
            let record =
                InodeRecord { serial: index + 1, links: 0, size: 0, place: DataPlacement::Nowhere };
            self.nodes.push(Node { inode, parent, path_hash, at: 0, record });
        }
        self.nodes[index].record.links += 1;
        index
    }

    fn place_inodes(&mut self, tree: &Tree) -> io::Result<()> {
        let (mut end, mut too_long) = (erofs::SUPERBLOCK_AT + erofs::SUPERBLOCK_SIZE, Vec::new());
        for index in 0..self.nodes.len() {
            // A listing's length does not depend on the places that are yet to be chosen.
            let data = self.listing_or_target(tree, &self.nodes[index])?.len() as u64;
            let node = &mut self.nodes[index];
            let inode = &tree[node.inode];
            let mut len = INODE_SIZE + erofs::xattrs(&inode.attributes.xattrs)?.len() as u64;
            node.record.size = if let Kind::File(file) = &inode.kind { file.size() } else { data };
            if data > 0 && len + data <= BLOCK {
                node.record.place = DataPlacement::Inline;
                len += data;
            } else if data > 0 {
                too_long.push(index);
            }
            // Linux refuses inline data that crosses a block.
            node.at = if end % BLOCK + len > BLOCK { end.next_multiple_of(BLOCK) } else { end };
            end = (node.at + len).next_multiple_of(SLOT);
        }
        (self.inodes_end, self.size) = (end, end.next_multiple_of(BLOCK));
        too_long.into_iter().try_for_each(|index| self.place_data(index, BLOCK))
    }

    fn place_files(&mut self, tree: &Tree) -> io::Result<()> {
        let has_data =
            |node: &Node| matches!(tree[node.inode].kind, Kind::File(_)) && node.record.size > 0;
        let files = (0..self.nodes.len()).filter(|&index| has_data(&self.nodes[index]));
        let (small, large): (Vec<_>, Vec<_>) =
            files.partition(|&index| self.nodes[index].record.size < LARGE);
        self.size = self.size.next_multiple_of(LEAF_BYTES);
        for index in small {
            // Whether a file starts a group depends only on its own path and size, so other changes
            // do not move the groups' boundaries.
            let Node { path_hash, record, .. } = &self.nodes[index];
            let starts_group = path_hash % GROUP_BLOCKS < record.size.div_ceil(BLOCK);
            self.place_data(index, if starts_group { LEAF_BYTES } else { BLOCK })?;
        }
        large.into_iter().try_for_each(|index| self.place_data(index, LEAF_BYTES))
    }

    fn place_data(&mut self, index: usize, alignment: u64) -> io::Result<()> {
        let (record, at) = (&mut self.nodes[index].record, self.size.next_multiple_of(alignment));
        let end = at.saturating_add(record.size);
        if end > MAX_BYTES {
            return Err(too_large());
        }
        record.place = DataPlacement::Blocks(at);
        self.size = end.next_multiple_of(BLOCK);
        self.in_blocks.push(index);
        Ok(())
    }

    /// The data of a folder or a symbolic link, and nothing for other kinds.
    fn listing_or_target(&self, tree: &Tree, node: &Node) -> io::Result<Vec<u8>> {
        match &tree[node.inode].kind {
            Kind::Symlink(target) => Ok(target.clone()),
            Kind::Folder(folder) => {
                let dots = [(&b"."[..], node.inode), (b"..", node.parent)];
                let named = folder.entries.iter().map(|(name, link)| (&name[..], link.inode));
                let entries = dots.into_iter().chain(named).map(|(name, inode)| Dirent {
                    name,
                    inode_at: self.index[inode.0].map_or(0, |index| self.nodes[index].at),
                    kind: &tree[inode].kind,
                });
                erofs::directory(entries.collect())
            }
            _ => Ok(Vec::new()),
        }
    }
}

/// The hash of a path, from the hash of its folder and its last name.
fn extend_hash(folder: u64, name: &[u8]) -> u64 {
    let mut hash = [0; 8];
    blake3::Hasher::new().update(&folder.to_le_bytes()).update(name).finalize_xof().fill(&mut hash);
    u64::from_le_bytes(hash)
}
