//! Stores a snapshot of a running VM, in three steps.
//!
//! [`Prepared::new`] checks the name and what the snapshot can build on. The caller then sends
//! [`Prepared::capture_request`] to the VMM, and passes the answer to [`Prepared::store`]. The VM
//! is paused only during the second step, unless it is to be stopped: then it stays paused to the end.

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

/// The snapshot that a user has asked for.
pub struct Request {
    pub name: Name,
    pub labels: Labels,
    pub if_taken: IfTaken,
    /// Whether the VM is stopped after this snapshot. The only good copy of its pages may go with
    /// it, so the whole snapshot is read back first.
    pub is_last: bool,
}

/// Where a VM came from, which decides what need not be read or stored again.
pub struct Lineage {
    /// The page maps that the VM started from.
    pub layout: Layout,
    /// The store that holds the layout's maps, and so every page that the VM has not written.
    pub source: Store,
    /// The snapshot that the VM was restored from.
    pub origin: Option<SnapshotId>,
    /// The VM's latest snapshot, or else its origin.
    pub parent: Option<SnapshotId>,
    /// A hash that is equal for VMs that booted the same files, and so are likely to have pages in
    /// common.
    pub family: Option<ContentHash>,
}

/// A stored map that the VM's memory or one of its disks started out as.
pub(crate) struct Base {
    pub map: MapReader,
    /// The pages of the map that this host has loaded.
    pub copy: Option<Arc<HostCopy>>,
    /// Whether the map was found intact in the store that is being written, so that the new
    /// snapshot can refer to it.
    pub is_reusable: bool,
}

/// A snapshot that has passed the checks that need no capture. The store has no new name until
/// `store` succeeds.
///
/// A snapshot is never in a worse state than its VM. Each stored page that it refers to, and that
/// the host has too, is read back first. A snapshot that ends the VM or replaces another snapshot
/// has all of its pages read back. Damaged pages are stored again from memory, or else the snapshot
/// fails.
pub struct Prepared {
    draft: Draft,
    request: Request,
    lineage: Lineage,
    /// The VM's bases, by the names that their maps have in the new snapshot.
    bases: BTreeMap<String, Base>,
    /// The id and the maps of the VM's latest snapshot, if that is intact in the store that is
    /// being written. The capture is then incremental.
    latest: Option<(SnapshotId, BTreeMap<String, MapReader>)>,
}

impl Prepared {
    /// Does all that can fail before the VM is paused. `loaded` has the VM's bases on this host.
    pub async fn new(
        lineage: Lineage,
        loaded: Option<LazyMemory>,
        store: &Store,
        request: Request,
        progress: &Progress,
    ) -> Result<Self, Error> {
        let bases = bases(&lineage, loaded).await?;
        if let Some(base) = bases.values().next().filter(|_| lineage.source.is_same_as(store)) {
            // Check first that the VM's store is reachable. If it is only unmounted, a draft would
            // create a new store in its place.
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

    /// Reads the bases back, and notes which of them the new snapshot can refer to.
    async fn check_bases(&mut self, progress: &Progress) -> Result<(), mvm_store::Error> {
        let is_whole = self.destroys_a_copy();
        for base in self.bases.values_mut() {
            let scope = if is_whole { Scope::Whole } else { base.held() };
            base.is_reusable = self.draft.can_build_on(&base.map, scope, progress).await?;
        }
        Ok(())
    }

    /// Reads back the maps of snapshot `id`. Returns `None` if that snapshot has lost its name or
    /// is damaged.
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

    /// The request to send to the VMM. `overlays` has a new overlay for each writable disk.
    pub fn capture_request(&self, overlays: Vec<Overlay>) -> CaptureRequest {
        let since = self.latest.as_ref().map(|(id, _)| id.to_string());
        CaptureRequest { since, hold: self.request.is_last, overlays, reads_frozen_base: true }
    }

    /// Stores the VMM's answer, and publishes the snapshot. Afterwards, have the VMM keep the
    /// capture under the snapshot's id, so that the next one can be incremental.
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

    /// Stores the disks and the memory. The disks go first, so that pages of the memory can be
    /// deduplicated against theirs.
    async fn write_maps(&mut self, captured: Captured, progress: &Progress) -> Result<Maps, Error> {
        let Captured { is_incremental, pages, frozen, stream, freed, disks, .. } = captured;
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
        let runs = transfer::memory(stream, frozen, (&pages, &freed), base)
            .map_err(mvm_store::Error::Source)?;
        let root = self.write_map(MEMORY, layout.config.pages(), runs, progress).await?;
        maps.insert(MEMORY.to_owned(), root);

        self.draft.leave_damaged_packs(&mut maps, progress).await?;
        if self.request.is_last {
            self.draft.check_maps(&maps, progress).await?;
        }
        Ok(maps)
    }

    /// Stores one map as `changes` over its base. If the base cannot be referred to, its pages are
    /// stored again too.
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

    /// Tells the draft of pages that the store has already, so that it can deduplicate against
    /// them. An incremental capture skips a disk whose index would cost more than `changed_pages`
    /// can save.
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
            // Much of a guest's memory is its page cache of the disks. But indexing a disk reads
            // all of its leaves.
            let is_worth_it =
                self.latest.is_none() || base.root().leaves().count() as u64 <= changed_pages;
            if is_worth_it {
                self.draft.learn_map(&base).await;
            }
        }
    }
}

impl Base {
    /// The part of the map to read back: the pages that this host has loaded, or all of them if
    /// that is unknown.
    pub fn held(&self) -> Scope {
        self.copy.clone().map_or(Scope::Whole, |copy| Scope::Held { base: self.map.clone(), copy })
    }
}

/// Pairs each map that the VM started from with its base on this host.
pub(crate) async fn bases(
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

/// Finds the pages that a base's memfd has. The file comes from the VMM, so it is untrusted.
fn host_copy(file: Fd, pages: u32) -> Option<Arc<HostCopy>> {
    let file: File = file.into_owned().ok()?;
    let present = PageSet::with_data_in(&file).ok().filter(|it| it.fits(pages))?;
    Some(Arc::new(HostCopy::new(file, present.runs(u32::MAX).map(PageRange::numbers))))
}
