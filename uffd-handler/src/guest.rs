//! Serves the faults of one VM.
//!
//! Each VM has a thread, which answers at once for pages that the base has. Each other fault gets a
//! task of its own. So no fault queues behind another's fetch, whether of this VM or a neighbour.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::iter;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use mvm_store::{LEAF_PAGES, LeafNo, MapReader, PageNo};
use mvm_wire::Process;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep, timeout};

use crate::base::{Base, bit};
use crate::uffd::{Fill, GuestMemory};
use crate::{Counters, Error, VmStatus};

/// A fault also maps what the base has in the 2 MiB around it: a page costs fifty times less so.
const WINDOW_LEAVES: u32 = 4;
/// A VM that has waited this long for a page shows as stalled.
const STALL_AFTER: Duration = Duration::from_secs(1);
/// Damage that is found this many times running is in the store, and was not in transit.
const DAMAGE_ATTEMPTS: u32 = 3;
const FIRST_RETRY: Duration = Duration::from_millis(20);
const SLOWEST_RETRY: Duration = Duration::from_secs(1);

pub(crate) struct Guest {
    pub memory: GuestMemory,
    pub base: Arc<Base>,
    pub reader: MapReader,
    pub process: Process,
    pub exit: File,
    pub fault_timeout: Duration,
    /// What the VM had cost before it came to this handler.
    pub earlier: Counters,
    pub activity: Activity,
}

#[derive(Default)]
pub(crate) struct Activity {
    faults: AtomicU64,
    /// The pages that were mapped. It only spares system calls: the kernel may drop a mapping.
    mapped: Mutex<HashMap<LeafNo, u128>>,
    waits: Mutex<HashMap<PageNo, Wait>>,
}

struct Wait {
    since: Instant,
    last_error: Option<String>,
}

impl Guest {
    /// Returns when the VM has ended.
    pub fn serve(self: &Arc<Self>, runtime: &Handle) {
        if let Err(cause) = self.read_faults(runtime) {
            self.stop(&format!("its page faults cannot be served: {cause}"));
        }
    }

    pub fn status(&self) -> VmStatus {
        let mut counters = Counters::from(self.reader.store().traffic());
        counters.faults = self.activity.faults.load(Relaxed);
        let waits = self.activity.waits.lock();
        let longest = waits.iter().min_by_key(|(_, wait)| wait.since);
        let stall = longest.filter(|(_, wait)| wait.since.elapsed() > STALL_AFTER);
        let stall = stall.map(|(page, wait)| format!("waiting for {page}: {}", wait.cause()));
        VmStatus { counters: self.earlier + counters, stall }
    }

    fn read_faults(self: &Arc<Self>, runtime: &Handle) -> io::Result<()> {
        // An earlier handler may have read faults and died before it answered them.
        self.memory.wake(PageNo(0)..PageNo(self.memory.pages()))?;
        loop {
            let mut watched = [self.memory.as_fd(), self.process.as_fd()]
                .map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            match poll(&mut watched, PollTimeout::NONE) {
                Ok(_) if watched[1].any() == Some(true) => return Ok(()),
                Ok(_) | Err(Errno::EINTR) => {}
                Err(errno) => return Err(errno.into()),
            }
            while let Some(page) = self.memory.next_fault()? {
                self.activity.faults.fetch_add(1, Relaxed);
                if self.base.known(page.leaf()).has(page) {
                    self.answer(page)?;
                } else if self.begin_wait(page) {
                    runtime.spawn(self.clone().fetch_and_answer(page));
                }
            }
        }
    }

    /// Says whether the page still needs a task. One that is under way wakes all who wait.
    fn begin_wait(&self, page: PageNo) -> bool {
        let mut waits = self.activity.waits.lock();
        let is_new = !waits.contains_key(&page);
        waits.entry(page).or_insert(Wait { since: Instant::now(), last_error: None });
        is_new
    }

    async fn fetch_and_answer(self: Arc<Self>, page: PageNo) {
        let fetched = timeout(self.fault_timeout, self.fetch(page)).await;
        let wait = self.activity.waits.lock().remove(&page);
        let cause = match fetched {
            Ok(Ok(())) => match self.answer(page) {
                Ok(()) => return,
                Err(cause) => cause.to_string(),
            },
            Ok(Err(error)) => error.to_string(),
            Err(_) => {
                let cause = wait.as_ref().map_or("", Wait::cause);
                format!("{cause}, for {} s", self.fault_timeout.as_secs_f32())
            }
        };
        self.stop(&format!("cannot load {page} of its memory: {cause}"));
    }

    /// Keeps trying while the store is merely out of reach.
    async fn fetch(&self, page: PageNo) -> Result<(), Error> {
        let (mut damaged, mut delay) = (0, FIRST_RETRY);
        while let Err(error) = self.base.load(&self.reader, page).await {
            damaged = match &error {
                Error::Store(error) if error.is_damage() => damaged + 1,
                _ => 0,
            };
            if damaged == DAMAGE_ATTEMPTS || self.process.has_ended() {
                return Err(error);
            }
            if let Some(wait) = self.activity.waits.lock().get_mut(&page) {
                wait.last_error = Some(error.to_string());
            }
            sleep(delay).await;
            delay = SLOWEST_RETRY.min(delay * 2);
        }
        Ok(())
    }

    /// Maps `page`, which must be known, with its known neighbours, and wakes whoever waits for it.
    fn answer(&self, page: PageNo) -> io::Result<()> {
        let mut mapped = self.activity.mapped.lock();
        let first = page.leaf().0 / WINDOW_LEAVES * WINDOW_LEAVES;
        for leaf in (first..first + WINDOW_LEAVES).map(LeafNo) {
            let mut known = self.base.known(leaf);
            let done = mapped.entry(leaf).or_default();
            if leaf == page.leaf() {
                *done &= !bit(page);
            } else {
                // A neighbour that is all zero may be plain memory, outside the userfaultfd.
                known.zero = 0;
            }
            for (mask, fill) in [(known.verified, Fill::Base), (known.zero, Fill::Zero)] {
                for run in runs(leaf, mask & !*done) {
                    self.memory.map(run.start..run.end.min(PageNo(self.memory.pages())), fill)?;
                }
                *done |= mask;
            }
        }
        self.memory.wake(page..PageNo(page.0 + 1))
    }

    fn stop(&self, reason: &str) {
        crate::attachment::stop(&self.process, &self.exit, reason);
    }
}

impl Wait {
    fn cause(&self) -> &str {
        self.last_error.as_deref().unwrap_or("the store has not answered")
    }
}

/// The runs of set bits in a leaf's mask.
fn runs(leaf: LeafNo, mut mask: u128) -> impl Iterator<Item = Range<PageNo>> {
    let origin = leaf.page(0).0;
    iter::from_fn(move || {
        let start = Some(mask.trailing_zeros()).filter(|&start| start < LEAF_PAGES)?;
        let end = start + (mask >> start).trailing_ones();
        mask &= u128::MAX.unbounded_shl(end);
        Some(PageNo(origin + start)..PageNo(origin + end))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spans(mask: u128) -> Vec<(u32, u32)> {
        runs(LeafNo(1), mask).map(|run| (run.start.0, run.end.0)).collect()
    }

    #[test]
    fn runs_reach_both_ends_of_a_leaf() {
        assert_eq!(spans(0), []);
        assert_eq!(spans(u128::MAX), [(128, 256)]);
        assert_eq!(spans(0b1101 | 1 << 127), [(128, 129), (130, 132), (255, 256)]);
    }
}
