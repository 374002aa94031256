//! Maps a base's pages into one region of one VM.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::{io, iter};

use mvm_store::{LEAF_PAGES, LeafNo, MapReader, PageNo};
use parking_lot::Mutex;

use crate::base::{Base, bit};
use crate::uffd::{Fill, Span};

/// A fault also maps what the base has in the 2 MiB around it: a page costs fifty times less so.
const NEIGHBOURING_LEAVES: u32 = 4;

/// One VM's view of one base.
pub(crate) struct Window {
    pub span: Span,
    pub base: Arc<Base>,
    pub reader: MapReader,
    /// The pages that were mapped. It only spares system calls: the kernel may drop a mapping.
    mapped: Mutex<HashMap<LeafNo, u128>>,
}

impl Window {
    pub fn new(span: Span, base: Arc<Base>, reader: MapReader) -> Self {
        Self { span, base, reader, mapped: Mutex::default() }
    }

    /// Maps `page`, which must be known, with its known neighbours, and wakes whoever waits for it.
    pub fn answer(&self, page: PageNo) -> io::Result<()> {
        let mut mapped = self.mapped.lock();
        let first = page.leaf().0 / NEIGHBOURING_LEAVES * NEIGHBOURING_LEAVES;
        for leaf in (first..first + NEIGHBOURING_LEAVES).map(LeafNo) {
            let mut known = self.base.known(leaf);
            let done = mapped.entry(leaf).or_default();
            if leaf == page.leaf() {
                *done &= !bit(page);
            } else {
                // A neighbour that is all zero may be plain memory, outside the userfaultfd.
                known.zero = 0;
            }
            for (mask, fill) in [(known.verified, Fill::Base), (known.zero, Fill::Zero)] {
                runs(leaf, mask & !*done).try_for_each(|run| self.span.map(run, fill))?;
                *done |= mask;
            }
        }
        self.span.wake(page..PageNo(page.0 + 1))
    }
}

/// The runs of set bits in a leaf's mask.
fn runs(leaf: LeafNo, mut mask: u128) -> impl Iterator<Item = Range<PageNo>> {
    let origin = leaf.page(0).0;
    iter::from_fn(move || {
        let start = Some(mask.trailing_zeros()).filter(|&start| start < LEAF_PAGES)?;
        let end = start + (mask >> start).trailing_ones();
        mask &= u128::MAX.unbounded_shl(end);
        Some(PageNo(origin + start)..PageNo(origin + end))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spans(mask: u128) -> Vec<(u32, u32)> {
        runs(LeafNo(1), mask).map(|run| (run.start.0, run.end.0)).collect()
    }

    #[test]
    fn runs_reach_both_ends_of_a_leaf() {
        assert_eq!(spans(0), []);
        assert_eq!(spans(u128::MAX), [(128, 256)]);
        assert_eq!(spans(0b1101 | 1 << 127), [(128, 129), (130, 132), (255, 256)]);
    }
}
