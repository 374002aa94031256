//! Sets of pages within one leaf of a page map, as 128-bit masks with a bit for each page.

use std::iter;
use std::ops::Range;

use mvm_store::{LEAF_PAGES, LeafNo, PageNo, split_by_leaf};

/// The mask of a single page.
pub(crate) fn bit(page: PageNo) -> u128 {
    1 << page.index_in_leaf()
}

/// The mask of a run of pages, which must lie in one leaf.
pub(crate) fn mask(pages: &Range<PageNo>) -> u128 {
    !u128::MAX.unbounded_shl(pages.end.0 - pages.start.0) << pages.start.index_in_leaf()
}

/// Splits a run of pages at leaf boundaries, and gives each leaf with its mask.
pub(crate) fn by_leaf(pages: Range<u32>) -> impl Iterator<Item = (LeafNo, u128)> {
    let parts = split_by_leaf(pages).map(|part| PageNo(part.start)..PageNo(part.end));
    parts.map(|part| (part.start.leaf(), mask(&part)))
}

/// The runs of consecutive pages in a leaf's mask.
pub(crate) fn runs(leaf: LeafNo, mut mask: u128) -> impl Iterator<Item = Range<PageNo>> {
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

    #[test]
    fn a_run_is_cut_at_the_ends_of_leaves() {
        let parts: Vec<_> = by_leaf(126..257).map(|(leaf, mask)| (leaf.0, mask)).collect();
        assert_eq!(parts, [(0, 0b11 << 126), (1, u128::MAX), (2, 1)]);
        assert_eq!(by_leaf(5..5).count(), 0);
    }
}
