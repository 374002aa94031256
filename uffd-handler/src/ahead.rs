//! Tells when a VM is going through a region in order, and what to fetch ahead of it.

use std::ops::Range;

use mvm_store::PageNo;

/// Few faults are sequential, so a short streak proves nothing.
const MIN_STREAK: u32 = 4;
/// A fault maps up to a chunk when nothing is resident, and up to 2 MiB when all is.
const MAX_STEP: u32 = 16;
const MAX_STEP_AHEAD: u32 = 512;
const PAGES: Range<u32> = 32..2048;

#[derive(Default)]
pub(crate) struct ReadAhead {
    last: u32,
    streak: u32,
    /// How far the streak has been asked for, and how far ahead that was.
    end: u32,
    size: u32,
}

impl ReadAhead {
    /// Takes each fault, and returns the pages to begin to fetch.
    pub fn on_fault(&mut self, PageNo(page): PageNo) -> Range<u32> {
        let reach = (self.last + MAX_STEP).max(self.end.min(self.last + MAX_STEP_AHEAD));
        if page == self.last {
            return 0..0;
        } else if !(self.last..=reach).contains(&page) {
            *self = Self { last: page, ..Self::default() };
            return 0..0;
        }
        (self.last, self.streak) = (page, self.streak.saturating_add(1));
        if self.streak < MIN_STREAK || self.end.saturating_sub(page) > self.size / 2 {
            return 0..0;
        }
        self.size = (2 * self.size).clamp(PAGES.start, PAGES.end);
        let start = self.end.max(page + 1);
        self.end = page + self.size;
        start..self.end
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn asked(faults: impl Iterator<Item = u32>) -> Vec<Range<u32>> {
        let mut ahead = ReadAhead::default();
        faults.map(|page| ahead.on_fault(PageNo(page))).filter(|run| !run.is_empty()).collect()
    }

    #[test]
    fn a_scan_is_asked_for_once_and_ever_further_ahead() {
        let runs = asked((1000..20_000).step_by(16));
        assert_eq!(runs[0], 1065..1096);
        assert!(runs.windows(2).all(|pair| pair[0].end == pair[1].start));
        assert!(runs.len() < 30 && runs.last().unwrap().end > 20_000);
    }

    #[test]
    fn scattered_faults_ask_for_nothing() {
        let runs_of_four = (0..4000).map(|n| n / 4 * 1_000_003 % 16_384 * 4 + n % 4);
        assert_eq!(asked(runs_of_four), []);
    }
}
