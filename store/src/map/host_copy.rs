//! The pages of a stored map that this host holds in memory, as a second source for them when the
//! store is damaged.
//!
//! The file is not trusted, so its bytes are used only where they match a hash from the map.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;

use super::node::{leaf_content, section_content};
use super::{LEAF_PAGES, LeafNo, MapReader, PAGE_SIZE, PageNo};
use crate::error::unless_damaged;
use crate::{ContentHash, Result};

/// A sparse file with some pages of a map, each at its own offset.
pub struct HostCopy {
    file: File,
    /// For each leaf, a bit for each page that the file has.
    present: BTreeMap<LeafNo, u128>,
}

/// Pages that are not zero, with their hashes, by their index in a leaf.
type LeafPages = BTreeMap<u8, (ContentHash, Bytes)>;

impl HostCopy {
    /// `present` are the runs of pages that are no holes in `file`.
    pub fn new(file: File, present: impl Iterator<Item = Range<u32>>) -> Self {
        let mut masks = BTreeMap::<LeafNo, u128>::new();
        for page in present.flatten().map(PageNo) {
            *masks.entry(page.leaf()).or_default() |= 1 << page.index_in_leaf();
        }
        Self { file, present: masks }
    }

    pub(super) fn has_any_of(&self, leaf: LeafNo) -> bool {
        self.present.contains_key(&leaf)
    }

    pub(super) fn has(&self, page: PageNo) -> bool {
        self.present.get(&page.leaf()).is_some_and(|mask| mask >> page.index_in_leaf() & 1 == 1)
    }

    /// Reads and hashes the pages of one leaf. A page that cannot be read is left out, like one
    /// that the file does not have.
    async fn read(self: &Arc<Self>, leaf: LeafNo) -> Result<LeafPages> {
        let copy = self.clone();
        let read_page = move |page: PageNo| {
            let mut bytes = copy.has(page).then(|| vec![0; PAGE_SIZE])?;
            copy.file.read_exact_at(&mut bytes, page.byte_offset()).ok()?;
            (bytes != [0; PAGE_SIZE])
                .then(|| (page.index_in_leaf(), (ContentHash::of(&bytes), bytes.into())))
        };
        let pages = (0..LEAF_PAGES).map(move |index| PageNo(leaf.page(0).0 + index));
        Ok(spawn_blocking(move || pages.filter_map(read_page).collect()).await?)
    }
}

/// Reads the pages of a map that is being copied: from the host's copy where that matches the map,
/// and otherwise from the map's store. So a copy survives damage in the store to any page that the
/// host holds.
pub(crate) struct PageSource {
    pub(super) map: MapReader,
    copy: Option<Arc<HostCopy>>,
    /// For each section whose node is damaged: the content hashes of its leaves, if the host's copy
    /// has all of the section's pages.
    whole_sections: Vec<OnceCell<Option<Vec<ContentHash>>>>,
}

impl PageSource {
    pub fn new(map: MapReader, copy: Option<Arc<HostCopy>>) -> Arc<Self> {
        let whole_sections = (0..map.section_count()).map(|_| OnceCell::new()).collect();
        Arc::new(Self { map, copy, whole_sections })
    }

    /// Gives the `wanted` pages of a leaf that are not zero, and perhaps others, all verified.
    pub(super) async fn read(
        &self,
        number: LeafNo,
        wanted: impl Fn(PageNo) -> bool,
    ) -> Result<Vec<(PageNo, Bytes)>> {
        let mut held = match &self.copy {
            Some(copy) if copy.has_any_of(number) => copy.read(number).await?,
            _ => LeafPages::new(),
        };
        let mut pages = match self.map.leaf(number).await {
            Ok(None) => return Ok(Vec::new()),
            Ok(Some(leaf)) => {
                let hashes: BTreeMap<u8, ContentHash> =
                    leaf.pages().map(|(page, hash, _)| (page.index_in_leaf(), hash)).collect();
                held.retain(|index, (hash, _)| hashes.get(index) == Some(hash));
                leaf.read(|page| wanted(page) && !held.contains_key(&page.index_in_leaf())).await?
            }
            Err(error) => {
                if !(error.is_damage() && self.is_whole_leaf(number, &held).await?) {
                    return Err(error);
                }
                Vec::new()
            }
        };
        pages.extend(held.into_iter().map(|(index, (_, bytes))| (number.page(index), bytes)));
        Ok(pages)
    }

    /// For a leaf whose node is damaged, whether `held` is exactly the leaf's pages. The leaf's
    /// content hash in its section decides that. If the section's node is damaged too, the root's
    /// hash of the whole section decides.
    async fn is_whole_leaf(&self, number: LeafNo, held: &LeafPages) -> Result<bool> {
        let tree = &self.map.root().tree;
        let (Some(copy), Some((position, rank))) = (&self.copy, tree.find_leaf(number)) else {
            return Ok(false);
        };
        if let Some(leaves) = unless_damaged(self.map.leaf_refs(position).await)? {
            return Ok(leaves[rank].content == content_of(held));
        }
        let section = tree.sections[position];
        let compare = async || {
            let mut contents = Vec::new();
            for leaf in section.leaf_numbers() {
                contents.push(content_of(&copy.read(leaf).await?));
            }
            let is_whole = section_content(contents.iter().copied()) == section.node.content;
            Ok::<_, crate::Error>(is_whole.then_some(contents))
        };
        // The host may evict pages at any time, so `held` is compared, and not a later reading.
        let contents = self.whole_sections[position].get_or_try_init(compare).await?;
        Ok(contents.as_ref().is_some_and(|contents| contents[rank] == content_of(held)))
    }
}

fn content_of(pages: &LeafPages) -> ContentHash {
    leaf_content(pages.iter().map(|(&index, &(hash, _))| (index, hash)))
}
