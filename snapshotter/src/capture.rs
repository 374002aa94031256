//! Takes a snapshot of a running VMM, in three steps. The VM stands still only during the second.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::SystemTime;

use futures::{Stream, stream};
use mvm_store::{ContentHash, Draft, IfTaken, Labels, Manifest, MapReader, MapRoot, Name};
use mvm_store::{HostCopy, PageRun, Progress, Published, Scope, SnapshotId, Store};
use mvm_vmm::{CaptureRequest, Captured, LazyMemory, Overlay, PageRange, PageSet};
use mvm_wire::Fd;
use tokio::task::spawn_blocking;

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

/// A stored map that the VM's memory or one of its disks started out as.
struct Base {
    map: MapReader,
    /// The pages of it that this host has loaded.
    copy: Option<Arc<HostCopy>>,
    /// It was found sound in the store that is being written, so the new snapshot can refer to it.
    is_reusable: bool,
}

/// A snapshot that has been found possible. Until `store` succeeds, the store has no new name.
///
/// A snapshot is never worse than its VM: each stored page that it refers to, and that the host has
/// too, is read back first. One that ends the VM, or replaces another snapshot, has all of its
/// pages read back. What is damaged is stored afresh from memory, or else the snapshot fails.
pub struct Prepared {
    draft: Draft,
    request: Request,
    lineage: Lineage,
    /// By the names that their successors have in the new snapshot.
    bases: BTreeMap<String, Base>,
    /// The VM's latest snapshot, if that is sound in the store that is being written.
    latest: Option<(SnapshotId, BTreeMap<String, MapReader>)>,
}

impl Prepared {
    /// Does all that can fail without the VM's help. `loaded` is what the VM has mapped of its bases.
    pub async fn new(
        lineage: Lineage,
        loaded: Option<LazyMemory>,
        store: &Store,
        request: Request,
        progress: &Progress,
    ) -> Result<Self, Error> {
        let bases = bases(&lineage, loaded).await?;
        if let Some(base) = bases.values().next().filter(|_| lineage.source.is_same_as(store)) {
            // A draft would begin a new store where one that this VM needs is only away for now.
            match base.map.check_store().await {
                Err(error) if !error.is_damage() => return Err(error.into()),
                _ => {}
            }
        }
        let mut draft = store.draft(request.name.clone(), request.if_taken).await?;
        draft.verify_reused();
        let parent = lineage.parent.filter(|&id| lineage.origin != Some(id) && !request.is_last);
        let mut prepared = Self { draft, request, lineage, bases, latest: None };
        if let Some(id) = parent {
            prepared.latest = prepared.verified_maps(store, id, progress).await?.map(|it| (id, it));
        }
        if prepared.latest.is_none() {
            prepared.check_bases(progress).await?;
        }
        Ok(prepared)
    }

    /// Whether the snapshot takes the place of the VM or of another snapshot.
    fn destroys_a_copy(&self) -> bool {
        self.request.is_last || self.draft.replaces_a_name()
    }

    async fn check_bases(&mut self, progress: &Progress) -> Result<(), mvm_store::Error> {
        let is_whole = self.destroys_a_copy();
        for base in self.bases.values_mut() {
            let scope = if is_whole { Scope::Whole } else { base.held() };
            base.is_reusable = self.draft.can_build_on(&base.map, scope, progress).await?;
        }
        Ok(())
    }

    /// The maps of snapshot `id`, unless it has lost its name or is damaged.
    async fn verified_maps(
        &mut self,
        store: &Store,
        id: SnapshotId,
        progress: &Progress,
    ) -> Result<Option<BTreeMap<String, MapReader>>, mvm_store::Error> {
        let Ok(Some(snapshot)) = store.with_id(id).await else { return Ok(None) };
        let is_whole = self.destroys_a_copy() || !self.lineage.source.is_same_as(store);
        let mut maps = BTreeMap::new();
        for (name, root) in snapshot.manifest.maps {
            let map = MapReader::new(store.clone(), root);
            let scope =
                self.bases.get(&name).filter(|_| !is_whole).map_or(Scope::Whole, Base::held);
            if !self.draft.can_build_on(&map, scope, progress).await? {
                return Ok(None);
            }
            maps.insert(name, map);
        }
        Ok(Some(maps))
    }

    /// What to ask of the VMM.
    pub fn capture_request(&self, overlays: Vec<Overlay>) -> CaptureRequest {
        let since = self.latest.as_ref().map(|(id, _)| id.to_string());
        CaptureRequest { since, hold: self.request.is_last, overlays }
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
        if self.latest.take_if(|_| !is_incremental).is_some() {
            self.check_bases(progress).await?;
        }
        let layout = self.lineage.layout.clone();
        if layout.disks.iter().filter(|(shape, _)| !shape.read_only).count() != disks.len() {
            return Err(mvm_wire::Error::Malformed("it has other disks".to_owned()).into());
        }
        progress.expect(pages.bytes());
        self.index_stored_pages(pages.len()).await;

        let (mut maps, mut disks) = (Maps::new(), disks.into_iter());
        for (index, (shape, map)) in layout.disks.iter().enumerate() {
            let name = disk_name(index);
            let shared = self.reusable_map(&name);
            let changes = if shape.read_only { None } else { disks.next() };
            let root = match (changes, &shared) {
                (Some(changes), shared) => {
                    let base = shared.as_ref().map(MapReader::root).or(map.as_ref());
                    let (runs, bytes) =
                        transfer::disk(changes, base).map_err(mvm_store::Error::Source)?;
                    progress.expect(bytes);
                    self.write_map(&name, shape.pages, runs, progress).await?
                }
                (None, Some(shared)) => shared.root().clone(),
                (None, None) => {
                    self.write_map(&name, shape.pages, stream::empty(), progress).await?
                }
            };
            maps.insert(name, root);
        }
        let shared = self.reusable_map(MEMORY);
        let base = shared.as_ref().map(MapReader::root).or(layout.memory.as_ref());
        let runs =
            transfer::memory(stream, (&pages, &freed), base).map_err(mvm_store::Error::Source)?;
        let root = self.write_map(MEMORY, layout.config.pages(), runs, progress).await?;
        maps.insert(MEMORY.to_owned(), root);

        self.draft.leave_damaged_packs(&mut maps, progress).await?;
        if self.request.is_last {
            self.draft.check_maps(&maps, progress).await?;
        }
        Ok(maps)
    }

    async fn write_map(
        &mut self,
        name: &str,
        pages: u32,
        changes: impl Stream<Item = io::Result<PageRun>> + Send,
        progress: &Progress,
    ) -> Result<MapRoot, mvm_store::Error> {
        match (self.reusable_map(name), self.bases.get(name)) {
            (None, Some(Base { map, copy, .. })) => {
                self.draft.write_map_afresh((map, copy.clone()), changes, progress).await
            }
            (shared, _) => self.draft.write_map(pages, shared.as_ref(), changes, progress).await,
        }
    }

    /// The map that the changes are relative to, if the new snapshot can refer to it.
    fn reusable_map(&self, name: &str) -> Option<MapReader> {
        match &self.latest {
            Some((_, maps)) => maps.get(name).cloned(),
            None => self.bases.get(name).filter(|it| it.is_reusable).map(|it| it.map.clone()),
        }
    }

    /// Learns what the store has already, as far as that is worth it for so many pages.
    async fn index_stored_pages(&mut self, changed_pages: u64) {
        let Lineage { origin, parent, family, .. } = self.lineage;
        if self.latest.is_none() {
            let base = self.reusable_map(MEMORY);
            let mut learned = false;
            if let Some(parent) = parent.filter(|&id| base.is_none() || origin != Some(id)) {
                learned = self.draft.learn(parent, base.as_ref()).await;
            }
            if !learned && let Some(family) = family {
                self.draft.learn_latest(family).await;
            }
        }
        for index in 0..self.lineage.layout.disks.len() {
            let Some(base) = self.reusable_map(&disk_name(index)) else { continue };
            // Much of a guest's memory is its cache of these. Learning one reads all its leaves.
            let is_worth_it =
                self.latest.is_none() || base.root().leaves().count() as u64 <= changed_pages;
            if is_worth_it {
                self.draft.learn_map(&base).await;
            }
        }
    }
}

impl Base {
    /// The pages that the VM has on this host. If that is unknown, it may be all.
    fn held(&self) -> Scope<'_> {
        self.copy.as_deref().map_or(Scope::Whole, |copy| Scope::Held { base: &self.map, copy })
    }
}

async fn bases(
    Lineage { layout, source, .. }: &Lineage,
    loaded: Option<LazyMemory>,
) -> Result<BTreeMap<String, Base>, mvm_store::Error> {
    let disks = layout.disks.iter().enumerate().map(|(index, (_, map))| (disk_name(index), map));
    let maps: Vec<(String, MapRoot)> = [(MEMORY.to_owned(), &layout.memory)]
        .into_iter()
        .chain(disks)
        .filter_map(|(name, map)| Some((name, map.clone()?)))
        .collect();
    let mut regions = loaded.map(|it| it.regions).unwrap_or_default().into_iter();
    let mut bases = BTreeMap::new();
    for (name, root) in maps {
        let (file, pages) = (regions.next().map(|region| region.base), root.pages());
        let copy = spawn_blocking(move || host_copy(file?, pages)).await?;
        let map = MapReader::new(source.clone(), root);
        bases.insert(name, Base { map, copy, is_reusable: false });
    }
    Ok(bases)
}

/// The file comes from the VMM, so it may be anything.
fn host_copy(file: Fd, pages: u32) -> Option<Arc<HostCopy>> {
    let file: File = file.into_owned().ok()?;
    let present = PageSet::with_data_in(&file).ok().filter(|it| it.fits(pages))?;
    Some(Arc::new(HostCopy::new(file, present.runs(u32::MAX).map(PageRange::numbers))))
}
