//! Stores the pages that a clone has touched as its snapshot's working set, which later restores
//! prefetch.

use std::collections::HashSet;
use std::pin::pin;

use futures::TryStreamExt;
use mvm_store::{
    ContentHash, MapReader, PAGE_SIZE, PageNo, Progress, SetKey, SnapshotId, Store, Touch,
};
use mvm_vmm::Captured;

use crate::{Error, Layout, transfer};

/// The size of a working set that was stored.
pub struct Recorded {
    pub pages: usize,
    pub written_pages: usize,
    pub stored_bytes: u64,
}

/// Stores `touches` as the working set of `snapshot`, and marks the pages that the clone changed.
///
/// A touch refers to one of the layout's maps by its position. `captured` is a full capture of the
/// clone after the recording.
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

/// The captured pages whose hashes differ from the base's. KVM may ask for write access when a
/// guest only reads, so a private copy of a page does not prove that it was written.
async fn changed_pages(base: &MapReader, captured: Captured) -> mvm_store::Result<HashSet<PageNo>> {
    let runs = transfer::memory(
        captured.stream,
        captured.frozen,
        (&captured.pages, &captured.freed),
        None,
    );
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
