//! Which pages of the RAM or a disk have changed, and since when.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::PageSet;

/// No reader clears anything, so a capture that fails takes nothing from the next.
#[derive(Default)]
pub(crate) struct DirtyJournal {
    all: PageSet,
    marks: Vec<Weak<Mutex<PageSet>>>,
}

/// An instant. It collects the changes that follow, for as long as it is kept.
pub(crate) struct JournalMark(Arc<Mutex<PageSet>>);

impl DirtyJournal {
    pub fn record(&mut self, pages: &PageSet) {
        self.all |= pages;
        self.marks.retain(|mark| mark.upgrade().map(|mark| *mark.lock() |= pages).is_some());
    }

    pub fn mark(&mut self) -> JournalMark {
        let mark = JournalMark(Arc::default());
        self.marks.push(Arc::downgrade(&mark.0));
        mark
    }

    /// Without a mark, all that may differ from the base.
    pub fn since(&self, mark: Option<&JournalMark>) -> PageSet {
        mark.map_or_else(|| self.all.clone(), |mark| mark.0.lock().clone())
    }
}
