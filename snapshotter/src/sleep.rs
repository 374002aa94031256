//! Saves the memory and the state of a VM that goes to sleep. Its disks' changes stay in their files on
//! the host.
//!
//! A clone that has written little keeps its base, and only its changed pages are stored, end to
//! end. After its wake, it still shares the base and its working set with the other
//! clones. Any other VM's memory is stored as a new base, which is paged in on demand.

use std::collections::BTreeMap;
use std::io;

use futures::{Stream, stream};
use mvm_store::{Draft, Manifest, MapRoot, Name, PageRun, Progress, Scope, SnapshotId};
use mvm_vmm::{Captured, LazyMemory};

use crate::capture::{Base, bases};
use crate::layout::MEMORY;
use crate::saved_machine::{SavedMachine, Trailer};
use crate::{Error, Lineage, transfer};

/// The most changed memory that is kept apart from the base. A wake reads all of it before the
/// guest runs.
const MAX_CHANGES: u64 = 32 << 20;
/// The name of the [`SavedMachine`]'s map in the manifest.
const SAVED: &str = "saved";

/// The result of a sleep.
pub struct Slept {
    pub machine: SavedMachine,
    /// The memory's new base, with an id under which a working set can be learned for it.
    pub new_base: Option<(MapRoot, SnapshotId)>,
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
            let trailer = Trailer { state, changed, freed };
            return Ok((
                None,
                SavedMachine::write(&mut self.draft, runs, &trailer, progress).await?,
            ));
        }
        let root = self.write_base(runs, progress).await?;
        let trailer = Trailer { state, changed: Vec::new(), freed: Vec::new() };
        let saved = SavedMachine::write(&mut self.draft, stream::empty(), &trailer, progress);
        Ok((Some(root), saved.await?))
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
}
