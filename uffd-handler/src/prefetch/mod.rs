//! Prefetching of a snapshot's working set: the pages that its clones touch first.
//!
//! The working set is fetched into the bases once (`load`), and mapped into each clone while that
//! clone starts (`replay`). It comes from a recording in the store, or else from what this host has
//! learned (`learn`). If anything fails here, the pages are simply fetched at their faults.

mod learn;
mod load;
mod replay;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use mvm_store::{ContentHash, PageNo, SetKey, SnapshotId, Store, Touch, Trace};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::watch;

pub(crate) use self::learn::TouchLog;
pub(crate) use self::load::BaseSource;
use crate::base::Base;

/// A fault on one of this many pages that are next to be loaded waits briefly for the load, instead
/// of fetching the page at once.
const IMMINENT_PAGES: usize = 2048;

/// The working set of one snapshot on this host, and how much of it has been loaded.
pub(crate) struct PrefetchPlan {
    key: SetKey,
    progress: watch::Sender<LoadProgress>,
    /// The file in which a learned working set is kept.
    file: PathBuf,
    /// The log of the clone that is being learned from.
    learning_log: Mutex<Weak<TouchLog>>,
    /// The handle through which the plan is loaded, while its traffic counts towards no VM.
    unclaimed_store: Mutex<Option<Store>>,
}

/// How far the loading of a working set has come.
#[derive(Clone, Default)]
struct LoadProgress {
    /// The working set's pages, once they are known.
    trace: Option<Arc<Trace>>,
    /// How many pages from the start of the trace are in the bases.
    ready: usize,
    /// Whether loading has ended, with or without success.
    is_done: bool,
    /// Whether the store failed to say if it has a recording. If so, the next clone asks again.
    is_provisional: bool,
}

/// The prefetch plans of all snapshots in use.
pub(crate) struct PrefetchPlans {
    folder: PathBuf,
    /// Each plan lasts as long as the base of its snapshot's memory.
    all: Mutex<HashMap<SnapshotId, Vec<Entry>>>,
}

type Entry = (Weak<Base>, Arc<PrefetchPlan>);

impl PrefetchPlans {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, all: Mutex::default() }
    }

    /// Finds a snapshot's plan, or creates it and starts to load it. The first of `sources` must be
    /// the snapshot's memory.
    pub fn open(
        &self,
        key: SetKey,
        sources: Vec<BaseSource>,
        runtime: &Handle,
    ) -> Option<Arc<PrefetchPlan>> {
        self.find_or_start(key, sources, None, runtime)
    }

    /// Like `open`, for a VM that is yet to be attached. The traffic will count towards the first VM
    /// that uses the plan.
    pub fn open_ahead(&self, snapshot: SnapshotId, sources: Vec<BaseSource>, runtime: &Handle) {
        let key = SetKey::new(snapshot, sources.iter().map(|(_, reader)| reader.root()));
        let store = sources.first().map(|(_, reader)| reader.store().clone());
        self.find_or_start(key, sources, store, runtime);
    }

    fn find_or_start(
        &self,
        key: SetKey,
        sources: Vec<BaseSource>,
        unclaimed_store: Option<Store>,
        runtime: &Handle,
    ) -> Option<Arc<PrefetchPlan>> {
        let memory = Arc::downgrade(&sources.first()?.0);
        let mut all = self.all.lock();
        let known = all.entry(key.snapshot).or_default();
        known.retain(|(_, plan)| !plan.progress.borrow().is_provisional);
        if let Some((_, plan)) = known.iter().find(|(base, _)| base.ptr_eq(&memory)) {
            return Some(plan.clone());
        }
        let (progress, file) =
            (watch::Sender::default(), self.folder.join(key.snapshot.to_string()));
        let (learning_log, unclaimed_store) = (Mutex::default(), Mutex::new(unclaimed_store));
        let plan = Arc::new(PrefetchPlan { key, progress, file, learning_log, unclaimed_store });
        known.push((memory, plan.clone()));
        runtime.spawn(plan.clone().load(sources));
        Some(plan)
    }

    /// Whether a working set of the snapshot has been found or learned, and its loading has ended.
    pub fn is_loaded(&self, snapshot: SnapshotId) -> bool {
        self.all.lock().get(&snapshot).into_iter().flatten().any(|(_, plan)| {
            let progress = plan.progress.borrow();
            progress.is_done && progress.trace.is_some()
        })
    }

    /// Drops a snapshot's plans, so that its next clone looks for a working set again.
    pub fn forget(&self, snapshot: SnapshotId) {
        self.all.lock().remove(&snapshot);
    }

    /// Drops the plans whose bases have been freed.
    pub fn sweep(&self) {
        self.all.lock().retain(|_, known| {
            known.retain(|(base, _)| base.strong_count() > 0);
            !known.is_empty()
        });
    }
}

impl PrefetchPlan {
    /// The handle from `open_ahead`, for the first VM that asks.
    pub fn take_unclaimed_store(&self) -> Option<Store> {
        self.unclaimed_store.lock().take()
    }

    /// Whether `page` is among the next pages that loading will put into the base of `map`.
    pub fn is_about_to_load(&self, map: ContentHash, page: PageNo) -> bool {
        let LoadProgress { trace: Some(trace), ready, is_done: false, .. } =
            &*self.progress.borrow()
        else {
            return false;
        };
        let mut next = trace.touches.iter().skip(*ready).take(IMMINENT_PAGES);
        next.any(|touch| touch.page == page && trace.maps.get(usize::from(touch.map)) == Some(&map))
    }
}

/// Whether `next` is the page right after `one`, in the same leaf of the same map.
fn are_adjacent(one: &Touch, next: &Touch) -> bool {
    one.map == next.map
        && one.page.leaf() == next.page.leaf()
        && next.page.0.checked_sub(1) == Some(one.page.0)
}

/// The page range of a run of adjacent touches.
fn pages_of(run: &[Touch]) -> std::ops::Range<PageNo> {
    run[0].page..PageNo(run[run.len() - 1].page.0.saturating_add(1))
}
