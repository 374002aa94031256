//! Writes a snapshot's working set from a trace.

use std::collections::{BTreeMap, HashMap, HashSet};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::task::spawn_blocking;

use super::{SetKey, Touch, Trace, WorkingSet};
use crate::chunk::Coding;
use crate::crypto::Secret;
use crate::lease::Lease;
use crate::map::CHUNK_PAGES;
use crate::packer::Packer;
use crate::store::PARALLEL_READS;
use crate::{Error, LeafNo, MapReader, PAGE_SIZE, PageNo, Progress, Result, Store, key};

type Pages = HashMap<(u8, PageNo), Bytes>;

impl Store {
    /// Replaces a snapshot's working set, and returns how many bytes the store grew by. The pages
    /// are read from `maps`, which `touches` refer to by position. Each touch's `is_zero` is set
    /// from the maps too.
    pub async fn write_working_set(
        &self,
        key: SetKey,
        maps: &[MapReader],
        mut touches: Vec<Touch>,
        progress: &Progress,
    ) -> Result<u64> {
        let mut seen = HashSet::new();
        touches.retain(|touch| seen.insert((touch.map, touch.page)));
        touches.truncate(Trace::MAX_PAGES);
        let mut pages = read_pages(maps, &touches, progress).await?;
        let mut ordered = Vec::new();
        for touch in &mut touches {
            let page = pages.remove(&(touch.map, touch.page));
            touch.is_zero = page.is_none();
            ordered.extend(page);
        }

        let mut packer = Packer::new(self.clone(), Lease::begin(self, None).await?).priming();
        let coding =
            Coding { compress: self.config().compress, salt: key.secret.map(|_| Secret::random()) };
        let packed = async {
            let groups: Vec<Vec<Bytes>> = ordered.chunks(CHUNK_PAGES).map(Vec::from).collect();
            let encode = |pages: Vec<Bytes>| spawn_blocking(move || coding.encode_pages(&pages));
            let mut encoded = stream::iter(groups).map(encode).buffered(PARALLEL_READS);
            let mut chunks = Vec::new();
            while let Some((reference, chunk)) = encoded.try_next().await? {
                chunks.push((packer.add(&chunk).await?, reference));
            }
            packer.flush().await?;
            packer.lease.confirm().await.map(|()| chunks)
        };
        let chunks = match packed.await {
            Ok(chunks) => chunks,
            Err(error) => {
                packer.delete_written().await;
                return Err(error);
            }
        };
        let trace = Trace { maps: maps.iter().map(|map| map.root().content()).collect(), touches };
        let index = WorkingSet { trace, chunks }.encode(key);
        let added = packer.written_bytes() + index.len() as u64;
        packer.lease.commit(self.backend().write(&key::working_set(key.id), index)).await?;
        packer.lease.release().await;
        Ok(added)
    }
}

/// Reads the touched pages, and leaves out those that are zero.
async fn read_pages(maps: &[MapReader], touches: &[Touch], progress: &Progress) -> Result<Pages> {
    let mut leaves: BTreeMap<(u8, LeafNo), HashSet<PageNo>> = BTreeMap::new();
    for touch in touches {
        leaves.entry((touch.map, touch.page.leaf())).or_default().insert(touch.page);
    }
    progress.expect((touches.len() * PAGE_SIZE) as u64);
    let read = |((index, leaf), wanted): ((u8, LeafNo), HashSet<PageNo>)| {
        let (map, weight) = (maps.get(usize::from(index)).cloned(), wanted.len() * PAGE_SIZE);
        let task = tokio::spawn(async move {
            let map = map.ok_or_else(|| Error::Invalid("a page lies in no map".to_owned()))?;
            let Some(leaf) = map.leaf(leaf).await? else { return Ok(Vec::new()) };
            let pages = leaf.read(|page| wanted.contains(&page)).await?.into_iter();
            // Copy the page, so that the rest of its chunk can be freed.
            let keep =
                |(page, bytes): (PageNo, Bytes)| ((index, page), Bytes::copy_from_slice(&bytes));
            Ok::<_, Error>(pages.filter(|(page, _)| wanted.contains(page)).map(keep).collect())
        });
        async move { task.await?.inspect(|_| progress.advance(weight as u64)) }
    };
    let pages =
        stream::iter(leaves).map(read).buffer_unordered(PARALLEL_READS).try_concat().await?;
    Ok(pages.into_iter().collect())
}
