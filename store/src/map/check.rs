//! Reads a stored map back from the store itself, bypassing all caches, before a writer builds on
//! it.

use std::collections::HashMap;
use std::sync::Arc;

use futures::future::try_join_all;

use super::{HostCopy, LEAF_BYTES, LeafNo, LeafReader, MapReader, PageNo, ReuseVerifier};
use crate::pack::Location;
use crate::store::ReadMode;
use crate::{ChunkId, ContentHash, Progress, Result};

/// How many leaves' chunks one task reads and hashes: up to 4 MiB, in few requests.
const LEAVES_PER_TASK: usize = 8;
const PARALLEL_SECTIONS: usize = 8;
/// How many sections' nodes are left with the map's reader, which spares the writer a second read
/// of them. That is 10 MiB for the first GiB of data.
const KEPT_SECTIONS: usize = 16;

/// Which pages of a map are read back.
#[derive(Clone)]
pub enum Scope {
    Whole,
    /// The pages that a VM on `base` holds on this host: those in `copy`, and those that differ
    /// from `base` because the VM wrote them. So the work grows with what the VM has touched, and
    /// not with its size.
    Held {
        base: MapReader,
        copy: Arc<HostCopy>,
    },
    /// The pages that differ from this map.
    ChangedFrom(MapReader),
}

/// Reads the table, the nodes and the chunks that the pages in `scope` need, and fails if any is
/// damaged.
pub(crate) async fn check(
    verifier: &Arc<ReuseVerifier>,
    map: &MapReader,
    scope: Scope,
    progress: &Progress,
) -> Result<()> {
    let positions: Vec<usize> = (0..map.section_count()).collect();
    for group in positions.chunks(PARALLEL_SECTIONS) {
        let weight = group.iter().map(|&position| map.leaf_count(position) * LEAF_BYTES).sum();
        progress.expect(weight);
        let start = |&position: &usize| {
            tokio::spawn(check_section(verifier.clone(), map.clone(), position, scope.clone()))
        };
        // Sections may share chunks, so the verifier is asked only when all have been read.
        for section in try_join_all(group.iter().map(start)).await? {
            verifier.refuse_damaged(section?.into_iter())?;
        }
        progress.advance(weight);
    }
    Ok(())
}

/// Reads one section's nodes, and gives its chunks to the verifier. Returns the locations of those
/// chunks.
async fn check_section(
    verifier: Arc<ReuseVerifier>,
    map: MapReader,
    position: usize,
    scope: Scope,
) -> Result<Vec<Location>> {
    // A new reader has no node from a cache, and holds only this section's.
    let direct = map.with_same_table(map.store().with_read_mode(ReadMode::Uncached));
    let (leaves, unchanged) = leaves_in_scope(&direct, position, &scope).await?;
    if position < KEPT_SECTIONS {
        map.keep_nodes(&leaves);
    }
    let is_in_scope = |page: PageNo, hash: ContentHash| match &scope {
        Scope::Whole => true,
        Scope::Held { copy, .. } => copy.has(page) || !unchanged.covers(page, hash),
        Scope::ChangedFrom(_) => !unchanged.covers(page, hash),
    };
    let (mut tasks, mut used) = (Vec::new(), Vec::new());
    for group in leaves.chunks(LEAVES_PER_TASK) {
        let mut chunks = Vec::new();
        for leaf in group {
            chunks.extend(chunks_of(leaf, &is_in_scope).await?);
        }
        used.extend(chunks.iter().map(|&(at, _)| at));
        tasks.push(chunks);
    }
    let tasks: Vec<_> = tasks.into_iter().map(|it| tokio::spawn(verifier.check(it))).collect();
    try_join_all(tasks).await?.into_iter().collect::<Result<()>>()?;
    Ok(used)
}

/// What a base has in one section, as far as it is needed to tell which pages were written.
#[derive(Default)]
struct BasePages {
    /// The leaves that differ from the base's, with the base's hashes of their pages.
    rewritten: HashMap<LeafNo, HashMap<PageNo, ContentHash>>,
}

impl BasePages {
    /// Whether the base has the same content at this page.
    fn covers(&self, page: PageNo, hash: ContentHash) -> bool {
        self.rewritten.get(&page.leaf()).is_none_or(|old| old.get(&page) == Some(&hash))
    }
}

/// Loads the leaves of one section that hold a page in `scope`, and the base's hashes for the
/// leaves that differ.
async fn leaves_in_scope(
    map: &MapReader,
    position: usize,
    scope: &Scope,
) -> Result<(Vec<LeafReader>, BasePages)> {
    let mut old = BasePages::default();
    let (base, copy) = match scope {
        Scope::Whole => return Ok((map.scan_section(position, |_, _| true).await?, old)),
        Scope::Held { base, copy } => (base, Some(copy)),
        Scope::ChangedFrom(base) => (base, None),
    };
    let (section, base_tree) = (map.root().tree.sections[position], &base.root().tree);
    let in_base = base_tree.find_section(section.number);
    if in_base.is_none_or(|it| base_tree.sections[it].node.content != section.node.content) {
        let (own, others) =
            (map.leaf_contents(section.number).await?, base.leaf_contents(section.number).await?);
        let differing = own.into_iter().filter(|(leaf, it)| others.get(leaf) != Some(it));
        old.rewritten.extend(differing.map(|(leaf, _)| (leaf, HashMap::new())));
        if let Some(in_base) = in_base {
            let is_rewritten = |leaf, _| old.rewritten.contains_key(&leaf);
            for leaf in base.scan_section(in_base, is_rewritten).await? {
                let hashes = leaf.pages().map(|(page, hash, _)| (page, hash));
                old.rewritten.insert(leaf.number(), hashes.collect());
            }
        }
    }
    let is_held =
        |leaf| copy.is_some_and(|it| it.has_any_of(leaf)) || old.rewritten.contains_key(&leaf);
    if !section.leaf_numbers().any(is_held) {
        return Ok((Vec::new(), old));
    }
    let leaves = map.scan_section(position, |leaf, _| is_held(leaf)).await?;
    Ok((leaves, old))
}

/// The chunks that hold those of a leaf's pages that are in scope.
async fn chunks_of(
    leaf: &LeafReader,
    is_in_scope: &(impl Fn(PageNo, ContentHash) -> bool + Sync),
) -> Result<Vec<(Location, ChunkId)>> {
    let part = leaf.part().await?;
    let (locations, node) = (&part.leaves[leaf.rank].chunks, &leaf.leaf);
    let pages = node.pages.iter().filter(|it| is_in_scope(leaf.number().page(it.index), it.hash));
    let mut chunks: Vec<usize> = pages.map(|page| page.chunk.into()).collect();
    chunks.sort_unstable();
    chunks.dedup();
    Ok(chunks.into_iter().map(|chunk| (locations[chunk], node.chunks[chunk].id)).collect())
}
