//! Gives the pages that a guest has no use for back to the host.
//!
//! Dropping a private copy uncovers what lies under it, and the guest makes nothing of a free page's
//! content. So captures take such a page for zero until it is written again.

use nix::fcntl::{FallocateFlags, fallocate};

use super::{PageSet, Ram, Settled};

impl Ram {
    /// A page that cannot be freed stays as it is, which costs only memory.
    pub fn free(&self, pages: &PageSet) {
        let (history, pages) =
            (&mut *self.history.lock(), pages & &(0..self.mapping.pages()).into());
        if let Some(file) = &history.boot_file {
            let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
            for run in pages.runs(u32::MAX) {
                let [offset, len] = [run.offset(), run.bytes()].map(|it| (it as u64).cast_signed());
                let _ = fallocate(file, punch, offset, len);
            }
            history.boot_data -= &pages;
            return;
        }
        let pages = &pages - &history.pinned;
        pages.runs(u32::MAX).for_each(|run| drop(self.mapping.evict(run)));
        history.journal.record(&pages);
        history.freed |= &pages;
    }
}

impl Settled<'_> {
    /// They count as changed, and must not be read: a holder may find a stored base's hole there.
    pub fn freed(&self) -> PageSet {
        self.ram.history.lock().freed.clone()
    }
}
