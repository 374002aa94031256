//! Pages are numbered from 0 through a disk, or through the RAM without the hole below 4 GiB.

use std::iter;

use serde::{Deserialize, Serialize};

pub const PAGE_SIZE: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PageRange {
    pub first: u32,
    pub count: u32,
}

impl PageRange {
    pub(super) fn offset(self) -> usize {
        self.first as usize * PAGE_SIZE
    }

    pub fn bytes(self) -> usize {
        self.count as usize * PAGE_SIZE
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PageSet(#[serde(with = "serde_bytes")] Vec<u8>);

impl PageSet {
    pub(crate) fn new(pages: u32) -> Self {
        Self(vec![0; pages.div_ceil(8) as usize])
    }

    pub(crate) fn insert(&mut self, page: u32) {
        self.0[page as usize / 8] |= 1 << (page % 8);
    }

    pub(crate) fn contains(&self, page: u32) -> bool {
        self.0[page as usize / 8] >> (page % 8) & 1 == 1
    }

    pub fn bytes(&self) -> u64 {
        self.0.iter().map(|byte| u64::from(byte.count_ones()) * PAGE_SIZE as u64).sum()
    }

    /// The set as ascending runs of at most `longest` pages.
    pub fn runs(&self, longest: u32) -> impl Iterator<Item = PageRange> {
        let bytes = (0..u32::MAX).step_by(8).zip(&self.0).filter(|&(_, &byte)| byte != 0);
        let pages = bytes.flat_map(|(origin, byte)| {
            (0..8).filter(move |bit| byte >> bit & 1 == 1).map(move |bit| origin + bit)
        });
        let mut pages = pages.peekable();
        iter::from_fn(move || {
            let mut run = PageRange { first: pages.next()?, count: 1 };
            while run.count < longest && pages.next_if_eq(&(run.first + run.count)).is_some() {
                run.count += 1;
            }
            Some(run)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_cross_bytes_and_split_at_the_limit() {
        let mut set = PageSet::new(100);
        [0, 6, 7, 8, 9, 10, 99].into_iter().for_each(|page| set.insert(page));
        let runs: Vec<_> = set.runs(4).map(|run| (run.first, run.count)).collect();
        assert_eq!(runs, [(0, 1), (6, 4), (10, 1), (99, 1)]);
        assert_eq!(set.bytes(), 7 * 4096);
    }
}
