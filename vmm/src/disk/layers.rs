//! Tracks which file holds each page that a guest has written to a disk.
//!
//! Writes go to the top *overlay*, a sparse file of the disk's size. A capture seals the top
//! overlay as a *layer*, and puts an empty overlay on top. A layer never changes, so snapshots and
//! forks can read it while the guest runs.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use mvm_wire::Fd;
use serde::{Deserialize, Serialize};

use super::{DiskIndex, OverlayFile, OverlayKey};
use crate::memory::{DirtyJournal, JournalMark, PageRange, PageSet};

/// The most layers that a disk keeps. Each takes a descriptor in every fork, and in the message
/// that starts one.
pub(super) const MAX_SEALED: usize = 8;

/// An empty file for a disk's writes, opened twice. Sealing it closes `writable`, and only
/// `read_only` is passed to other processes.
#[derive(Clone, Serialize, Deserialize)]
pub struct Overlay {
    pub writable: Fd,
    pub read_only: Fd,
    pub key: Option<OverlayKey>,
    /// What stands for this file in the disk's index.
    #[serde(default)]
    pub id: u32,
}

/// A sealed overlay, and the pages to read from it.
#[derive(Clone, Serialize, Deserialize)]
pub struct DiskLayer {
    pub file: Fd,
    pub key: Option<OverlayKey>,
    pub pages: PageSet,
    /// What stands for this file in the disk's index.
    #[serde(default)]
    pub id: u32,
}

impl DiskLayer {
    pub fn open(&self) -> io::Result<OverlayFile> {
        OverlayFile::new(self.file.clone(), self.key)
    }
}

/// How a disk differs from its base, or from what it was at an earlier capture. No two parts overlap.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct DiskChanges {
    pub layers: Vec<DiskLayer>,
    pub discarded: PageSet,
}

impl DiskChanges {
    pub fn is_empty(&self) -> bool {
        self.layers.is_empty() && self.discarded.is_empty()
    }

    /// The changes that turn an empty disk into the first `pages` of `file`, which must never change.
    pub fn whole_file(file: Fd, pages: u32) -> Self {
        let mut layer = DiskLayer { file, key: None, pages: PageSet::default(), id: 0 };
        layer.pages.insert(0..pages);
        Self { layers: vec![layer], discarded: PageSet::default() }
    }
}

/// The overlay that takes the guest's writes, and the pages that it has.
pub(super) struct TopOverlay {
    pub file: Arc<OverlayFile>,
    read_only: Fd,
    key: Option<OverlayKey>,
    id: u32,
    pages: PageSet,
}

/// A layer of this disk, opened for reading.
struct SealedLayer {
    layer: DiskLayer,
    file: Arc<OverlayFile>,
    /// How many pages the layer had when it was sealed. Pages that were written again since still
    /// take space in its file.
    size: u64,
    is_synced: bool,
}

/// What one flush has to make durable.
#[derive(Default)]
pub(super) struct PendingFlush {
    /// The overlays to sync, by their read-only descriptors. Those carry the locks that keep the
    /// daemon from deleting the files.
    pub files: Vec<Fd>,
    /// The index entries to write once the overlays are synced.
    pub entries: Vec<(PageSet, u32)>,
}

/// Where the current content of a page is.
#[derive(Clone)]
pub(super) enum PageSource {
    Base,
    Zero,
    File(Arc<OverlayFile>),
}

/// All that lies over a writable disk's base. No page is in more than one overlay or layer.
pub(super) struct Layers {
    pub top: TopOverlay,
    sealed: Vec<SealedLayer>,
    discarded: PageSet,
    /// What the guest has changed since the last capture.
    recent: PageSet,
    journal: DirtyJournal,
    /// The pages whose entries in the index are out of date.
    unindexed: PageSet,
}

impl TopOverlay {
    pub fn new(Overlay { writable, read_only, key, id }: Overlay) -> io::Result<Self> {
        Ok(Self {
            file: Arc::new(OverlayFile::new(writable, key)?),
            read_only,
            key,
            id,
            pages: PageSet::default(),
        })
    }
}

impl SealedLayer {
    fn new(layer: DiskLayer) -> io::Result<Self> {
        Ok(Self { file: Arc::new(layer.open()?), size: layer.pages.len(), is_synced: false, layer })
    }
}

impl Layers {
    /// Puts `overlay` over the layers in `below`. The overlay may hold the disk's first content in
    /// its first `adoptable` pages.
    pub fn new(overlay: Overlay, below: DiskChanges, adoptable: u32) -> io::Result<Self> {
        let mut top = TopOverlay::new(overlay)?;
        if adoptable > 0 {
            top.pages = top.file.adopt_content(adoptable)?;
        }
        let mut recent = top.pages.clone();
        recent |= &below.discarded;
        below.layers.iter().for_each(|layer| recent |= &layer.pages);
        let sealed = below.layers.into_iter().map(SealedLayer::new).collect::<io::Result<_>>()?;
        Ok(Self {
            unindexed: top.pages.clone(),
            top,
            sealed,
            discarded: below.discarded,
            recent,
            journal: DirtyJournal::default(),
        })
    }

    pub fn source(&self, page: u32) -> PageSource {
        if self.is_on_top(page) {
            return PageSource::File(self.top.file.clone());
        }
        match self.sealed.iter().find(|sealed| sealed.layer.pages.contains(page)) {
            Some(sealed) => PageSource::File(sealed.file.clone()),
            None if self.discarded.contains(page) => PageSource::Zero,
            None => PageSource::Base,
        }
    }

    pub fn is_on_top(&self, page: u32) -> bool {
        self.top.pages.contains(page)
    }

    /// Records that the top overlay has these pages now, with unchanged content.
    pub fn note_moved(&mut self, pages: Range<u32>) {
        // Writing a page again changes no entry, and so spares the next flush a sync of the index.
        if !self.top.pages.contains_all(pages.clone()) {
            self.forget(&pages);
            self.top.pages.insert(pages);
        }
    }

    pub fn note_written(&mut self, pages: Range<u32>) {
        self.note_moved(pages.clone());
        self.recent.insert(pages);
    }

    /// Pages that read as zeroes already are left out. A guest that trims a large, empty disk would
    /// otherwise fill its index.
    pub fn note_discarded(&mut self, pages: Range<u32>, has_base: bool) {
        let wanted = PageSet::from(pages);
        let mut nonzero =
            if has_base { &wanted - &self.discarded } else { &wanted & &self.top.pages };
        self.sealed.iter().for_each(|sealed| nonzero |= &(&wanted & &sealed.layer.pages));
        for run in nonzero.runs(u32::MAX).map(PageRange::numbers) {
            self.forget(&run);
            self.top.pages.remove(run.clone());
            self.discarded.insert(run.clone());
            self.recent.insert(run);
        }
    }

    /// The pages of a layer that should be copied to the top overlay, so that the layer can be
    /// dropped.
    pub fn pages_to_merge(&self) -> Option<PageSet> {
        let live = |sealed: &&SealedLayer| sealed.layer.pages.len();
        let has_too_many = self.sealed.len() >= MAX_SEALED;
        let candidates = self.sealed.iter().filter(|it| has_too_many || live(it) < it.size / 8);
        candidates.min_by_key(live).map(|sealed| sealed.layer.pages.clone())
    }

    /// The pages of the smallest layer, unless the top overlay has fewer.
    pub fn layer_smaller_than_top(&self) -> Option<PageSet> {
        let smallest = self.sealed.iter().map(|it| &it.layer.pages).min_by_key(|it| it.len())?;
        (smallest.len() <= self.top.pages.len()).then(|| smallest.clone())
    }

    pub fn has_changed_since(&self, mark: Option<&JournalMark>) -> bool {
        !(self.recent.is_empty() && self.journal.since(mark).is_empty())
    }

    /// Returns what has changed since `mark`, or else since the base, and a mark for this instant.
    pub fn seal(
        &mut self,
        next: TopOverlay,
        mark: Option<&JournalMark>,
    ) -> io::Result<(DiskChanges, JournalMark)> {
        if !self.top.pages.is_empty() {
            let (file, pages) = (self.top.read_only.clone(), self.top.pages.clone());
            let (key, id) = (self.top.key, self.top.id);
            self.sealed.push(SealedLayer::new(DiskLayer { file, key, pages, id })?);
            self.top = next;
        }
        self.journal.record(&std::mem::take(&mut self.recent));
        let changed = self.journal.since(mark);
        let layers = self.sealed.iter().map(|SealedLayer { layer, .. }| DiskLayer {
            file: layer.file.clone(),
            key: layer.key,
            id: layer.id,
            pages: &layer.pages & &changed,
        });
        let layers = layers.filter(|layer| !layer.pages.is_empty()).collect();
        Ok((DiskChanges { layers, discarded: &self.discarded & &changed }, self.journal.mark()))
    }

    pub fn layer_count(&self) -> usize {
        self.sealed.len()
    }

    /// Takes what has been written since the last flush. Give it to `undo_flush` if it cannot be
    /// made durable.
    pub fn begin_flush(&mut self) -> PendingFlush {
        let (unindexed, mut flush) = (std::mem::take(&mut self.unindexed), PendingFlush::default());
        flush.files.push(self.top.read_only.clone());
        flush.entries.push((&unindexed & &self.top.pages, self.top.id));
        flush.entries.push((&unindexed & &self.discarded, DiskIndex::DISCARDED));
        for SealedLayer { layer, is_synced, .. } in &mut self.sealed {
            if !std::mem::replace(is_synced, true) {
                flush.files.push(layer.file.clone());
                flush.entries.push((&unindexed & &layer.pages, layer.id));
            }
        }
        flush.entries.retain(|(pages, _)| !pages.is_empty());
        flush
    }

    pub fn undo_flush(&mut self, flush: &PendingFlush) {
        flush.entries.iter().for_each(|(pages, _)| self.unindexed |= pages);
        self.sealed.iter_mut().for_each(|sealed| sealed.is_synced = false);
    }

    /// Takes `pages` out of the layers and out of the discarded pages, and drops layers that become
    /// empty.
    fn forget(&mut self, pages: &Range<u32>) {
        self.unindexed.insert(pages.clone());
        self.discarded.remove(pages.clone());
        self.sealed.retain_mut(|sealed| {
            sealed.layer.pages.remove(pages.clone());
            !sealed.layer.pages.is_empty()
        });
    }
}

impl PartialEq for PageSource {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::File(one), Self::File(other)) => Arc::ptr_eq(one, other),
            _ => matches!((self, other), (Self::Base, Self::Base) | (Self::Zero, Self::Zero)),
        }
    }
}
