//! Logs the pages that a clone touches: for an explicit recording, or to learn a working set for a
//! snapshot that has none. A learned working set is kept in a file on this host.

use std::collections::HashSet;
use std::fs::{DirBuilder, File};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use mvm_files::{Durability, folder_of, replace};
use mvm_store::{ContentHash, PageNo, SetKey, Touch, Trace};
use parking_lot::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

use super::PrefetchPlan;
use crate::guest::Guest;

/// Learning ends after this time, or at `MAX_LEARNED_PAGES`, or when the VM ends.
const MAX_LEARNING_TIME: Duration = Duration::from_secs(30);
/// 128 MiB of pages.
const MAX_LEARNED_PAGES: usize = 1 << 15;
/// A clone that touched less than 1 MiB has most likely served no request. Its log is dropped, and
/// the next clone is learned from.
const MIN_LEARNED_PAGES: usize = 256;
const SAVE_INTERVAL: Duration = Duration::from_millis(100);
const MAX_FILE: u64 = 4 << 20;

/// The distinct pages that one VM has touched, in order, up to a limit.
pub(crate) struct TouchLog {
    state: Mutex<(Trace, HashSet<(u8, PageNo)>)>,
    limit: usize,
}

impl TouchLog {
    pub fn new(maps: Vec<ContentHash>, limit: usize) -> Self {
        Self { state: Mutex::new((Trace { maps, touches: Vec::new() }, HashSet::new())), limit }
    }

    /// Adds the pages that are not in the log yet. Returns false, and adds none, if the log is
    /// full.
    pub fn note(&self, map: u8, pages: Range<u32>) -> bool {
        let (trace, seen) = &mut *self.state.lock();
        let has_room = trace.touches.len() < self.limit;
        let new = pages.map(PageNo).filter(|&page| has_room && seen.insert((map, page)));
        trace.touches.extend(new.map(|page| Touch {
            map,
            page,
            is_written: false,
            is_zero: false,
        }));
        has_room
    }

    pub fn trace(&self) -> Trace {
        self.state.lock().0.clone()
    }

    fn len(&self) -> usize {
        self.state.lock().0.touches.len()
    }
}

impl PrefetchPlan {
    /// Returns a new log for a clone to fill, unless there is a working set already or another
    /// clone is being learned from.
    pub fn start_learning(&self, maps: Vec<ContentHash>) -> Option<Arc<TouchLog>> {
        let mut learning_log = self.learning_log.lock();
        let is_needed = self.progress.borrow().trace.is_none() && learning_log.strong_count() == 0;
        let log = is_needed.then(|| Arc::new(TouchLog::new(maps, MAX_LEARNED_PAGES)))?;
        *learning_log = Arc::downgrade(&log);
        Some(log)
    }

    /// The pages learned so far, for a clone that starts while another is being learned from.
    pub(super) fn trace_learned_so_far(&self, guest: &Guest) -> Option<Arc<Trace>> {
        let learning_log = self.learning_log.lock().upgrade().filter(|_| guest.log().is_none())?;
        Some(Arc::new(learning_log.trace()))
    }

    /// Saves `log` periodically until learning ends, and then makes it the plan's working set. It
    /// is saved on the way because a handler can be killed without warning.
    pub async fn learn(&self, log: &TouchLog, guest: &Guest) {
        let (began, mut saved) = (Instant::now(), MIN_LEARNED_PAGES);
        loop {
            let is_over = began.elapsed() > MAX_LEARNING_TIME
                || saved >= log.limit
                || guest.vm.process.has_ended();
            if log.len() > saved {
                let (file, key, trace) = (self.file.clone(), self.key, log.trace());
                saved = trace.touches.len();
                if let Ok(Err(error)) =
                    spawn_blocking(move || write(&file, &trace.encode(key))).await
                {
                    tracing::debug!("cannot keep a learned working set: {error}");
                }
            }
            if is_over {
                break;
            }
            sleep(SAVE_INTERVAL).await;
        }
        if saved > MIN_LEARNED_PAGES {
            self.progress.send_modify(|progress| progress.trace = Some(Arc::new(log.trace())));
        }
    }
}

/// Reads a learned working set. The file need not be trusted: it only names pages, which are then
/// fetched and verified like any others.
pub(super) async fn read(path: PathBuf, key: SetKey) -> Option<Trace> {
    let read = move || {
        let mut bytes = Vec::new();
        File::open(path).ok()?.take(MAX_FILE).read_to_end(&mut bytes).ok()?;
        Trace::decode(&bytes, key)
    };
    spawn_blocking(read).await.ok()?
}

fn write(path: &Path, bytes: &[u8]) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder_of(path))?;
    replace(path, bytes, Durability::Unsynced)
}
