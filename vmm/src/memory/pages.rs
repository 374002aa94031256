//! Ranges and sets of page numbers.
//!
//! Pages are numbered from 0 through a disk, or through the RAM without the MMIO hole below 4 GiB.

use std::cmp::Reverse;
use std::fs::File;
use std::ops::{BitAnd, BitOrAssign, Range, Sub, SubAssign};
use std::{io, iter};

use mvm_files::{next_data, next_hole};
use mvm_wire::Fd;
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};

pub const PAGE_SIZE: usize = 4096;

/// A run of consecutive pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PageRange {
    pub first: u32,
    pub count: u32,
}

impl PageRange {
    pub fn offset(self) -> usize {
        self.first as usize * PAGE_SIZE
    }

    pub fn bytes(self) -> usize {
        self.count as usize * PAGE_SIZE
    }

    pub fn numbers(self) -> Range<u32> {
        self.first..self.first.saturating_add(self.count)
    }

    /// Picks the runs of zeroes that are long enough to be worth a system call each during a
    /// restore.
    pub fn best_holes(holes: impl Iterator<Item = Self>) -> Vec<Self> {
        Self::longest(holes, 512, 32)
    }

    /// The `most` longest of the ranges that have at least `min_pages`.
    pub(super) fn longest(
        ranges: impl Iterator<Item = Self>,
        min_pages: u32,
        most: usize,
    ) -> Vec<Self> {
        let mut ranges: Vec<Self> = ranges.filter(|range| range.count >= min_pages).collect();
        ranges.sort_by_key(|range| Reverse(range.count));
        ranges.truncate(most);
        ranges
    }
}

impl From<Range<u32>> for PageRange {
    fn from(pages: Range<u32>) -> Self {
        Self { first: pages.start, count: pages.end - pages.start }
    }
}

/// A sparse file that no longer changes, and the pages at which it has data. Each page lies at its
/// own offset.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct SparseLayer {
    pub file: Fd,
    pub pages: PageSet,
}

/// A set of page numbers. Its size and the cost of each operation depend on what it holds, and not
/// on the size of the RAM or the disk.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PageSet(RoaringBitmap);

impl PageSet {
    /// The pages at which a sparse file has data.
    pub fn with_data_in(file: &File) -> io::Result<Self> {
        let mut set = Self::default();
        set.add_data_in(file).map(|()| set)
    }

    /// Adds the pages at which a sparse file has data. It skips the runs that are in the set
    /// already, because the time to find a hole grows with the data before that hole.
    pub(super) fn add_data_in(&mut self, file: &File) -> io::Result<()> {
        let number = |page: u64| u32::try_from(page).map_err(io::Error::other);
        let (known, mut next) = (self.clone(), 0);
        let mut known = known.runs(u32::MAX).map(PageRange::numbers).peekable();
        while let Some(start) = next_data(file, u64::from(next) * PAGE_SIZE as u64)? {
            let first = number(start / PAGE_SIZE as u64)?;
            while known.next_if(|run| run.end <= first).is_some() {}
            next = match known.next_if(|run| run.start <= first) {
                Some(run) => run.end,
                None => number(next_hole(file, start)?.div_ceil(PAGE_SIZE as u64))?,
            };
            self.insert(first..next);
        }
        Ok(())
    }

    pub(crate) fn insert(&mut self, pages: Range<u32>) {
        self.0.insert_range(pages);
    }

    pub(crate) fn remove(&mut self, pages: Range<u32>) {
        self.0.remove_range(pages);
    }

    pub(crate) fn contains(&self, page: u32) -> bool {
        self.0.contains(page)
    }

    pub(crate) fn contains_all(&self, pages: Range<u32>) -> bool {
        self.0.contains_range(pages)
    }

    pub(super) fn first(&self) -> Option<u32> {
        self.0.min()
    }

    /// Its pages in ascending order, without the first `index` of them.
    pub(super) fn starting_at_index(&self, index: u32) -> impl Iterator<Item = u32> {
        self.0.select(index).into_iter().flat_map(|first| self.0.range(first..))
    }

    /// The pages from its first to its last, less the `most_gaps` longest gaps of at least
    /// `min_gap` pages. It bounds the number of system calls that cover the set.
    pub(super) fn spans(&self, min_gap: u32, most_gaps: usize) -> Self {
        let Some((first, last)) = self.0.min().zip(self.0.max()) else { return Self::default() };
        let whole = Self::from(first..last + 1);
        let gaps = PageRange::longest((&whole - self).runs(u32::MAX), min_gap, most_gaps);
        &whole - &gaps.into_iter().collect()
    }

    /// How many of its pages come before `page`.
    pub(super) fn count_below(&self, page: u32) -> u64 {
        page.checked_sub(1).map_or(0, |last| self.0.rank(last))
    }

    /// Whether all its pages lie in a region of `pages` pages.
    pub fn fits(&self, pages: u32) -> bool {
        self.0.max().is_none_or(|last| last < pages)
    }

    pub fn len(&self) -> u64 {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn bytes(&self) -> u64 {
        self.len() * PAGE_SIZE as u64
    }

    /// The set as ascending runs of at most `longest` pages.
    pub fn runs(&self, longest: u32) -> impl Iterator<Item = PageRange> {
        let mut pages = self.0.iter();
        iter::from_fn(move || pages.next_range()).flat_map(move |run| {
            let last = *run.end();
            let part = move |first| PageRange { first, count: (longest - 1).min(last - first) + 1 };
            run.step_by(longest as usize).map(part)
        })
    }
}

impl FromIterator<PageRange> for PageSet {
    fn from_iter<I: IntoIterator<Item = PageRange>>(ranges: I) -> Self {
        let mut set = Self::default();
        ranges.into_iter().for_each(|range| set.insert(range.numbers()));
        set
    }
}

impl From<Range<u32>> for PageSet {
    fn from(pages: Range<u32>) -> Self {
        iter::once(pages.into()).collect()
    }
}

impl BitOrAssign<&Self> for PageSet {
    fn bitor_assign(&mut self, other: &Self) {
        self.0 |= &other.0;
    }
}

impl SubAssign<&Self> for PageSet {
    fn sub_assign(&mut self, other: &Self) {
        self.0 -= &other.0;
    }
}

impl BitAnd for &PageSet {
    type Output = PageSet;

    fn bitand(self, other: Self) -> PageSet {
        PageSet(&self.0 & &other.0)
    }
}

impl Sub for &PageSet {
    type Output = PageSet;

    fn sub(self, other: Self) -> PageSet {
        PageSet(&self.0 - &other.0)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn data_is_found_before_between_and_after_what_is_known() {
        let file = crate::memory::new_file("test").unwrap();
        let (mut known, mut written) = (PageSet::default(), PageSet::default());
        for pages in [&[4, 5, 9][..], &[3, 6], &[0, 7, 8, 10, 20], &[]] {
            for &page in pages {
                file.write_all_at(&[1], u64::from(page) * 4096).unwrap();
                written.insert(page..page + 1);
            }
            known.add_data_in(&file).unwrap();
            assert_eq!(known, written);
        }
    }

    #[test]
    fn spans_leave_out_only_the_longest_gaps() {
        let set: PageSet = [5..6, 8..9, 20..21, 25..27].into_iter().map(PageRange::from).collect();
        let spans = |min_gap, most| {
            set.spans(min_gap, most).runs(u32::MAX).map(PageRange::numbers).collect::<Vec<_>>()
        };
        assert_eq!(set.spans(1, 9), set);
        assert_eq!(spans(1, 1), [5..9, 20..27]);
        assert_eq!(spans(3, 9), [5..9, 20..21, 25..27]);
    }

    #[test]
    fn runs_join_up_and_split_at_the_limit() {
        let ranges = [0..1, 6..8, 8..11, 65_535..65_537];
        let set: PageSet = ranges.into_iter().map(PageRange::from).collect();
        let runs =
            |longest| set.runs(longest).map(|run| (run.first, run.count)).collect::<Vec<_>>();
        assert_eq!(runs(4), [(0, 1), (6, 4), (10, 1), (65_535, 2)]);
        assert_eq!(runs(u32::MAX), [(0, 1), (6, 5), (65_535, 2)]);
        assert_eq!(set.bytes(), 8 * 4096);
    }
}
