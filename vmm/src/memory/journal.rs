//! Records which pages of the RAM or of a disk have changed, and since when.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::PageSet;

/// The dirty pages of the RAM or of one disk. Reading the journal clears nothing, so a capture that
/// fails takes nothing from the next.
#[derive(Default)]
pub(crate) struct DirtyJournal {
    /// Every page that may differ from the base.
    all: PageSet,
    marks: Vec<Weak<Mutex<PageSet>>>,
}

/// An instant in a journal. For as long as it is kept, it collects the pages that change after that
/// instant.
pub(crate) struct JournalMark(Arc<Mutex<PageSet>>);

impl DirtyJournal {
    /// Notes that `pages` have changed, and forgets the marks that were dropped.
    pub fn record(&mut self, pages: &PageSet) {
        self.all |= pages;
        self.marks.retain(|mark| mark.upgrade().map(|mark| *mark.lock() |= pages).is_some());
    }

    /// Returns a mark for this instant.
    pub fn mark(&mut self) -> JournalMark {
        let mark = JournalMark(Arc::default());
        self.marks.push(Arc::downgrade(&mark.0));
        mark
    }

    /// The pages that have changed since `mark`. Without a mark, all pages that may differ from the
    /// base.
    pub fn since(&self, mark: Option<&JournalMark>) -> PageSet {
        mark.map_or_else(|| self.all.clone(), |mark| mark.0.lock().clone())
    }
}
