//! Turns a base map and a stream of changed pages into a new map.
//!
//! Batches of leaves flow through a pipeline, a bounded number at a time: hash (in parallel),
//! deduplicate (in order), encode (in parallel) and assemble (in order). Packs are uploaded in the
//! background after that. With a verifier, the chunks that deduplication chose are read back (in
//! parallel) before the encoding.

use std::pin::pin;
use std::sync::Arc;
use std::{io, thread};

use bytes::Bytes;
use futures::{Stream, TryFutureExt, TryStreamExt};
use tokio::task::spawn_blocking;

use super::assemble::{Assembler, Destination, NewChunk, NewLeaf};
use super::changes::{Changes, batches};
use super::dedup::{ChunkCell, Dedup, LeafSlots, PageIndex, PageSlot, page_slots, zero_leaf};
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

/// A leaf after the hashing step.
struct Hashed {
    leaf: LeafNo,
    weight: u64,
    /// The pages that a local base has in this leaf.
    inherited: LeafSlots,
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
    let batches = batches(changes, pages, copied)
        .map_ok(|batch| {
            tokio::spawn(load_and_hash(batch, base.clone())).map_ok_or_else(failed, |r| r)
        })
        .try_buffered(if matches!(base, Base::Zero) {
            2 * cores
        } else {
            PARALLEL_READS.max(cores)
        })
        .map_ok(|batch| {
            read_back(batch.into_iter().map(|leaf| deduplicate(leaf, index)).collect(), verifier)
        })
        .try_buffered(if verifier.is_some() { PARALLEL_READS } else { 1 })
        .map_ok(|mut batch| {
            batch.iter_mut().for_each(|placed| avoid_damage(placed, verifier));
            let encoded = batch.into_iter().map(move |placed| encode(placed, coding));
            spawn_blocking(move || encoded.collect::<Vec<_>>()).err_into()
        })
        .try_buffered(4 * cores);

    let mut assembler = Assembler::new(
        Destination { packer, nodes, encrypted_chunks, verifier, coding },
        pages,
        local,
    );
    let mut batches = pin!(batches);
    while let Some(batch) = batches.try_next().await? {
        for (leaf, chunks, weight) in batch {
            assembler.add(leaf, chunks).await?;
            progress.advance(weight);
        }
    }
    assembler.finish(store, salt).await
}

fn failed<T>(error: tokio::task::JoinError) -> Result<T> {
    Err(error.into())
}

/// Loads what the base has in a batch's leaves, and hashes the pages that are to be written.
async fn load_and_hash(mut batch: Vec<Changes>, base: Base) -> Result<Vec<Hashed>> {
    if let Base::Local(map) = &base {
        map.preload(batch.iter().map(|changes| changes.leaf).collect()).await?;
    }
    let mut inherited = Vec::new();
    for Changes { leaf, pages, .. } in &mut batch {
        if let Base::Local(map) = &base
            && let Some(old) = map.leaf(*leaf).await?
        {
            inherited.push(page_slots(&old).await?);
        } else {
            inherited.push(zero_leaf());
        }
        if let Base::Foreign(source) = &base {
            let is_unchanged = |page: PageNo| !pages.contains_key(&page.index_in_leaf());
            for (page, bytes) in source.read(*leaf, is_unchanged).await? {
                pages.entry(page.index_in_leaf()).or_insert(bytes);
            }
        }
    }
    Ok(spawn_blocking(move || hash(batch, inherited)).await?)
}

fn hash(batch: Vec<Changes>, inherited: Vec<LeafSlots>) -> Vec<Hashed> {
    let pages = batch.iter().flat_map(|changes| changes.pages.values());
    let pages: Vec<_> = pages.filter_map(|page| unless_zero(page)).collect();
    let mut hashes = ContentHash::of_pages(&pages).into_iter();
    let mut with_hash = |(index, bytes): (u8, Bytes)| {
        (index, unless_zero(&bytes).and_then(|_| hashes.next()), bytes)
    };
    let hashed = |(Changes { leaf, pages, weight }, inherited)| Hashed {
        leaf,
        weight,
        inherited,
        changed: pages.into_iter().map(&mut with_hash).collect(),
    };
    batch.into_iter().zip(inherited).map(hashed).collect()
}

fn unless_zero(page: &[u8]) -> Option<&[u8; PAGE_SIZE]> {
    Some(page.try_into().expect("runs are cut into pages")).filter(|&it| it != &[0; PAGE_SIZE])
}

/// Gives each page a slot: its old one if it is unchanged, or that of an equal page, or one in a
/// new chunk.
fn deduplicate(hashed: Hashed, index: &mut PageIndex) -> Placed {
    let mut pages = hashed.inherited;
    index.insert_leaf(&pages);
    let (mut unpacked, mut reused) = (Vec::new(), Vec::new());
    for (page, hash, bytes) in hashed.changed {
        let entry = &mut pages[usize::from(page)];
        entry.take_if(|(old, _)| Some(*old) != hash);
        let Some(hash) = hash else { continue };
        let (_, page_slot) = entry.get_or_insert_with(|| {
            let page_slot = index.get(&hash).unwrap_or_else(|| {
                let page_slot = append(&mut unpacked, bytes.clone());
                index.insert_new(hash, &page_slot);
                page_slot
            });
            (hash, page_slot)
        });
        reused.extend(page_slot.older_chunk().map(|chunk| (page, chunk, bytes)));
    }
    Placed { leaf: NewLeaf { number: hashed.leaf, pages }, weight: hashed.weight, unpacked, reused }
}

/// Reads back the older chunks that the batch would reuse, if there is a verifier.
fn read_back(
    batch: Vec<Placed>,
    verifier: Option<&Arc<ReuseVerifier>>,
) -> impl Future<Output = Result<Vec<Placed>>> + use<> {
    let reused = batch.iter().flat_map(|placed| &placed.reused);
    let chunks: Vec<_> = reused.map(|&(_, chunk, _)| chunk).collect();
    let check = verifier.filter(|_| !chunks.is_empty()).map(|it| tokio::spawn(it.check(chunks)));
    async move {
        if let Some(check) = check {
            check.await??;
        }
        Ok(batch)
    }
}

/// Moves the pages that would reuse a damaged chunk into new chunks.
fn avoid_damage(placed: &mut Placed, verifier: Option<&Arc<ReuseVerifier>>) {
    for (page, (at, _), bytes) in placed.reused.drain(..) {
        if verifier.is_some_and(|verifier| verifier.is_damaged(at))
            && let Some((_, page_slot)) = &mut placed.leaf.pages[usize::from(page)]
        {
            *page_slot = append(&mut placed.unpacked, bytes);
        }
    }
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

/// Compresses a leaf's new chunks. Returns them with the leaf and its weight.
fn encode(placed: Placed, coding: Coding) -> (NewLeaf, Vec<NewChunk>, u64) {
    let encode = |(cell, pages): Unpacked| (cell, coding.encode_pages(&pages));
    (placed.leaf, placed.unpacked.into_iter().map(encode).collect(), placed.weight)
}
