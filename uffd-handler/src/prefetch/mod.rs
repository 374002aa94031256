//! Brings a snapshot's working set into its bases once, and into each clone while that starts.
//!
//! It comes from a recording in the store, or else from what this host has learned. Whatever goes
//! wrong here only leaves the pages to be fetched at their faults.

mod learn;
mod load;
mod replay;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use mvm_store::{ContentHash, PageNo, SetKey, SnapshotId, Touch, Trace};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::watch;

pub(crate) use self::learn::Log;
pub(crate) use self::load::Source;
use crate::base::Base;

/// A fault on one of the next so many pages to arrive does best to wait for that.
const IMMINENT_PAGES: usize = 2048;

/// The working set of one snapshot on this host.
pub(crate) struct Script {
    key: SetKey,
    stage: watch::Sender<Stage>,
    /// Where a learned one is kept.
    file: PathBuf,
    /// The log of the clone that is being learned from.
    lesson: Mutex<Weak<Log>>,
}

#[derive(Clone, Default)]
struct Stage {
    trace: Option<Arc<Trace>>,
    /// The bases have this many of its pages.
    ready: usize,
    /// Nothing more is on its way.
    is_done: bool,
    /// The store could not say whether it has a recording, so the next clone asks again.
    is_makeshift: bool,
}

pub(crate) struct Scripts {
    folder: PathBuf,
    /// Each lasts as long as the base of its snapshot's memory.
    all: Mutex<HashMap<SnapshotId, Vec<Entry>>>,
}

type Entry = (Weak<Base>, Arc<Script>);

impl Scripts {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, all: Mutex::default() }
    }

    /// Finds the script, or begins to load it. The first source is the memory.
    pub fn open(&self, key: SetKey, sources: Vec<Source>, runtime: &Handle) -> Option<Arc<Script>> {
        let memory = Arc::downgrade(&sources.first()?.0);
        let mut all = self.all.lock();
        let known = all.entry(key.snapshot).or_default();
        known.retain(|(_, script)| !script.stage.borrow().is_makeshift);
        if let Some((_, script)) = known.iter().find(|(base, _)| base.ptr_eq(&memory)) {
            return Some(script.clone());
        }
        let (stage, file) = (watch::Sender::default(), self.folder.join(key.snapshot.to_string()));
        let script = Arc::new(Script { key, stage, file, lesson: Mutex::default() });
        known.push((memory, script.clone()));
        runtime.spawn(script.clone().load(sources));
        Some(script)
    }

    pub fn forget(&self, snapshot: SnapshotId) {
        self.all.lock().remove(&snapshot);
    }

    pub fn sweep(&self) {
        self.all.lock().retain(|_, known| {
            known.retain(|(base, _)| base.strong_count() > 0);
            !known.is_empty()
        });
    }
}

impl Script {
    pub fn is_about_to_bring(&self, map: ContentHash, page: PageNo) -> bool {
        let Stage { trace: Some(trace), ready, is_done: false, .. } = &*self.stage.borrow() else {
            return false;
        };
        let mut next = trace.touches.iter().skip(*ready).take(IMMINENT_PAGES);
        next.any(|touch| touch.page == page && trace.maps.get(usize::from(touch.map)) == Some(&map))
    }
}

/// Whether two touches are of neighbouring pages in one leaf.
fn adjoin(one: &Touch, next: &Touch) -> bool {
    one.map == next.map
        && one.page.leaf() == next.page.leaf()
        && next.page.0.checked_sub(1) == Some(one.page.0)
}

/// The pages of touches that each adjoin the next.
fn pages_of(run: &[Touch]) -> std::ops::Range<PageNo> {
    run[0].page..PageNo(run[run.len() - 1].page.0.saturating_add(1))
}
