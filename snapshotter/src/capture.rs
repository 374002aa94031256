//! Takes a snapshot of a running VMM, in three steps. The VM stands still only during the second.

use std::collections::BTreeMap;
use std::time::SystemTime;

use futures::stream;
use mvm_store::{ContentHash, Draft, IfTaken, Labels, Manifest, MapReader, MapRoot, Name};
use mvm_store::{Progress, Published, SnapshotId, Store};
use mvm_vmm::{CaptureOrder, Captured, Overlay};

use crate::layout::{MEMORY, disk_name};
use crate::{Error, Layout, transfer};

type Maps = BTreeMap<String, MapRoot>;

pub struct Request {
    pub name: Name,
    pub labels: Labels,
    pub if_taken: IfTaken,
    /// The VM is about to be stopped, and with it goes the only good copy of its pages.
    pub is_last: bool,
}

/// Where a VM came from, which decides what need not be read or stored again.
pub struct Lineage {
    pub layout: Layout,
    /// Holds the layout's maps, and so all that the VM has not written.
    pub source: Store,
    /// The snapshot that the VM was restored from.
    pub origin: Option<SnapshotId>,
    /// The VM's latest snapshot, or else its origin.
    pub parent: Option<SnapshotId>,
    /// Equal for VMs that booted alike, and so are likely to have pages in common.
    pub family: Option<ContentHash>,
}

/// A snapshot that has been found possible. Until `store` succeeds, the store has no new name.
pub struct Prepared {
    draft: Draft,
    request: Request,
    lineage: Lineage,
    /// The new snapshot can refer to the chunks of the layout's maps.
    is_local: bool,
    /// The VM's latest snapshot, if that is whole in the store that is being written.
    latest: Option<(SnapshotId, BTreeMap<String, MapReader>)>,
}

impl Prepared {
    /// Does all that can fail without the VM's help.
    pub async fn new(lineage: Lineage, store: &Store, request: Request) -> Result<Self, Error> {
        let maps = lineage.layout.maps().into_iter();
        let maps: Vec<_> =
            maps.map(|(_, map)| MapReader::new(lineage.source.clone(), map)).collect();
        if let Some(map) = maps.last().filter(|_| lineage.source.is_same_as(store)) {
            // A draft would begin a new store where one that this VM needs is only away for now.
            map.check_store().await?;
        }
        let mut draft = store.draft(request.name.clone(), request.if_taken).await?;
        let is_local = maps.iter().all(|map| draft.can_share(map));
        for map in maps.iter().filter(|_| is_local) {
            draft.adopt(map).await?;
        }
        let mut latest = None;
        if request.is_last {
            // So it takes nothing on trust, as a snapshot that builds on the latest would.
            draft.verify_reused();
        } else if let Some(id) = lineage.parent.filter(|&id| lineage.origin != Some(id)) {
            latest = whole_maps(store, &mut draft, id).await.map(|maps| (id, maps));
        }
        Ok(Self { draft, request, lineage, is_local, latest })
    }

    /// What to ask of the VMM.
    pub fn order(&self, overlays: Vec<Overlay>) -> CaptureOrder {
        let since = self.latest.as_ref().map(|(id, _)| id.to_string());
        CaptureOrder { since, hold: self.request.is_last, overlays }
    }

    /// Stores what the VMM answered. Have it keep the capture under the new snapshot's id.
    pub async fn store(
        mut self,
        captured: Captured,
        progress: &Progress,
    ) -> Result<Published, Error> {
        let payload = captured.state.clone().into();
        let maps = match self.write_maps(captured, progress).await {
            Ok(maps) => maps,
            Err(error) => return Err(self.draft.discard(error).await),
        };
        let (created, parent, labels) =
            (SystemTime::now(), self.lineage.parent, self.request.labels);
        let manifest = Manifest { created, parent, labels, maps, payload };
        Ok(self.draft.publish(manifest, self.lineage.family).await?)
    }

    /// The disks go first, so that the memory's pages can be found among theirs.
    async fn write_maps(&mut self, captured: Captured, progress: &Progress) -> Result<Maps, Error> {
        let Captured { is_incremental, pages, stream, freed, disks, .. } = captured;
        self.latest.take_if(|_| !is_incremental);
        let layout = self.lineage.layout.clone();
        if layout.disks.iter().filter(|(shape, _)| !shape.read_only).count() != disks.len() {
            return Err(mvm_wire::Error::Malformed("it has other disks".to_owned()).into());
        }
        progress.expect(pages.bytes());
        self.learn(pages.len()).await?;

        let (mut maps, mut disks) = (Maps::new(), disks.into_iter());
        for (index, (shape, map)) in layout.disks.iter().enumerate() {
            let name = disk_name(index);
            let base = self.base(&name, map);
            let changes = if shape.read_only { None } else { disks.next() };
            let root = match (changes, &base) {
                (Some(changes), base) => {
                    let runs = transfer::disk(changes, base.as_ref().map(MapReader::root));
                    let (runs, bytes) = runs.map_err(mvm_store::Error::Source)?;
                    progress.expect(bytes);
                    self.draft.write_map(shape.pages, base.as_ref(), runs, progress).await?
                }
                (None, Some(base)) if self.is_local || self.latest.is_some() => base.root().clone(),
                (None, base) => {
                    self.draft
                        .write_map(shape.pages, base.as_ref(), stream::empty(), progress)
                        .await?
                }
            };
            maps.insert(name, root);
        }
        let base = self.base(MEMORY, &layout.memory);
        let runs = transfer::memory(stream, (&pages, &freed), base.as_ref().map(MapReader::root));
        let runs = runs.map_err(mvm_store::Error::Source)?;
        let root =
            self.draft.write_map(layout.config.pages(), base.as_ref(), runs, progress).await?;
        maps.insert(MEMORY.to_owned(), root);
        Ok(maps)
    }

    /// The map that the changes are relative to.
    fn base(&self, name: &str, original: &Option<MapRoot>) -> Option<MapReader> {
        match &self.latest {
            Some((_, maps)) => maps.get(name).cloned(),
            None => original.clone().map(|map| MapReader::new(self.lineage.source.clone(), map)),
        }
    }

    /// Learns what the store has already, as far as that is worth it for so many pages.
    async fn learn(&mut self, changed_pages: u64) -> Result<(), mvm_store::Error> {
        let Lineage { layout, origin, parent, family, .. } = &self.lineage;
        if self.latest.is_none() {
            let base = self.base(MEMORY, &layout.memory).filter(|_| self.is_local);
            let mut learned = false;
            if let Some(parent) = parent.filter(|&id| !self.is_local || *origin != Some(id)) {
                learned = self.draft.learn(parent, base.as_ref()).await;
            }
            if !learned && let Some(family) = *family {
                self.draft.learn_latest(family).await;
            }
        }
        for (index, (_, map)) in layout.disks.iter().enumerate() {
            let base = self.base(&disk_name(index), map);
            let Some(base) = base.filter(|_| self.is_local || self.latest.is_some()) else {
                continue;
            };
            // Much of a guest's memory is its cache of these. Learning one reads all its leaves.
            let is_worth_it =
                self.latest.is_none() || base.root().leaves().count() as u64 <= changed_pages;
            if is_worth_it {
                self.draft.learn_map(&base).await;
            }
        }
        Ok(())
    }
}

/// A snapshot that has lost its name or a pack is no ground to build on.
async fn whole_maps(
    store: &Store,
    draft: &mut Draft,
    id: SnapshotId,
) -> Option<BTreeMap<String, MapReader>> {
    let mut maps = BTreeMap::new();
    for (name, root) in store.with_id(id).await.ok()??.manifest.maps {
        let map = MapReader::new(store.clone(), root);
        draft.adopt(&map).await.ok()?;
        maps.insert(name, map);
    }
    Some(maps)
}
