//! Turns a base map and a stream of changed pages into a new map.
//!
//! Leaves flow through a pipeline, a bounded number at a time: hash (in parallel), deduplicate (in
//! order), encode (in parallel) and assemble (in order). Packs are uploaded in the background after
//! that. With a verifier, the chunks that deduplication chose are read back (in parallel) before
//! the encoding.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::pin::pin;
use std::sync::Arc;
use std::{io, thread, vec};

use bytes::Bytes;
use futures::{Stream, StreamExt, TryFutureExt, TryStreamExt, future, stream};
use tokio::task::spawn_blocking;

use super::assemble::{Assembler, Destination, NewChunk, NewLeaf};
use super::dedup::{ChunkCell, Dedup, PageIndex, PageSlot, page_slots};
use super::{CHUNK_PAGES, LEAF_BYTES, LeafNo, MAX_PAGES, MapReader, MapRoot, ReuseVerifier};
use super::{PAGE_SIZE, PageNo, PageRun, PageSource};
use crate::chunk::Coding;
use crate::id::Salt;
use crate::pack::Location;
use crate::packer::Packer;
use crate::store::PARALLEL_READS;
use crate::{ChunkId, ContentHash, Error, Progress, Result, Store};

/// Where and how a map is written.
pub(crate) struct Target<'a> {
    pub store: &'a Store,
    pub packer: &'a mut Packer,
    pub dedup: &'a mut Dedup,
    pub coding: Coding,
    pub salt: Salt,
}

/// The map that unchanged pages come from.
#[derive(Clone)]
pub(crate) enum Base {
    Zero,
    /// A map in the store that is being written. Its chunks are referred to, and never read.
    Local(MapReader),
    /// A map that is in another store, is encrypted differently, or is damaged. Its pages are
    /// copied.
    Foreign(Arc<PageSource>),
}

/// One leaf's changed pages, by their index in it.
struct Changes {
    leaf: LeafNo,
    pages: BTreeMap<u8, Bytes>,
    /// This leaf's share of the progress bar.
    weight: u64,
}

/// A leaf after the hashing step.
struct Hashed {
    leaf: LeafNo,
    weight: u64,
    /// The pages that a local base has in this leaf.
    inherited: Vec<(u8, ContentHash, PageSlot)>,
    /// The changed pages. A zero page has no hash.
    changed: Vec<(u8, Option<ContentHash>, Bytes)>,
}

/// The pages of a chunk that is yet to be compressed.
type Unpacked = (ChunkCell, Vec<Bytes>);

/// A leaf after deduplication, in which every page has a slot in some chunk.
struct Placed {
    leaf: NewLeaf,
    weight: u64,
    unpacked: Vec<Unpacked>,
    /// The changed pages that were found in an earlier writer's chunk. Their bytes are kept in case
    /// that chunk is damaged.
    reused: Vec<(u8, (Location, ChunkId), Bytes)>,
}

/// Writes a map of `pages` pages, which is `base` with `changes` applied, and returns its root once
/// it is durable.
pub(crate) async fn write(
    Target { store, packer, dedup, coding, salt }: Target<'_>,
    pages: u32,
    base: Base,
    changes: impl Stream<Item = io::Result<PageRun>> + Send,
    progress: &Progress,
) -> Result<MapRoot> {
    let (local, foreign) = match &base {
        Base::Zero => (None, None),
        Base::Local(map) => (Some(map), None),
        Base::Foreign(source) => (None, Some(&source.map)),
    };
    if pages > MAX_PAGES || local.or(foreign).is_some_and(|base| base.root().pages() != pages) {
        return Err(Error::Invalid(format!("a map cannot have {pages} pages")));
    }
    let copied: Vec<LeafNo> = foreign.map(|map| map.root().leaves().collect()).unwrap_or_default();
    progress.expect(copied.len() as u64 * LEAF_BYTES);

    let cores = thread::available_parallelism().map_or(1, usize::from);
    let Dedup { pages: index, nodes, encrypted_chunks, verifier, .. } = dedup;
    let verifier = verifier.as_ref();
    let leaves = by_leaf(changes, pages, copied)
        .map_ok(|changes| tokio::spawn(hash(changes, base.clone())).map_ok_or_else(failed, |r| r))
        .try_buffered(PARALLEL_READS.max(cores))
        .map_ok(|hashed| read_back(deduplicate(hashed, index), verifier))
        .try_buffered(if verifier.is_some() { PARALLEL_READS } else { 1 })
        .map_ok(|placed| {
            let Placed { leaf, weight, unpacked, .. } = avoid_damage(placed, verifier);
            spawn_blocking(move || (leaf, encode(unpacked, coding), weight)).err_into()
        })
        .try_buffered(2 * cores);

    let mut assembler = Assembler::new(
        Destination { packer, nodes, encrypted_chunks, verifier, coding },
        pages,
        local,
    );
    let mut leaves = pin!(leaves);
    while let Some((leaf, chunks, weight)) = leaves.try_next().await? {
        assembler.add(leaf, chunks).await?;
        progress.advance(weight);
    }
    assembler.finish(store, salt).await
}

fn failed<T>(error: tokio::task::JoinError) -> Result<T> {
    Err(error.into())
}

/// Groups the changed pages by leaf, and merges in the leaves that are `copied` whether they
/// changed or not.
fn by_leaf(
    runs: impl Stream<Item = io::Result<PageRun>> + Send,
    pages: u32,
    copied: Vec<LeafNo>,
) -> impl Stream<Item = Result<Changes>> + Send {
    let mut next_free = 0;
    let split = move |run: PageRun| {
        let count = u32::try_from(run.data.len() / PAGE_SIZE).unwrap_or(u32::MAX);
        let end = run.first.0.saturating_add(count);
        if run.first.0 < next_free || end > pages || !run.data.len().is_multiple_of(PAGE_SIZE) {
            return future::err(Error::Invalid(format!("the run at {} is misplaced", run.first)));
        }
        next_free = end;
        let mut data = run.data;
        let pages = (run.first.0..end).map(move |n| Ok((PageNo(n), data.split_to(PAGE_SIZE))));
        future::ok(stream::iter(pages))
    };
    let changed = runs.map_err(Error::Source).and_then(split).try_flatten();
    stream::try_unfold((Box::pin(changed.peekable()), copied.into_iter().peekable()), next_leaf)
}

type Cursor<S> = (std::pin::Pin<Box<stream::Peekable<S>>>, Peekable<vec::IntoIter<LeafNo>>);

async fn next_leaf<S: Stream<Item = Result<(PageNo, Bytes)>>>(
    (mut changed, mut copied): Cursor<S>,
) -> Result<Option<(Changes, Cursor<S>)>> {
    if let Some(failure) = changed.as_mut().next_if(Result::is_err).await {
        failure?;
    }
    let next_changed = changed.as_mut().peek().await.and_then(|page| page.as_ref().ok());
    let candidates = [next_changed.map(|(page, _)| page.leaf()), copied.peek().copied()];
    let Some(leaf) = candidates.into_iter().flatten().min() else {
        return Ok(None);
    };
    let mut pages = BTreeMap::new();
    let in_leaf = |next: &S::Item| next.as_ref().is_ok_and(|(page, _)| page.leaf() == leaf);
    while let Some(Ok((page, bytes))) = changed.as_mut().next_if(in_leaf).await {
        pages.insert(page.index_in_leaf(), bytes);
    }
    let weight =
        (pages.len() * PAGE_SIZE) as u64 + copied.next_if_eq(&leaf).map_or(0, |_| LEAF_BYTES);
    Ok(Some((Changes { leaf, pages, weight }, (changed, copied))))
}

/// Loads what the base has in a leaf, and hashes the pages that are to be written.
async fn hash(Changes { leaf, mut pages, weight }: Changes, base: Base) -> Result<Hashed> {
    let mut inherited = Vec::new();
    if let Base::Local(map) = &base
        && let Some(old) = map.leaf(leaf).await?
    {
        inherited = page_slots(&old.leaf, &old.part().await?.leaves[old.rank]);
    }
    if let Base::Foreign(source) = &base {
        let is_unchanged = |page: PageNo| !pages.contains_key(&page.index_in_leaf());
        for (page, bytes) in source.read(leaf, is_unchanged).await? {
            pages.entry(page.index_in_leaf()).or_insert(bytes);
        }
    }
    let hash_page = |(index, bytes): (u8, Bytes)| {
        (index, (bytes[..] != [0; PAGE_SIZE]).then(|| ContentHash::of(&bytes)), bytes)
    };
    let changed = spawn_blocking(move || pages.into_iter().map(hash_page).collect()).await?;
    Ok(Hashed { leaf, weight, inherited, changed })
}

/// Gives each page a slot: its old one if it is unchanged, or that of an equal page, or one in a
/// new chunk.
fn deduplicate(hashed: Hashed, index: &mut PageIndex) -> Placed {
    let mut pages = BTreeMap::new();
    for (page, hash, page_slot) in hashed.inherited {
        index.insert(hash, &page_slot);
        pages.insert(page, (hash, page_slot));
    }
    let (mut unpacked, mut reused) = (Vec::new(), Vec::new());
    for (page, hash, bytes) in hashed.changed {
        let Some(hash) = hash else {
            pages.remove(&page);
            continue;
        };
        if pages.get(&page).is_none_or(|(old, _)| *old != hash) {
            let page_slot = index.get(&hash).unwrap_or_else(|| {
                let page_slot = append(&mut unpacked, bytes.clone());
                index.insert_new(hash, &page_slot);
                page_slot
            });
            pages.insert(page, (hash, page_slot));
        }
        reused.extend(pages[&page].1.older_chunk().map(|chunk| (page, chunk, bytes)));
    }
    Placed { leaf: NewLeaf { number: hashed.leaf, pages }, weight: hashed.weight, unpacked, reused }
}

/// Reads back the older chunks that the leaf would reuse, if there is a verifier.
fn read_back(
    placed: Placed,
    verifier: Option<&Arc<ReuseVerifier>>,
) -> impl Future<Output = Result<Placed>> + use<> {
    let chunks = placed.reused.iter().map(|&(_, chunk, _)| chunk);
    let check = verifier.map(|verifier| tokio::spawn(verifier.check(chunks.collect())));
    async move {
        if let Some(check) = check {
            check.await??;
        }
        Ok(placed)
    }
}

/// Moves the pages that would reuse a damaged chunk into new chunks.
fn avoid_damage(mut placed: Placed, verifier: Option<&Arc<ReuseVerifier>>) -> Placed {
    for (page, (at, _), bytes) in placed.reused.drain(..) {
        if verifier.is_some_and(|verifier| verifier.is_damaged(at))
            && let Some((_, page_slot)) = placed.leaf.pages.get_mut(&page)
        {
            *page_slot = append(&mut placed.unpacked, bytes);
        }
    }
    placed
}

/// Adds a page to the leaf's last new chunk, or starts another if that is full.
fn append(unpacked: &mut Vec<Unpacked>, page: Bytes) -> PageSlot {
    let (cell, mut pages) =
        unpacked.pop_if(|(_, pages)| pages.len() < CHUNK_PAGES).unwrap_or_default();
    let slot = pages.len().try_into().expect("a chunk has few pages");
    pages.push(page);
    unpacked.push((cell.clone(), pages));
    PageSlot { chunk: cell, slot, is_new: true }
}

fn encode(unpacked: Vec<Unpacked>, coding: Coding) -> Vec<NewChunk> {
    unpacked.into_iter().map(|(cell, pages)| (cell, coding.encode(&pages.concat()))).collect()
}
