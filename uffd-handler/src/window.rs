//! Maps a base's pages into one region of one VM.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use futures::future::try_join_all;
use mvm_store::{LeafNo, MapReader, PAGE_SIZE, PageNo};
use parking_lot::Mutex;

use crate::Error;
use crate::ahead::ReadAhead;
use crate::base::{Base, Known};
use crate::masks::{bit, by_leaf, runs};
use crate::uffd::{Fill, Span};

/// Where each page costs a copy, a fault gets no more than a chunk.
const COPIED_PAGES: u32 = 16;

/// How many pages around a fault are mapped with it, as far as the base has them.
#[derive(Clone, Copy)]
pub(crate) enum Reach {
    Page = 1,
    /// Little enough to learn a working set by, at a quarter of the faults.
    Near = 4,
    /// 2 MiB. A page costs fifty times less so.
    Far = 512,
}

/// One VM's view of one base.
pub(crate) struct Window {
    pub span: Span,
    pub base: Arc<Base>,
    pub reader: MapReader,
    pub ahead: Mutex<ReadAhead>,
    /// The kernel would put the base's page into a layer's mapping as readily as anywhere else.
    covered: HashMap<LeafNo, u128>,
    /// The pages that were mapped, after so many evictions of their leaf. It only spares system
    /// calls: the kernel may drop a mapping.
    mapped: Mutex<HashMap<LeafNo, (u32, u128)>>,
}

impl Window {
    pub fn new(span: Span, base: Arc<Base>, reader: MapReader, covered: &[Range<u32>]) -> Self {
        let mut masks: HashMap<LeafNo, u128> = HashMap::new();
        for (leaf, mask) in covered.iter().cloned().flat_map(by_leaf) {
            *masks.entry(leaf).or_default() |= mask;
        }
        Self {
            span,
            base,
            reader,
            ahead: Mutex::default(),
            covered: masks,
            mapped: Mutex::default(),
        }
    }

    /// The pages that are mapped for a fault on `page`.
    pub fn around(&self, page: PageNo, reach: Reach) -> Range<u32> {
        let most = if self.span.is_private() { COPIED_PAGES } else { u32::MAX };
        let count = (reach as u32).min(most).max(self.span.unit);
        let first = page.0 - page.0 % count;
        first..first + count
    }

    /// Whether a fault on `page` can be answered.
    pub fn has(&self, page: PageNo) -> bool {
        let mut unit = by_leaf(self.around(page, Reach::Page));
        unit.all(|(leaf, pages)| !self.base.lacks(leaf, pages)) || self.span.is_removed(page)
    }

    /// Fetches what that takes.
    pub async fn load(&self, reader: &MapReader, page: PageNo) -> Result<(), Error> {
        if self.span.unit == 1 {
            return self.base.load(reader, page).await;
        }
        let load = |(leaf, pages)| self.base.clone().load_some(reader.clone(), leaf, pages);
        try_join_all(by_leaf(self.around(page, Reach::Page)).map(load)).await.map(drop)
    }

    /// Maps `page`, and wakes whoever waits for it. If it has just been evicted, that faults again.
    pub fn answer(&self, page: PageNo, reach: Reach) -> io::Result<()> {
        let unit = page..PageNo(page.0 + self.span.unit);
        if self.span.is_removed(page) {
            self.span.map(unit.clone(), Fill::Zero)?;
            return self.span.wake(unit);
        }
        let mut mapped = self.mapped.lock();
        if let Some((_, done)) = mapped.get_mut(&page.leaf()).filter(|it| it.1 & bit(page) != 0) {
            // It has been freed by the guest, most likely along with its neighbours.
            let is_far = matches!(reach, Reach::Far) && !self.span.is_private();
            *done &= if is_far { 0 } else { !bit(page) };
            drop(mapped);
            self.map(page.leaf(), bit(page))?;
        } else {
            drop(mapped);
        }
        self.base.note_fault(page.leaf());
        for (leaf, mut wanted) in by_leaf(self.around(page, reach)) {
            if leaf != page.leaf() {
                // A neighbour that is all zero may be plain memory, outside the userfaultfd.
                wanted &= self.base.known(leaf).verified;
            }
            self.map(leaf, wanted)?;
        }
        self.span.wake(unit)
    }

    /// Maps those of a leaf's `wanted` pages that are known.
    pub fn map(&self, leaf: LeafNo, wanted: u128) -> io::Result<()> {
        if self.span.is_private() {
            return self.copy(leaf, wanted, &mut Vec::new());
        }
        self.base.with_known(leaf, |known| {
            let new = self.claim(leaf, wanted, known);
            runs(leaf, new & known.verified).try_for_each(|run| self.span.map(run, Fill::Base))?;
            runs(leaf, new & !known.verified).try_for_each(|run| self.span.map(run, Fill::Zero))
        })
    }

    /// Like `map`, but the VM gets its own copies, which it can write to without a fault.
    pub fn copy(&self, leaf: LeafNo, wanted: u128, buffer: &mut Vec<u8>) -> io::Result<()> {
        if self.span.unit > 1 {
            return self.copy_unit(self.around(leaf.page(0), Reach::Page), buffer);
        }
        self.base.with_known(leaf, |known| {
            let new = self.claim(leaf, wanted, known);
            for (mask, is_zero) in [(new & known.verified, false), (new & !known.verified, true)] {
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

    /// A huge page is several leaves, and goes in only when all of them are known. The note of its
    /// first leaf stands for the whole.
    fn copy_unit(&self, unit: Range<u32>, buffer: &mut Vec<u8>) -> io::Result<()> {
        let first = PageNo(unit.start);
        let is_done = self.mapped.lock().get(&first.leaf()).is_some_and(|it| it.1 == u128::MAX);
        if is_done || !self.has(first) {
            return Ok(());
        }
        *buffer = vec![0; unit.len() * PAGE_SIZE];
        for (leaf, _) in by_leaf(unit.clone()) {
            let is_whole = self.base.with_known(leaf, |known| {
                for run in runs(leaf, known.verified) {
                    let [start, end] =
                        [run.start, run.end].map(|it| (it.0 - first.0) as usize * PAGE_SIZE);
                    self.base
                        .file()
                        .read_exact_at(&mut buffer[start..end], run.start.byte_offset())?;
                }
                Ok::<_, io::Error>(known.verified | known.zero == u128::MAX)
            })?;
            if !is_whole {
                return Ok(());
            }
        }
        self.mapped.lock().insert(first.leaf(), (0, u128::MAX));
        self.span.map(first..PageNo(unit.end), Fill::Copy(buffer))
    }

    /// Notes those of `pages` as mapped that are known, and returns the ones that are yet to be.
    fn claim(&self, leaf: LeafNo, pages: u128, known: Known) -> u128 {
        let mut mapped = self.mapped.lock();
        let (evictions, done) = mapped.entry(leaf).or_default();
        if std::mem::replace(evictions, known.evictions) != known.evictions {
            *done = 0;
        }
        let new =
            pages & (known.verified | known.zero) & !*done & !self.covered.get(&leaf).unwrap_or(&0);
        *done |= new;
        new
    }
}
