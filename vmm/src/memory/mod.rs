//! The guest's RAM, and the record of which pages the guest has written.
//!
//! A clone's RAM is a private mapping over a *base*, a file that all clones of a snapshot share. A
//! fork has *layers* over its base, with what its ancestors wrote. A booted VM runs on a memfd of
//! its own, which becomes a base at its first capture.

mod anonymous;
mod backing;
mod boot;
mod filler;
mod fork;
mod free;
mod holder;
mod journal;
mod layer;
mod layer_copy;
mod lazy;
mod mapping;
mod pagemap;
mod pages;
mod stream;
#[cfg(test)]
mod tests;
mod uffd;
mod writes;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use mvm_wire::Fd;
use parking_lot::Mutex;
use vm_memory::{Bytes, GuestMemoryMmap, VolatileSlice};

pub use self::backing::Backing;
use self::backing::Base;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) use self::backing::new_file;
use self::boot::BootMemory;
pub(crate) use self::fork::ForkCleanup;
use self::fork::ForkPoint;
pub(crate) use self::holder::HolderProcess;
pub(crate) use self::journal::{DirtyJournal, JournalMark};
pub(crate) use self::lazy::LazyMapper;
pub use self::lazy::{LazyMemory, LazyRegion, RamWriter};
use self::mapping::{DetachedMapping, Mapping, StagedMapping};
use self::pagemap::PageMap;
use self::pages::SparseLayer;
pub use self::pages::{PAGE_SIZE, PageRange, PageSet};
pub(crate) use self::stream::PageStream;
pub use self::uffd::check_userfaultfd;
use self::writes::WriteTracker;
use crate::MachineConfig;
use crate::confine::ThreadRole;
use crate::error::{Context, Error, Result};

/// Up to this many pages are copied during a capture's pause. That is quicker than starting a holder
/// process, after which the guest would have to fault on all its pages again.
const MAX_COPIED_IN_PAUSE: u64 = 4096;

/// How long a capture of a fork waits for the pages of the fork's parent. It is shorter than the
/// daemon waits for an answer.
const FILL_TIMEOUT: Duration = Duration::from_secs(40);

/// The RAM of one machine.
pub(crate) struct Ram {
    mapping: Arc<Mapping>,
    state: Mutex<RamState>,
    /// In a fork: a channel that closes once the filler thread has put the parent's pages in place.
    filling: Mutex<Option<Receiver<()>>>,
    /// Set while that thread has long been waiting for a page.
    is_filler_stalled: Arc<AtomicBool>,
    /// Whether the RAM was restored, so that a first touch of a page may wait for another process.
    is_lazy: AtomicBool,
    pagemap: Arc<PageMap>,
}

/// What is known about the RAM's pages.
struct RamState {
    /// Whether the RAM is as `anonymous.rs` describes.
    is_anonymous: bool,
    /// Present from a boot until the first capture.
    boot: Option<BootMemory>,
    /// The backing at the last fork, or else at the restore or the first capture.
    fork_point: Option<ForkPoint>,
    /// Pages that the write tracker has yet to cover. Tracking slows page faults down, so it starts
    /// only at the first capture.
    untracked: PageSet,
    writes: WriteTracker,
    journal: DirtyJournal,
    /// Pages that the guest has given to the balloon, and has not written since.
    freed: PageSet,
    /// A fork parent's pages that were copied over a stored base. They cannot be freed, because the
    /// page handler would answer no fault there.
    pinned: PageSet,
    /// Pages at which the base or a layer may hold other bytes than zeroes. Dropping the private
    /// copy of such a page uncovers those bytes.
    nonzero_in_backing: PageSet,
}

/// The RAM at the instant of a capture. Call `finish` before the machine runs again, and drop this
/// afterwards, because dropping it can take a while.
pub(crate) struct CapturedRam<'a> {
    ram: &'a Ram,
    /// The pages that were found written, and have yet to be protected.
    written: PageSet,
    /// At a booted VM's first capture: the private mapping that has yet to take the RAM's place.
    staged: Option<StagedMapping>,
    detached: Option<DetachedMapping>,
}

impl Ram {
    /// Creates RAM that reads as zeroes. Call `map_boot_memfd` or `restore` next.
    pub fn new(config: MachineConfig) -> Result<Self> {
        Self::on(Mapping::new(config.pages()).context("map the guest's memory")?)
    }

    fn on(mapping: Mapping) -> Result<Self> {
        let pagemap = Arc::new(PageMap::open()?);
        let state = RamState {
            is_anonymous: false,
            boot: None,
            fork_point: None,
            untracked: (0..mapping.pages()).into(),
            writes: WriteTracker::new(pagemap.clone()),
            journal: DirtyJournal::default(),
            freed: PageSet::default(),
            pinned: PageSet::default(),
            nonzero_in_backing: PageSet::default(),
        };
        let (mapping, state) = (Arc::new(mapping), Mutex::new(state));
        let (filling, is_filler_stalled, is_lazy) = Default::default();
        Ok(Self { mapping, state, filling, is_filler_stalled, is_lazy, pagemap })
    }

    /// Puts the RAM on a new shared memfd, for a guest that boots. Anonymous RAM stays as it is.
    pub fn map_boot_memfd(&self) -> Result<()> {
        let state = &mut *self.state.lock();
        if !state.is_anonymous {
            state.boot = Some(BootMemory::new(&self.mapping).context("create the memory")?);
        }
        Ok(())
    }

    /// Makes the RAM read as `backing`. A stored base is registered with `mapper`, and must be its
    /// first region. If a fork later cannot get one of its parent's pages, or not within
    /// `fault_timeout`, `fail` is called on another thread, and must end the process.
    pub fn restore(
        &self,
        mut backing: Backing,
        mapper: &mut LazyMapper,
        fault_timeout: Option<Duration>,
        fail: impl FnOnce(io::Error) + Send + 'static,
    ) -> Result<()> {
        let (unserved, filler) = backing.apply(&self.mapping, mapper)?;
        self.is_lazy.store(true, Relaxed);
        if let Some(mut filler) = filler {
            filler.fault_timeout = fault_timeout;
            filler.is_stalled = self.is_filler_stalled.clone();
            let (working, done) = mpsc::channel();
            *self.filling.lock() = Some(done);
            ThreadRole::Control.spawn("filler", move || {
                filler.fill().unwrap_or_else(fail);
                // Its userfaultfd must be closed before a capture tracks the same pages.
                drop((filler, working));
            })?;
        }
        // This VM's own forks come after the filler has ended, when all layers are complete.
        backing.layers.iter_mut().for_each(|layer| layer.progress = None);
        self.state.lock().adopt(backing, unserved, self.mapping.pages());
        Ok(())
    }

    /// The RAM by guest address, for KVM and the devices.
    pub fn guest(&self) -> &GuestMemoryMmap {
        self.mapping.guest()
    }

    /// The pages that this process can read without a fault. It fails before Linux 6.7.
    pub fn mapped_pages(&self) -> Result<PageSet> {
        self.pagemap.present_pages(&self.mapping).context("scan the page map")
    }

    /// Whether using these parts of the RAM may have to wait for the store, or for a fork's parent.
    pub fn may_wait_for(&self, slices: &[VolatileSlice]) -> bool {
        let is_present = |slice| self.pagemap.is_present(slice).unwrap_or(false);
        self.is_lazy.load(Relaxed) && !slices.iter().all(is_present)
    }

    /// Waits until these parts of the RAM are loaded.
    pub fn load(&self, slices: &[VolatileSlice]) {
        for slice in slices.iter().filter(|_| self.is_lazy.load(Relaxed)) {
            let offsets = (0..slice.len()).step_by(PAGE_SIZE).chain(slice.len().checked_sub(1));
            offsets.for_each(|offset| drop(slice.load::<u8>(offset, Relaxed)));
        }
    }

    /// Whether this is a fork that has long been waiting for a page of its parent's.
    pub fn is_stalled_on_parent(&self) -> bool {
        self.is_filler_stalled.load(Relaxed)
    }

    /// Notes where a booted VM's memory has data by now. Finding that takes time for each page, so
    /// this shortens the VM's first capture.
    pub fn survey_boot_memory(&self) -> Result<()> {
        let Some(BootMemory { file, data }) = &mut self.state.lock().boot else { return Ok(()) };
        data.add_data_in(file).context("examine the memory")
    }

    /// Waits until a fork has all of its parent's pages. Call it before each capture.
    pub fn wait_until_filled(&self) -> Result<()> {
        match self.filling.lock().as_ref().map(|done| done.recv_timeout(FILL_TIMEOUT)) {
            Some(Err(RecvTimeoutError::Timeout)) => {
                let cause = io::Error::other("the process that copies it is stopped or very slow");
                Err(cause).context("get the memory of the VM's parent")
            }
            _ => Ok(()),
        }
    }

    /// Does the part of `capture` that is possible while the machine runs. Write-protecting or
    /// unmapping a page costs more than anything else in a pause, since KVM has to drop its own
    /// mapping of it.
    pub fn prepare_capture(&self) -> Result<()> {
        let (state, mapping) = (&mut *self.state.lock(), &self.mapping);
        if state.is_anonymous {
            return self.load_all();
        } else if let Some(boot) = &mut state.boot {
            return boot.unmap(mapping).context("unmap the memory");
        } else if state.writes.uffd().is_none() {
            return Ok(());
        }
        let written = state.find_writes(mapping)?;
        let written = state.writes.protect(mapping, &written)?;
        state.note_writes(&written);
        Ok(())
    }

    /// Freezes a booted VM's memfd into a base while the machine runs, if the kernel allows that.
    ///
    /// Forks get the base with all that it holds. So call this only once the guest has wiped its
    /// secrets for a capture.
    pub fn freeze_boot_memory(&self) -> Result<()> {
        let (state, mapping) = (&mut *self.state.lock(), &self.mapping);
        if let Some((boot, uffd)) = state.boot.as_mut().zip(state.writes.uffd()) {
            let backing = boot.freeze_running(mapping, uffd).context("freeze the memory")?;
            state.adopt(backing, (0..mapping.pages()).into(), mapping.pages());
        }
        Ok(())
    }

    /// The pages that earlier scans have found changed since `mark`. After `prepare_capture`, that
    /// is most of those that the capture will find.
    pub fn known_changes(&self, mark: Option<&JournalMark>) -> PageSet {
        self.state.lock().journal.since(mark)
    }

    /// The base, if it is a frozen one, and its pages that the last scan has found unchanged.
    pub fn frozen_base(&self) -> Option<(Fd, PageSet)> {
        let state = self.state.lock();
        let ForkPoint { backing, mark } = state.fork_point.as_ref()?;
        let Base::Frozen(base) = &backing.base else { return None };
        let mut unchanged = &(&base.pages - &state.journal.since(Some(mark))) - &backing.freed;
        backing.layers.iter().for_each(|layer| unchanged -= &layer.pages);
        Some((base.file.clone(), unchanged))
    }

    /// Records all writes up to now in the journal, and freezes a booted VM's memfd into a base.
    /// The machine must be frozen.
    pub fn capture(&self) -> Result<CapturedRam<'_>> {
        let (state, mapping) = (&mut *self.state.lock(), &self.mapping);
        let (written, staged) = match &mut state.boot {
            Some(boot) => {
                let (backing, staged) = boot.freeze(mapping).context("freeze the memory")?;
                state.adopt(backing, (0..mapping.pages()).into(), mapping.pages());
                (PageSet::default(), Some(staged))
            }
            None if state.is_anonymous => {
                state.journal.record(&(0..mapping.pages()).into());
                (PageSet::default(), None)
            }
            None => (state.find_writes(mapping)?, None),
        };
        Ok(CapturedRam { ram: self, written, staged, detached: None })
    }
}

impl RamState {
    /// Adds the pages that were written since they were last protected to the journal, and returns
    /// them.
    fn find_writes(&mut self, mapping: &Mapping) -> Result<PageSet> {
        self.writes.track(mapping, &std::mem::take(&mut self.untracked));
        self.writes.find(mapping).inspect(|written| self.note_writes(written))
    }

    fn note_writes(&mut self, written: &PageSet) {
        self.journal.record(written);
        self.freed -= written;
    }

    /// Notes that the RAM of `pages` now reads as `backing`, and that no handler serves `unserved`.
    fn adopt(&mut self, backing: Backing, unserved: PageSet, pages: u32) {
        (self.boot, self.untracked) = (None, unserved);
        self.journal.record(&backing.changed());
        self.freed = backing.freed.clone();
        self.nonzero_in_backing = backing.data(pages);
        self.pinned = &(&backing.changed() - &backing.freed) - &self.untracked;
        self.fork_point = Some(ForkPoint { backing, mark: self.journal.mark() });
    }
}

impl CapturedRam<'_> {
    /// Returns the pages that have changed since `mark`, or without one since the stored base, and
    /// a mark for this instant.
    pub fn changes(&self, mark: Option<&JournalMark>) -> (PageSet, JournalMark) {
        let journal = &mut self.ram.state.lock().journal;
        (journal.since(mark), journal.mark())
    }

    /// Readies the RAM for the guest's next writes. A fork's children need not wait for this.
    pub fn finish(&mut self) {
        let mapping = &self.ram.mapping;
        if let Some(staged) = self.staged.take() {
            self.detached = mapping.detach_page_tables().ok();
            staged.move_into(mapping);
        }
        // The journal has these pages already. If they stay unprotected, they are found again.
        let _ = self.ram.state.lock().writes.protect(mapping, &std::mem::take(&mut self.written));
    }
}

impl Drop for CapturedRam<'_> {
    /// A capture that fails drops this before it lets the machine run again.
    fn drop(&mut self) {
        if self.staged.is_some() {
            self.finish();
        }
    }
}

/// Checks that a file has exactly `pages` pages. A mapping that reaches past the end of its file
/// would end this process at the first touch.
fn check_size(file: &Fd, pages: u64) -> Result<()> {
    // libc's `fstat` may be a call that also takes paths, which a confined thread cannot make.
    let size = rustix::fs::fstat(file).context("examine a base")?.st_size.cast_unsigned();
    if size != pages * PAGE_SIZE as u64 {
        return Err(Error::BadState("a page map has the wrong size".to_owned()));
    }
    Ok(())
}
