//! Saves the memory and the state of a VM that goes to sleep, and reads them again when it wakes.
//! Its disks' changes stay in their files on the host.
//!
//! A clone that has written little keeps its base, and only its changed pages are stored, end to
//! end. It then wakes as a fork starts: it shares the base and its working set with the other
//! clones. Any other VM's memory is stored as a new base, which is paged in on demand.

use std::collections::BTreeMap;
use std::fs::File;
use std::future::ready;
use std::io;
use std::os::unix::fs::FileExt;

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use mvm_store::{Draft, Manifest, MapReader, MapRoot, Name, PAGE_SIZE, PageNo};
use mvm_store::{PageRun, Progress, Scope, SnapshotId, Store};
use mvm_vmm::{Backing, Captured, LazyMemory, PageRange, PageSet};
use serde::{Deserialize, Serialize};

use crate::capture::{Base, bases};
use crate::layout::MEMORY;
use crate::{Error, Lineage, transfer};

/// The most changed memory that is kept apart from the base. A wake reads all of it before the
/// guest runs.
const MAX_CHANGES: u64 = 32 << 20;
/// The name of [`SavedMachine::map`] in the manifest.
const SAVED: &str = "saved";
const PARALLEL_LEAVES: usize = 16;

/// What a VM's record keeps of its sleep. With the VM's bases, it is all that a wake needs, so a wake
/// reads no manifest and needs no tenant's key.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedMachine {
    /// The changed pages, and then an encoded [`Trailer`].
    map: MapRoot,
    changed_pages: u32,
}

/// The stored description of a sleeping machine. Its format cannot change.
#[derive(Serialize, Deserialize)]
struct Trailer {
    state: Vec<u8>,
    changed: Vec<PageRange>,
    freed: Vec<PageRange>,
}

/// The result of a sleep.
pub struct Slept {
    pub machine: SavedMachine,
    /// The memory's new base, with an id under which a working set can be learned for it.
    pub new_base: Option<(MapRoot, SnapshotId)>,
}

/// A [`SavedMachine`] that has been read from the store.
pub struct LoadedMachine {
    /// An encoded `MachineState`.
    pub state: Bytes,
    pub changed: PageSet,
    /// Begins with the `changed` pages, end to end.
    pub content: File,
    pub freed: PageSet,
}

/// A sleep that has passed the checks that need no capture.
///
/// The VM's process has the only copy of some pages, and a second copy of those that it has loaded.
/// All of these are read back from the store before the process may end. Its other pages are as
/// safe afterwards as they were before, so the work does not grow with the VM's size.
pub struct PreparedSleep {
    draft: Draft,
    memory_pages: u32,
    bases: BTreeMap<String, Base>,
}

impl PreparedSleep {
    /// Begins to write the VM's `name` in its own store. `loaded` has the VM's bases on this host.
    pub async fn new(
        lineage: &Lineage,
        loaded: Option<LazyMemory>,
        name: Name,
        progress: &Progress,
    ) -> Result<Self, Error> {
        let mut bases = bases(lineage, loaded).await?;
        if let Some(base) = bases.values().next() {
            // If the store is only unmounted, a draft would create a new store in its place.
            base.map.check_store().await?;
        }
        let mut draft = lineage.source.vms().draft_own(name).await?;
        draft.verify_reused();
        for (name, base) in &mut bases {
            if name == MEMORY {
                base.is_reusable = draft.can_build_on(&base.map, base.held(), progress).await?;
            } else {
                draft.adopt(&base.map).await?;
                draft.read_back(base.map.root(), base.held(), progress).await?;
            }
        }
        Ok(Self { draft, memory_pages: lineage.layout.config.pages(), bases })
    }

    /// Stores a capture that is relative to the VM's bases, and writes the name that keeps all of the
    /// VM's maps from being collected.
    pub async fn store(mut self, captured: Captured, progress: &Progress) -> Result<Slept, Error> {
        let (memory, machine) = match self.write_maps(captured, progress).await {
            Ok(maps) => maps,
            Err(error) => return Err(self.draft.discard(error).await.into()),
        };
        let roots = self.bases.into_iter().map(|(name, base)| (name, base.map.root().clone()));
        let mut maps: BTreeMap<_, _> = roots.collect();
        maps.extend(memory.clone().map(|root| (MEMORY.to_owned(), root)));
        maps.insert(SAVED.to_owned(), machine.map.clone());
        let id = self.draft.publish(Manifest::of(maps), None).await?.snapshot.manifest.id();
        Ok(Slept { machine, new_base: memory.map(|root| (root, id)) })
    }

    async fn write_maps(
        &mut self,
        Captured { state, pages, frozen, stream, freed, .. }: Captured,
        progress: &Progress,
    ) -> Result<(Option<MapRoot>, SavedMachine), mvm_store::Error> {
        progress.expect(pages.bytes());
        let base = self.bases.get(MEMORY);
        let keeps_base = base.is_some_and(|base| base.is_reusable) && pages.bytes() <= MAX_CHANGES;
        let covered = base.filter(|_| !keeps_base).map(|base| base.map.root());
        let runs = transfer::memory(stream, frozen, (&pages, &freed), covered)
            .map_err(mvm_store::Error::Source)?;
        if keeps_base {
            let [changed, freed] = [pages, freed].map(|set| set.runs(u32::MAX).collect());
            return Ok((
                None,
                self.write_saved(runs, &Trailer { state, changed, freed }, progress).await?,
            ));
        }
        let root = self.write_base(runs, progress).await?;
        let trailer = Trailer { state, changed: Vec::new(), freed: Vec::new() };
        Ok((Some(root), self.write_saved(stream::empty(), &trailer, progress).await?))
    }

    /// Stores the whole memory, as `changes` over its old base.
    async fn write_base(
        &mut self,
        changes: impl Stream<Item = io::Result<PageRun>> + Send,
        progress: &Progress,
    ) -> Result<MapRoot, mvm_store::Error> {
        let Self { draft, memory_pages, bases } = self;
        // Much of a guest's memory is its page cache of its image.
        if let (None, Some(image)) = (bases.get(MEMORY), bases.values().next()) {
            draft.learn_map(&image.map).await;
        }
        let (root, scope) = match bases.get(MEMORY) {
            Some(Base { map, is_reusable: true, .. }) => (
                draft.write_map(*memory_pages, Some(map), changes, progress).await?,
                Scope::ChangedFrom(map.clone()),
            ),
            Some(Base { map, copy, .. }) => (
                draft.write_map_afresh((map, copy.clone()), changes, progress).await?,
                Scope::Whole,
            ),
            None => (draft.write_map(*memory_pages, None, changes, progress).await?, Scope::Whole),
        };
        draft.read_back(&root, scope, progress).await.map(|()| root)
    }

    /// Stores `changes` end to end, and `trailer` after them.
    async fn write_saved(
        &mut self,
        changes: impl Stream<Item = io::Result<PageRun>> + Send,
        trailer: &Trailer,
        progress: &Progress,
    ) -> Result<SavedMachine, mvm_store::Error> {
        let changed_pages: u32 = trailer.changed.iter().map(|run| run.count).sum();
        let mut bytes = postcard::to_stdvec(trailer)
            .map_err(|cause| mvm_store::Error::Source(io::Error::other(cause)))?;
        bytes.resize(bytes.len().next_multiple_of(PAGE_SIZE), 0);
        let pages = changed_pages + page_count(&bytes);
        let tail = bytes.chunks(PAGE_SIZE).map(|page| Ok(Bytes::copy_from_slice(page)));
        let mut next = 0;
        let runs = changes.map_ok(|run| run.data).chain(stream::iter(Vec::from_iter(tail))).map_ok(
            move |data| {
                let first = PageNo(next);
                next += page_count(&data);
                PageRun { first, data }
            },
        );
        let map = self.draft.write_map(pages, None, runs, progress).await?;
        self.draft.read_back(&map, Scope::Whole, progress).await?;
        Ok(SavedMachine { map, changed_pages })
    }
}

impl SavedMachine {
    /// Reads and verifies all of the saved map. Each leaf's task writes its pages into the file that
    /// the VMM will map, since the guest waits for this.
    pub async fn load(&self, store: &Store) -> Result<LoadedMachine, mvm_store::Error> {
        let offset = |page: u32| u64::from(page) * PAGE_SIZE as u64;
        let reader = MapReader::new(store.prefetching(), self.map.clone());
        let content = Backing::file_for_changes().map_err(mvm_store::Error::Source)?;
        content.set_len(offset(self.map.pages())).map_err(mvm_store::Error::Source)?;
        let read = |leaf| {
            let (reader, file) = (reader.clone(), content.try_clone());
            tokio::spawn(async move {
                let Some(leaf) = reader.leaf(leaf).await? else { return Ok(()) };
                let pages = leaf.read(|_| true).await?;
                let write = |file: File| {
                    pages.iter().try_for_each(|(at, page)| file.write_all_at(page, offset(at.0)))
                };
                file.and_then(write).map_err(mvm_store::Error::Source)
            })
        };
        let leaves = stream::iter(Vec::from_iter(self.map.leaves())).map(read);
        leaves.buffer_unordered(PARALLEL_LEAVES).err_into().try_for_each(ready).await?;
        let mut trailer = vec![0; (self.map.pages() - self.changed_pages) as usize * PAGE_SIZE];
        let read = content.read_exact_at(&mut trailer, offset(self.changed_pages));
        let decoded = read.and_then(|()| postcard::from_bytes(&trailer).map_err(io::Error::other));
        let Trailer { state, changed, freed } = decoded.map_err(mvm_store::Error::Source)?;
        let [changed, freed] = [changed, freed].map(PageSet::from_iter);
        Ok(LoadedMachine { state: state.into(), changed, content, freed })
    }
}

fn page_count(bytes: &[u8]) -> u32 {
    u32::try_from(bytes.len() / PAGE_SIZE).unwrap_or(u32::MAX)
}
