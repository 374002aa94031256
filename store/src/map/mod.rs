//! Page maps: hash trees that say what each page of a memory or a disk holds, and in which chunk.
//!
//! A root lists sections (64 MiB each), a section lists leaves (512 KiB each), and a leaf lists
//! pages. What is not listed is zero. Every map is complete by itself, and similar maps share their
//! nodes and chunks.

mod assemble;
mod changes;
mod check;
mod dedup;
mod diff;
mod host_copy;
mod node;
mod reader;
mod verifier;
mod writer;

use std::fmt;
use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use self::check::Scope;
pub(crate) use self::check::check;
pub(crate) use self::dedup::Dedup;
pub use self::host_copy::HostCopy;
pub(crate) use self::host_copy::PageSource;
pub use self::node::MapRoot;
pub(crate) use self::node::Tree;
#[cfg(feature = "fuzzing")]
pub(crate) use self::node::check_node;
pub use self::reader::{LeafReader, MapReader};
pub(crate) use self::verifier::ReuseVerifier;
pub(crate) use self::writer::{Base, Target, write};

pub const PAGE_SIZE: usize = 4096;
/// The pages in a leaf. A leaf's node is rewritten when any of its pages changes, and must be
/// fetched before any of them. This size keeps both costs at about 5 KiB.
pub const LEAF_PAGES: u32 = u128::BITS;
pub const LEAF_BYTES: u64 = LEAF_PAGES as u64 * PAGE_SIZE as u64;
const SECTION_LEAVES: u32 = u128::BITS;
pub(crate) const CHUNK_PAGES: usize = crate::chunk::Chunk::MAX_PLAIN / PAGE_SIZE;
/// The largest map: 1 TiB.
const MAX_PAGES: u32 = 1 << 28;

/// A page's position in its map.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PageNo(pub u32);

/// A leaf's position in its map.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LeafNo(pub u32);

/// Consecutive pages. `data` is a whole number of them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PageRun {
    pub first: PageNo,
    pub data: Bytes,
}

/// Splits a run of pages at leaf boundaries.
pub fn split_by_leaf(mut pages: Range<u32>) -> impl Iterator<Item = Range<u32>> {
    std::iter::from_fn(move || {
        let first = pages.next()?;
        pages.start = (first | (LEAF_PAGES - 1)).saturating_add(1).min(pages.end);
        Some(first..pages.start)
    })
}

impl PageNo {
    pub fn leaf(self) -> LeafNo {
        LeafNo(self.0 / LEAF_PAGES)
    }

    pub fn index_in_leaf(self) -> u8 {
        (self.0 % LEAF_PAGES) as u8
    }

    pub fn byte_offset(self) -> u64 {
        u64::from(self.0) * PAGE_SIZE as u64
    }
}

impl fmt::Display for PageNo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "page {}", self.0)
    }
}

impl LeafNo {
    pub fn page(self, index: u8) -> PageNo {
        PageNo(self.0 * LEAF_PAGES + u32::from(index))
    }

    fn new(section: u32, index: u8) -> Self {
        Self(section * SECTION_LEAVES + u32::from(index))
    }

    fn section(self) -> u32 {
        self.0 / SECTION_LEAVES
    }

    fn index_in_section(self) -> u8 {
        (self.0 % SECTION_LEAVES) as u8
    }
}
