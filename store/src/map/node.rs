//! The stored form of a page map's root, sections and leaves, and the checks on them when they are
//! read.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use foldhash::fast::RandomState;
use serde::{Deserialize, Serialize};

use super::{CHUNK_PAGES, LEAF_PAGES, LeafNo, MAX_PAGES, PAGE_SIZE, PageNo, SECTION_LEAVES};
use crate::ContentHash;
use crate::chunk::{Chunk, ChunkRef, Coding};
use crate::error::Flaw;
use crate::frame::to_bytes;
use crate::id::{Salt, TableId};

/// The root of a page map. It is all that is needed to read the map from its store, keys included.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MapRoot {
    pub(crate) tree: Tree,
    pub(crate) table: TableId,
    /// The store's salt at the time when the map was written.
    pub(crate) salt: Salt,
    pub(crate) is_encrypted: bool,
}

/// A map's size, and its sections that are not all zero.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Tree {
    pub(super) pages: u32,
    /// In ascending order. The records of a snapshot's clones share them.
    pub(super) sections: Arc<[SectionRef]>,
}

/// A root's entry for one section.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct SectionRef {
    pub number: u32,
    /// A bit for each leaf that is not all zero. It shows the large holes without any fetch.
    pub leaves: u128,
    pub node: NodeRef,
}

/// How to fetch and decrypt a node, and the content hash that the node must have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct NodeRef {
    pub chunk: ChunkRef,
    pub content: ContentHash,
}

/// A section's node, which lists its leaves that are not all zero.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Section {
    /// One for each bit of `SectionRef::leaves`.
    pub leaves: Vec<NodeRef>,
}

/// A leaf's node, which lists its pages that are not zero, and the chunks that hold them.
#[derive(Debug, Default)]
pub(super) struct Leaf {
    pub chunks: Vec<ChunkRef>,
    /// In ascending order.
    pub pages: Vec<PageRef>,
}

/// A leaf's entry for one page.
#[derive(Clone, Copy, Debug)]
pub(super) struct PageRef {
    /// The page's position in its leaf.
    pub index: u8,
    pub hash: ContentHash,
    /// An index into `Leaf::chunks`.
    pub chunk: u8,
    /// The page's position in that chunk.
    pub slot: u8,
}

impl PageRef {
    /// The stored size. The entries are coded by hand, since serde takes a call for each byte of a
    /// hash, and a snapshot may rewrite thousands of leaves.
    const LEN: usize = 1 + 32 + 1 + 1;

    fn encode(&self, bytes: &mut Vec<u8>) {
        bytes.push(self.index);
        bytes.extend_from_slice(&self.hash.0);
        bytes.extend_from_slice(&[self.chunk, self.slot]);
    }

    fn decode(&[index, hash @ .., chunk, slot]: &[u8; Self::LEN]) -> Self {
        Self { index, hash: ContentHash(hash), chunk, slot }
    }
}

/// A section or a leaf. Each is stored as a chunk.
pub(super) trait Node: Sized {
    /// A hash of the pages below the node, which does not depend on how they are stored.
    fn content(&self) -> ContentHash;

    /// Whether all counts and indexes are within bounds.
    fn is_well_formed(&self) -> bool;

    /// Whether a hash occurs twice in the node. If none does, compression cannot shorten it.
    fn has_repeats(&self) -> bool;

    fn to_plain(&self) -> Vec<u8>;

    fn from_plain(plain: &[u8]) -> Result<Self, Flaw>;

    fn encode(&self, coding: Coding) -> (NodeRef, Chunk) {
        let coding = Coding { compress: coding.compress && self.has_repeats(), ..coding };
        let (reference, chunk) = coding.encode(&self.to_plain());
        (NodeRef { chunk: reference, content: self.content() }, chunk)
    }

    fn decode(chunk: &Chunk, reference: NodeRef) -> Result<Self, Flaw> {
        let node = Self::parse(&chunk.decode(reference.chunk.key)?)?;
        let is_right = node.content() == reference.content;
        Flaw::unless(is_right, "a node of its page map has the wrong hash").map(|()| node)
    }

    fn parse(plain: &[u8]) -> Result<Self, Flaw> {
        let node = Self::from_plain(plain)?;
        Flaw::unless(node.is_well_formed(), "a node of its page map is malformed").map(|()| node)
    }
}

/// Reads `plain` as either kind of node, and follows its indexes as a reader would.
#[cfg(feature = "fuzzing")]
pub(crate) fn check_node(plain: &[u8]) -> bool {
    let follow = |leaf: Leaf| {
        let chunk = |page: &PageRef| leaf.chunks[usize::from(page.chunk)];
        (leaf.content(), leaf.pages.iter().map(chunk).collect::<Vec<_>>())
    };
    Leaf::parse(plain).map(follow).is_ok() | Section::parse(plain).map(|it| it.content()).is_ok()
}

/// The content hash of a section, from those of its leaves in order.
pub(super) fn section_content(leaves: impl Iterator<Item = ContentHash>) -> ContentHash {
    let input: Vec<[u8; 32]> = leaves.map(|leaf| leaf.0).collect();
    ContentHash(blake3::derive_key("mvm 1 section", input.as_flattened()))
}

/// The content hash of a leaf, from the index and hash of each of its pages in order.
pub(super) fn leaf_content(pages: impl Iterator<Item = (u8, ContentHash)>) -> ContentHash {
    // BLAKE3 uses its SIMD lanes only for input that it is given in one piece.
    let mut input = Vec::with_capacity(LEAF_PAGES as usize * (1 + 32));
    for (index, hash) in pages {
        input.push(index);
        input.extend_from_slice(&hash.0);
    }
    ContentHash(blake3::derive_key("mvm 1 leaf", &input))
}

fn has_repeats<'a>(mut hashes: impl ExactSizeIterator<Item = &'a ContentHash>) -> bool {
    let mut seen = HashSet::with_capacity_and_hasher(hashes.len(), RandomState::default());
    !hashes.all(|hash| seen.insert(hash))
}

impl Node for Section {
    fn content(&self) -> ContentHash {
        section_content(self.leaves.iter().map(|leaf| leaf.content))
    }

    fn is_well_formed(&self) -> bool {
        self.leaves.len() <= SECTION_LEAVES as usize
    }

    fn has_repeats(&self) -> bool {
        has_repeats(self.leaves.iter().map(|leaf| &leaf.content))
    }

    fn to_plain(&self) -> Vec<u8> {
        to_bytes(self)
    }

    fn from_plain(plain: &[u8]) -> Result<Self, Flaw> {
        Ok(postcard::from_bytes(plain)?)
    }
}

impl Node for Leaf {
    fn content(&self) -> ContentHash {
        leaf_content(self.pages.iter().map(|page| (page.index, page.hash)))
    }

    fn is_well_formed(&self) -> bool {
        self.chunks.len() <= self.pages.len()
            && self.pages.is_sorted_by(|a, b| a.index < b.index)
            && self.pages.iter().all(|page| {
                u32::from(page.index) < LEAF_PAGES
                    && usize::from(page.chunk) < self.chunks.len()
                    && usize::from(page.slot) < CHUNK_PAGES
            })
    }

    fn has_repeats(&self) -> bool {
        has_repeats(self.pages.iter().map(|page| &page.hash))
    }

    fn to_plain(&self) -> Vec<u8> {
        let mut bytes = to_bytes(&(&self.chunks, self.pages.len()));
        bytes.reserve(self.pages.len() * PageRef::LEN);
        self.pages.iter().for_each(|page| page.encode(&mut bytes));
        bytes
    }

    fn from_plain(plain: &[u8]) -> Result<Self, Flaw> {
        let ((chunks, count), rest): ((_, usize), _) = postcard::take_from_bytes(plain)?;
        let pages = rest.as_chunks().0.get(..count);
        let pages = pages.ok_or_else(|| Flaw::new("a node of its page map is cut off"))?;
        Ok(Self { chunks, pages: pages.iter().map(PageRef::decode).collect() })
    }
}

impl SectionRef {
    pub fn leaf_numbers(self) -> impl Iterator<Item = LeafNo> {
        (0..128)
            .filter(move |i| self.leaves >> i & 1 == 1)
            .map(move |i| LeafNo::new(self.number, i))
    }

    /// The leaf's position in `Section::leaves`.
    fn rank(&self, leaf: LeafNo) -> Option<usize> {
        let bit = 1 << leaf.index_in_section();
        (self.leaves & bit != 0).then(|| (self.leaves & (bit - 1)).count_ones() as usize)
    }
}

impl Tree {
    pub(crate) fn content(&self) -> ContentHash {
        let mut hasher = blake3::Hasher::new_derive_key("mvm 1 map");
        hasher.update(&self.pages.to_le_bytes());
        for section in self.sections.iter() {
            hasher.update(&section.number.to_le_bytes()).update(&section.leaves.to_le_bytes());
            hasher.update(&section.node.content.0);
        }
        ContentHash(hasher.finalize().into())
    }

    pub(crate) fn is_well_formed(&self) -> bool {
        let leaves = u64::from(self.pages.div_ceil(LEAF_PAGES));
        let end = |section: &SectionRef| {
            (u64::from(section.number) + 1) * u64::from(SECTION_LEAVES)
                - u64::from(section.leaves.leading_zeros())
        };
        self.pages <= MAX_PAGES
            && self.sections.is_sorted_by(|a, b| a.number < b.number)
            && self.sections.iter().all(|section| section.leaves != 0 && end(section) <= leaves)
    }

    /// The section's position in `sections`.
    pub(super) fn find_section(&self, number: u32) -> Option<usize> {
        self.sections.binary_search_by_key(&number, |section| section.number).ok()
    }

    /// The positions of a leaf's section in the root, and of the leaf in that section.
    pub(super) fn find_leaf(&self, leaf: LeafNo) -> Option<(usize, usize)> {
        let section = self.find_section(leaf.section())?;
        Some((section, self.sections[section].rank(leaf)?))
    }
}

impl MapRoot {
    pub fn pages(&self) -> u32 {
        self.tree.pages
    }

    pub fn bytes(&self) -> u64 {
        u64::from(self.tree.pages) * PAGE_SIZE as u64
    }

    /// The id of the map's location table. Two roots can share one `Hold` only if this is equal.
    pub fn location(&self) -> [u8; 16] {
        self.table.0
    }

    pub fn is_encrypted(&self) -> bool {
        self.is_encrypted
    }

    /// The map's content hash. It is equal for two maps exactly if all their pages are.
    pub fn content(&self) -> ContentHash {
        self.tree.content()
    }

    /// The leaves that hold anything but zeroes, in order.
    pub fn leaves(&self) -> impl Iterator<Item = LeafNo> {
        self.tree.sections.iter().flat_map(|section| section.leaf_numbers())
    }

    pub fn is_zero(&self, leaf: LeafNo) -> bool {
        self.tree.find_leaf(leaf).is_none()
    }

    /// The runs of whole leaves that are zero, in order.
    pub fn holes(&self) -> Vec<Range<PageNo>> {
        let mut holes = Vec::new();
        let mut start = 0;
        for end in self.leaves().map(|leaf| leaf.page(0).0).chain([self.tree.pages]) {
            if start < end {
                holes.push(PageNo(start)..PageNo(end));
            }
            start = end + LEAF_PAGES;
        }
        holes
    }
}
