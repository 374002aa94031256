//! Turns what a clone has touched into its snapshot's working set.

use std::collections::HashSet;
use std::pin::pin;

use futures::TryStreamExt;
use mvm_store::{
    ContentHash, MapReader, PAGE_SIZE, PageNo, Progress, SetKey, SnapshotId, Store, Touch,
};
use mvm_vmm::Captured;

use crate::{Error, Layout, transfer};

pub struct Recorded {
    pub pages: usize,
    pub written_pages: usize,
    pub stored_bytes: u64,
}

/// `touches` refer to the layout's maps by position. `captured` is the clone afterwards, in full.
pub async fn record(
    store: &Store,
    snapshot: SnapshotId,
    layout: &Layout,
    mut touches: Vec<Touch>,
    captured: Captured,
    progress: &Progress,
) -> Result<Recorded, Error> {
    let reader = |(_, root)| MapReader::new(store.clone(), root);
    let maps: Vec<MapReader> = layout.maps().into_iter().map(reader).collect();
    let written = match maps.first() {
        Some(memory) => changed_pages(memory, captured).await?,
        None => HashSet::new(),
    };
    for touch in touches.iter_mut().filter(|touch| touch.map == 0) {
        touch.is_written = written.contains(&touch.page);
    }
    let (pages, written_pages) = (touches.len(), touches.iter().filter(|it| it.is_written).count());
    let stored_bytes = store
        .write_working_set(
            SetKey::new(snapshot, maps.iter().map(MapReader::root)),
            &maps,
            touches,
            progress,
        )
        .await?;
    Ok(Recorded { pages, written_pages, stored_bytes })
}

/// KVM asks for write access even when a guest only reads, so a page's own copy proves nothing.
async fn changed_pages(base: &MapReader, captured: Captured) -> mvm_store::Result<HashSet<PageNo>> {
    let runs = transfer::memory(captured.stream, (&captured.pages, &captured.freed), None);
    let mut runs = pin!(runs.map_err(mvm_store::Error::Source)?.map_err(mvm_store::Error::Source));
    let (mut changed, zero) = (HashSet::new(), ContentHash::of(&[0; PAGE_SIZE]));
    while let Some(run) = runs.try_next().await? {
        for (page, bytes) in (run.first.0..).map(PageNo).zip(run.data.chunks(PAGE_SIZE)) {
            let leaf = base.leaf(page.leaf()).await?;
            let old = leaf.and_then(|leaf| leaf.pages().find(|&(listed, ..)| listed == page));
            if old.map_or(zero, |(_, hash, _)| hash) != ContentHash::of(bytes) {
                changed.insert(page);
            }
        }
    }
    Ok(changed)
}
