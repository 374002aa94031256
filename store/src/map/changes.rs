//! The first step of writing a page map: groups a stream of changed pages by leaf, and the leaves
//! into batches.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::pin::Pin;
use std::{io, vec};

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, future, stream};

use super::{LEAF_BYTES, LeafNo, PAGE_SIZE, PageNo, PageRun};
use crate::{Error, Result};

/// The most leaves in a batch. A leaf with a few changed pages is too little work for a task or a
/// request of its own.
const MAX_BATCH_LEAVES: usize = 32;

/// One leaf's changed pages, by their index in it.
pub(super) struct Changes {
    pub leaf: LeafNo,
    pub pages: BTreeMap<u8, Bytes>,
    /// This leaf's share of the progress bar.
    pub weight: u64,
}

/// The changed pages and the copied leaves that are not in a batch yet.
struct Remaining<S: Stream> {
    changed: Pin<Box<stream::Peekable<S>>>,
    copied: Peekable<vec::IntoIter<LeafNo>>,
}

/// Groups the changed pages of a map of `pages` pages, and merges in the leaves that are `copied`
/// whether they changed or not. A batch ends once it has over half a leaf's worth of pages.
pub(super) fn batches(
    runs: impl Stream<Item = io::Result<PageRun>> + Send,
    pages: u32,
    copied: Vec<LeafNo>,
) -> impl Stream<Item = Result<Vec<Changes>>> + Send {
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
    let changed = Box::pin(runs.map_err(Error::Source).and_then(split).try_flatten().peekable());
    stream::try_unfold(Remaining { changed, copied: copied.into_iter().peekable() }, next_batch)
}

async fn next_batch<S: Stream<Item = Result<(PageNo, Bytes)>>>(
    mut remaining: Remaining<S>,
) -> Result<Option<(Vec<Changes>, Remaining<S>)>> {
    let (mut batch, mut weight) = (Vec::new(), 0);
    while batch.len() < MAX_BATCH_LEAVES
        && weight <= LEAF_BYTES / 2
        && let Some(changes) = remaining.next_leaf().await?
    {
        weight += changes.weight;
        batch.push(changes);
    }
    Ok((!batch.is_empty()).then_some((batch, remaining)))
}

impl<S: Stream<Item = Result<(PageNo, Bytes)>>> Remaining<S> {
    async fn next_leaf(&mut self) -> Result<Option<Changes>> {
        let Self { changed, copied } = self;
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
        Ok(Some(Changes { leaf, pages, weight }))
    }
}
