//! Finds the pages of the RAM that were written, whether by the guest, by a device or by KVM.
//!
//! A write gives this process its own copy of a page, which `/proc/self/pagemap` shows. From Linux
//! 6.7, an ioctl can also write-protect those copies, and the kernel lifts that by itself at the next
//! write. So a scan finds only what is new since the last. Before 6.7, it finds all the copies.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::{io, iter, thread};

use userfaultfd::Uffd;

use super::mapping::Mapping;
use super::pagemap::PageMap;
use super::{PageRange, PageSet, uffd};
use crate::error::{Context, Result};

/// The most gaps between written pages that are left unprotected. Each costs a system call.
const MAX_PROTECTED_GAPS: usize = 2048;
/// A scan of the whole RAM is split into at most about this many parts, of at least 32 MiB.
const MAX_PARTS: u32 = 64;
const MIN_PART_PAGES: u32 = 8192;
const MAX_THREADS: usize = 4;

/// Finds written pages through `/proc/self/pagemap`.
pub(super) struct WriteTracker {
    pagemap: Arc<PageMap>,
    /// The userfaultfd that write-protects the pages which are not under the page handler's. It is
    /// `None` where the kernel cannot track writes.
    tracker: Option<Uffd>,
}

impl WriteTracker {
    pub fn new(pagemap: Arc<PageMap>) -> Self {
        Self { pagemap, tracker: uffd::open_tracker().ok() }
    }

    /// Starts to track `pages`. Call it before the first scan, with all pages that are under no
    /// other userfaultfd. If that fails, scans fall back to finding all private pages.
    pub fn track(&mut self, mapping: &Mapping, pages: &PageSet) {
        self.tracker.take_if(|tracker| {
            pages.runs(u32::MAX).any(|run| uffd::track(tracker, mapping, run).is_err())
        });
    }

    /// The tracker's userfaultfd, if the kernel can track writes.
    pub fn uffd(&self) -> Option<&Uffd> {
        self.tracker.as_ref()
    }

    /// The pages that may have been written since they were last protected. This changes nothing,
    /// so KVM keeps its mappings, and the kernel skips the ranges that have no page tables.
    pub fn find(&mut self, mapping: &Mapping) -> Result<PageSet> {
        self.scan_or_list(mapping, &(0..mapping.pages()).into(), false)
    }

    /// Protects the pages that `find` has returned, and returns them along with any near them that
    /// were written since. A write during the call shows in this result or in the next `find`.
    ///
    /// KVM drops its mappings of every range that is protected, whether or not a page there was
    /// written. So the gaps between the pages are left out, as far as that is worth a call each.
    pub fn protect(&mut self, mapping: &Mapping, written: &PageSet) -> Result<PageSet> {
        if self.tracker.is_none() {
            return Ok(PageSet::default());
        }
        self.scan_or_list(mapping, &written.spans(1, MAX_PROTECTED_GAPS), true)
    }

    fn scan_or_list(
        &mut self,
        mapping: &Mapping,
        pages: &PageSet,
        protect: bool,
    ) -> Result<PageSet> {
        if self.tracker.is_some() {
            let scanned = match protect {
                true => self.pagemap.written_pages(mapping, pages.runs(u32::MAX), true),
                false => self.scan_in_parallel(mapping, pages),
            };
            match scanned {
                Ok(pages) => return Ok(pages),
                // The failed scan may have protected pages without reporting them, so later scans
                // could miss writes.
                Err(_) => self.tracker = None,
            }
        }
        self.pagemap.private_pages(mapping).context("read the page map")
    }

    /// Finds the written pages on several cores, since the guest waits for this and the kernel
    /// examines each mapped page. The threads take turns at picking the next part.
    fn scan_in_parallel(&self, mapping: &Mapping, pages: &PageSet) -> io::Result<PageSet> {
        let part_pages = (mapping.pages() / MAX_PARTS).max(MIN_PART_PAGES);
        let parts: Vec<PageRange> = pages.runs(part_pages).collect();
        let (cores, next) =
            (thread::available_parallelism().map_or(1, usize::from), AtomicUsize::new(0));
        let work = || {
            self.pagemap.written_pages(
                mapping,
                iter::from_fn(|| parts.get(next.fetch_add(1, Relaxed)).copied()),
                false,
            )
        };
        thread::scope(|scope| {
            let (started, has_started) = mpsc::channel::<()>();
            // A thread that cannot be started leaves its parts to the others.
            let start = |_| {
                let (started, work) = (started.clone(), &work);
                let signal_and_work = move || {
                    drop(started);
                    work()
                };
                thread::Builder::new().spawn_scoped(scope, signal_and_work).ok()
            };
            let others: Vec<_> =
                (1..cores.min(MAX_THREADS).min(parts.len())).filter_map(start).collect();
            // A new thread maps memory, which would have to wait for each call of a scan.
            drop(started);
            let _ = has_started.recv();
            others.into_iter().try_fold(work()?, |mut all, other| {
                all |= &other.join().expect("a panic aborts")?;
                Ok(all)
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use vm_memory::{Bytes, GuestAddress};

    use super::*;

    #[test]
    fn a_scan_finds_the_writes_since_the_last_or_all_where_the_kernel_cannot_track() {
        for may_track in [true, false] {
            let mapping = Mapping::new(64).unwrap();
            let mut writes = WriteTracker::new(Arc::new(PageMap::open().unwrap()));
            writes.tracker.take_if(|_| !may_track);
            writes.track(&mapping, &(0..64).into());
            let is_tracked = writes.tracker.is_some();
            let mut after_writing = |pages: &[u64]| {
                for page in pages {
                    mapping.guest().write_obj(1u8, GuestAddress(page * 4096)).unwrap();
                }
                let written = writes.find(&mapping).unwrap();
                assert_eq!(writes.find(&mapping).unwrap(), written);
                writes.protect(&mapping, &written).unwrap();
                written.runs(1).map(|run| run.first).collect::<Vec<_>>()
            };
            assert_eq!(after_writing(&[3, 9]), [3, 9]);
            let expected: &[u32] = if is_tracked { &[9, 63] } else { &[3, 9, 63] };
            assert_eq!(after_writing(&[9, 63]), expected);
        }
    }
}
