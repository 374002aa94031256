//! Notes what a clone touches: for a recording, or to learn a working set where there is none.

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

use super::Script;
use crate::guest::Guest;

/// A lesson ends this long after it began, or at 128 MiB, or with its VM.
const LESSON_TIME: Duration = Duration::from_secs(30);
const LESSON_PAGES: usize = 1 << 15;
/// A clone that touched less than 1 MiB has most likely had no request, so the next is tried.
const MIN_LEARNED_PAGES: usize = 256;
const SAVE_INTERVAL: Duration = Duration::from_millis(100);
const MAX_FILE: u64 = 4 << 20;

pub(crate) struct Log {
    state: Mutex<(Trace, HashSet<(u8, PageNo)>)>,
    limit: usize,
}

impl Log {
    pub fn new(maps: Vec<ContentHash>, limit: usize) -> Self {
        Self { state: Mutex::new((Trace { maps, touches: Vec::new() }, HashSet::new())), limit }
    }

    /// Says whether there was room.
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

impl Script {
    /// Makes a clone the one to learn from, if one may be needed.
    pub fn enrol(&self, maps: Vec<ContentHash>) -> Option<Arc<Log>> {
        let mut lesson = self.lesson.lock();
        let is_needed = self.stage.borrow().trace.is_none() && lesson.strong_count() == 0;
        let log = is_needed.then(|| Arc::new(Log::new(maps, LESSON_PAGES)))?;
        *lesson = Arc::downgrade(&log);
        Some(log)
    }

    /// For the clones that start while another is being learned from.
    pub(super) fn lesson_so_far(&self, guest: &Guest) -> Option<Arc<Trace>> {
        let lesson = self.lesson.lock().upgrade().filter(|_| guest.log().is_none())?;
        Some(Arc::new(lesson.trace()))
    }

    /// Returns when the lesson is over. It is saved as it goes, since a handler gets no warning.
    pub async fn learn(&self, log: &Log, guest: &Guest) {
        let (began, mut saved) = (Instant::now(), MIN_LEARNED_PAGES);
        loop {
            let is_over =
                began.elapsed() > LESSON_TIME || saved >= log.limit || guest.vm.process.has_ended();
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
            self.stage.send_modify(|stage| stage.trace = Some(Arc::new(log.trace())));
        }
    }
}

/// The file only names pages, which are then fetched and checked as any other. So it is not trusted.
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
