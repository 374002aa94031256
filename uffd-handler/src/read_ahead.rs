//! Read-ahead: detects that a VM faults on a region's pages in ascending order, and picks the pages
//! to fetch before the VM reaches them.

use std::ops::Range;

use mvm_store::PageNo;

/// How many sequential faults in a row start read-ahead. Few faults are sequential, so a shorter
/// streak proves nothing.
const MIN_STREAK: u32 = 4;
/// The largest gap, in pages, between two faults that count as sequential. A fault maps up to one
/// chunk when nothing is resident.
const MAX_STEP: u32 = 16;
/// The largest gap within the pages that were read ahead. There, one fault maps up to 2 MiB.
const MAX_STEP_AHEAD: u32 = 512;
/// The smallest and the largest read-ahead window, in pages. The window doubles each time.
const WINDOW_PAGES: Range<u32> = 32..2048;

/// The read-ahead state of one region of one VM.
#[derive(Default)]
pub(crate) struct ReadAhead {
    /// The page of the latest fault.
    last: u32,
    streak: u32,
    /// The end of the pages that have been requested for this streak.
    end: u32,
    /// The current window, in pages.
    size: u32,
}

impl ReadAhead {
    /// Records a fault, and returns the pages to start fetching. The range is usually empty.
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
        self.size = (2 * self.size).clamp(WINDOW_PAGES.start, WINDOW_PAGES.end);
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
