//! Keeps all bases together within a memory budget, by evicting leaves with a second-chance queue.
//!
//! The handler cannot see a guest use a page that is already mapped. So an evicted leaf that is
//! still in use comes back through a fault, and a leaf that any clone has faulted on gets a second
//! chance.

use std::collections::VecDeque;
use std::sync::Weak;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use mvm_store::{LeafNo, PAGE_SIZE};
use parking_lot::Mutex;

use crate::base::Base;

/// The memory limit for all bases, their current use, and the eviction queue.
pub(crate) struct Budget {
    limit: AtomicU64,
    pages: AtomicU64,
    evicted_pages: AtomicU64,
    /// The eviction queue. Each leaf that has pages in a base's file is in it once.
    queue: Mutex<VecDeque<(Weak<Base>, LeafNo)>>,
}

impl Budget {
    pub fn unlimited() -> Self {
        let (pages, evicted_pages, queue) = Default::default();
        Self { limit: u64::MAX.into(), pages, evicted_pages, queue }
    }

    pub fn set_limit(&self, bytes: u64) {
        self.limit.store(bytes, Relaxed);
    }

    pub fn limit(&self) -> u64 {
        self.limit.load(Relaxed)
    }

    pub fn used(&self) -> u64 {
        self.pages.load(Relaxed) * PAGE_SIZE as u64
    }

    pub fn evicted(&self) -> u64 {
        self.evicted_pages.load(Relaxed) * PAGE_SIZE as u64
    }

    /// Counts pages that a base has gained. If they are their leaf's first, `new_leaf` names the
    /// leaf, which joins the eviction queue.
    pub fn charge(&self, pages: u32, new_leaf: Option<(Weak<Base>, LeafNo)>) {
        self.pages.fetch_add(pages.into(), Relaxed);
        new_leaf.into_iter().for_each(|leaf| self.queue.lock().push_back(leaf));
    }

    /// Stops counting the pages of a base that was dropped, and removes its leaves from the queue.
    pub fn refund(&self, pages: u64) {
        self.pages.fetch_sub(pages, Relaxed);
        self.queue.lock().retain(|(base, _)| base.strong_count() > 0);
    }

    /// Evicts leaves until the bases fit the limit. The caller must not hold a lock of any base.
    pub fn enforce(&self) {
        while self.used() > self.limit() {
            let Some((weak, leaf)) = self.queue.lock().pop_front() else { return };
            let Some(base) = weak.upgrade() else { continue };
            match base.evict(leaf) {
                Some(pages) => {
                    self.pages.fetch_sub(pages.into(), Relaxed);
                    self.evicted_pages.fetch_add(pages.into(), Relaxed);
                }
                None => self.queue.lock().push_back((weak, leaf)),
            }
        }
    }
}
