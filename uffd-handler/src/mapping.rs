//! Maps a base's pages into one region of one VM, and tracks which pages are mapped there.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use futures::future::try_join_all;
use mvm_store::{LeafNo, MapReader, PAGE_SIZE, PageNo};
use parking_lot::Mutex;

use crate::base::{Base, LeafState};
use crate::masks::{bit, by_leaf, runs};
use crate::read_ahead::ReadAhead;
use crate::uffd::{Fill, Span};
use crate::{Error, Region};

/// The most pages that one fault maps into anonymous memory, where each page costs a copy. It is
/// one chunk.
const COPIED_PAGES: u32 = 16;

/// The size of the aligned block of pages that is mapped for a fault, as far as the base has them.
#[derive(Clone, Copy)]
pub(crate) enum FaultAround {
    Page = 1,
    /// Precise enough to learn a working set from, with a quarter of the faults.
    Near = 4,
    /// 2 MiB. Mapped in bulk, a page costs a fiftieth of what it costs by its own fault.
    Far = 512,
}

/// One VM's mapping of one base.
pub(crate) struct RegionMapping {
    pub span: Span,
    pub base: Arc<Base>,
    pub reader: MapReader,
    pub read_ahead: Mutex<ReadAhead>,
    /// The pages that a fork's layers cover, which are never mapped from the base. The kernel would
    /// put the base's page into a layer's mapping as readily as anywhere else.
    covered: HashMap<LeafNo, u128>,
    /// For each leaf, its eviction count and the pages that have been mapped since that eviction.
    /// This only saves system calls, and is no proof: the kernel may drop a mapping.
    mapped: Mutex<HashMap<LeafNo, (u32, u128)>>,
}

impl RegionMapping {
    pub fn new(span: Span, base: Arc<Base>, reader: MapReader, region: &Region) -> Self {
        let with_evictions = |(leaf, pages)| (leaf, (0, pages));
        let mapped =
            Mutex::new(masks_of(&region.changed_pages).into_iter().map(with_evictions).collect());
        let (covered, read_ahead) = (masks_of(&region.covered), Mutex::default());
        Self { span, base, reader, read_ahead, covered, mapped }
    }

    /// The pages that are mapped for a fault on `page`.
    pub fn around(&self, page: PageNo, fault_around: FaultAround) -> Range<u32> {
        let most = if self.span.is_private() { COPIED_PAGES } else { u32::MAX };
        let count = (fault_around as u32).min(most).max(self.span.unit);
        let first = page.0 - page.0 % count;
        first..first + count
    }

    /// Whether a fork has its parent's content at `page`.
    pub fn is_covered(&self, page: PageNo) -> bool {
        self.covered.get(&page.leaf()).is_some_and(|pages| pages & bit(page) != 0)
    }

    /// Whether a fault on `page` can be answered without a fetch.
    pub fn has(&self, page: PageNo) -> bool {
        let mut unit = by_leaf(self.around(page, FaultAround::Page));
        unit.all(|(leaf, pages)| !self.base.lacks(leaf, pages)) || self.span.is_removed(page)
    }

    /// Fetches the pages that are needed to answer a fault on `page`.
    pub async fn load(&self, reader: &MapReader, page: PageNo) -> Result<(), Error> {
        if self.span.unit == 1 {
            return self.base.load(reader, page).await;
        }
        let load = |(leaf, pages)| self.base.clone().load_some(reader.clone(), leaf, pages);
        try_join_all(by_leaf(self.around(page, FaultAround::Page)).map(load)).await.map(drop)
    }

    /// Maps `page` and its neighbours, and wakes the threads that wait for it. If the page has just
    /// been evicted, they fault again.
    pub fn answer(&self, page: PageNo, fault_around: FaultAround) -> io::Result<()> {
        let unit = page..PageNo(page.0 + self.span.unit);
        if self.span.is_removed(page) {
            self.span.map(unit.clone(), Fill::Zero)?;
            return self.span.wake(unit);
        }
        let mut mapped = self.mapped.lock();
        if let Some((_, done)) = mapped.get_mut(&page.leaf()).filter(|it| it.1 & bit(page) != 0) {
            // The page was mapped before, so the guest has freed it, most likely along with its
            // neighbours.
            let is_far = matches!(fault_around, FaultAround::Far) && !self.span.is_private();
            *done &= if is_far { 0 } else { !bit(page) };
            drop(mapped);
            self.map(page.leaf(), bit(page))?;
        } else {
            drop(mapped);
        }
        self.base.note_fault(page.leaf());
        for (leaf, mut wanted) in by_leaf(self.around(page, fault_around)) {
            if leaf != page.leaf() {
                // A neighbour that is all zero may be plain memory, outside the userfaultfd.
                wanted &= self.base.leaf_state(leaf).verified;
            }
            self.map(leaf, wanted)?;
        }
        self.span.wake(unit)
    }

    /// Maps the `wanted` pages of a leaf, as far as the base has them or they are zero.
    pub fn map(&self, leaf: LeafNo, wanted: u128) -> io::Result<()> {
        if self.span.is_private() {
            return self.copy(leaf, wanted, &mut Vec::new());
        }
        self.base.with_leaf_state(leaf, |leaf_state| {
            let new = self.claim(leaf, wanted, leaf_state);
            runs(leaf, new & leaf_state.verified)
                .try_for_each(|run| self.span.map(run, Fill::Base))?;
            runs(leaf, new & !leaf_state.verified)
                .try_for_each(|run| self.span.map(run, Fill::Zero))
        })
    }

    /// Like `map`, but the VM gets its own copies, which it can write to without a fault.
    pub fn copy(&self, leaf: LeafNo, wanted: u128, buffer: &mut Vec<u8>) -> io::Result<()> {
        if self.span.unit > 1 {
            return self.copy_unit(self.around(leaf.page(0), FaultAround::Page), buffer);
        }
        self.base.with_leaf_state(leaf, |leaf_state| {
            let new = self.claim(leaf, wanted, leaf_state);
            for (mask, is_zero) in
                [(new & leaf_state.verified, false), (new & !leaf_state.verified, true)]
            {
                for run in runs(leaf, mask) {
                    buffer.resize((run.end.0 - run.start.0) as usize * PAGE_SIZE, 0);
                    match is_zero {
                        true => buffer.fill(0),
                        false => self.base.file().read_exact_at(buffer, run.start.byte_offset())?,
                    }
                    self.span.map(run, Fill::Copy(buffer))?;
                }
            }
            Ok(())
        })
    }

    /// Copies one huge page into the VM. It spans several leaves, and is mapped only when the base
    /// has all of them. In `mapped`, the entry of its first leaf stands for the whole.
    fn copy_unit(&self, unit: Range<u32>, buffer: &mut Vec<u8>) -> io::Result<()> {
        let first = PageNo(unit.start);
        let is_done = self.mapped.lock().get(&first.leaf()).is_some_and(|it| it.1 == u128::MAX);
        if is_done || !self.has(first) {
            return Ok(());
        }
        *buffer = vec![0; unit.len() * PAGE_SIZE];
        for (leaf, _) in by_leaf(unit.clone()) {
            let is_whole = self.base.with_leaf_state(leaf, |leaf_state| {
                for run in runs(leaf, leaf_state.verified) {
                    let [start, end] =
                        [run.start, run.end].map(|it| (it.0 - first.0) as usize * PAGE_SIZE);
                    self.base
                        .file()
                        .read_exact_at(&mut buffer[start..end], run.start.byte_offset())?;
                }
                Ok::<_, io::Error>(leaf_state.verified | leaf_state.zero == u128::MAX)
            })?;
            if !is_whole {
                return Ok(());
            }
        }
        self.mapped.lock().insert(first.leaf(), (0, u128::MAX));
        self.span.map(first..PageNo(unit.end), Fill::Copy(buffer))
    }

    /// Returns those of `pages` that the base has and that are not yet mapped or covered, and
    /// records them as mapped.
    fn claim(&self, leaf: LeafNo, pages: u128, leaf_state: LeafState) -> u128 {
        let mut mapped = self.mapped.lock();
        let (evictions, done) = mapped.entry(leaf).or_default();
        if std::mem::replace(evictions, leaf_state.evictions) != leaf_state.evictions {
            *done = 0;
        }
        let new = pages
            & (leaf_state.verified | leaf_state.zero)
            & !*done
            & !self.covered.get(&leaf).unwrap_or(&0);
        *done |= new;
        new
    }
}

fn masks_of(runs: &[Range<u32>]) -> HashMap<LeafNo, u128> {
    let mut masks: HashMap<LeafNo, u128> = HashMap::new();
    for (leaf, mask) in runs.iter().cloned().flat_map(by_leaf) {
        *masks.entry(leaf).or_default() |= mask;
    }
    masks
}
