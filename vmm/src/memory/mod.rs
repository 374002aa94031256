//! The guest's RAM, and the record of which pages the guest has written.
//!
//! A clone's RAM is a private mapping over a *base*, a file that all clones of a snapshot share. A
//! booted VM instead runs on a shared memfd of its own. Its first capture *freezes* that memfd: the
//! file becomes a base, and is mapped privately in the same place, with no copy.

mod backing;
mod fork;
mod free;
mod holder;
mod journal;
mod lazy;
mod mapping;
mod pages;
mod uffd;
mod writes;

use std::fs::File;
use std::os::fd::BorrowedFd;

use mvm_wire::Fd;
use parking_lot::Mutex;
use vm_memory::GuestMemoryMmap;

pub use self::backing::Backing;
pub(crate) use self::backing::new_file;
use self::fork::ForkPoint;
pub(crate) use self::holder::HolderProcess;
pub(crate) use self::journal::{DirtyJournal, JournalMark};
pub(crate) use self::lazy::LazyMapper;
pub use self::lazy::{LazyMemory, LazyRegion};
use self::mapping::{DetachedMapping, Mapping};
use self::pages::SparseLayer;
pub use self::pages::{PAGE_SIZE, PageRange, PageSet};
pub use self::uffd::check_userfaultfd;
use self::writes::WriteTracker;
use crate::MachineConfig;
use crate::error::{Context, Error, Result};

/// How many pages `prepare_capture` unmaps in one call. The guest's faults wait during each call.
const UNMAPPED_AT_ONCE: u32 = 512;

/// The RAM of one machine.
pub(crate) struct Ram {
    mapping: Mapping,
    state: Mutex<RamState>,
    /// What the last fork shared. It is locked from the start of a fork until that fork's layer is
    /// complete.
    last_fork: Mutex<Option<ForkPoint>>,
}

/// The shared memfd that takes all of a booted guest's writes until its first capture.
struct BootMemory {
    file: File,
    /// The pages of `file` that are known to hold data. Seeking for data again skips them.
    data: PageSet,
}

/// What is known about the RAM's pages.
struct RamState {
    /// Present from a boot until the first capture.
    boot: Option<BootMemory>,
    /// The backing at the restore or the first capture, on which the first fork builds.
    first_fork_point: Option<ForkPoint>,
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

/// The RAM at the instant of a capture. Keep it until the guest runs again, because dropping it can
/// take a while.
pub(crate) struct CapturedRam<'a> {
    ram: &'a Ram,
    _detached: Option<DetachedMapping>,
}

impl Ram {
    /// Creates RAM that reads as zeroes. Call `boot` or `restore` next.
    pub fn new(config: MachineConfig) -> Result<Self> {
        let mapping = Mapping::new(config.pages()).context("map the guest's memory")?;
        let state = RamState {
            boot: None,
            first_fork_point: None,
            untracked: (0..config.pages()).into(),
            writes: WriteTracker::new()?,
            journal: DirtyJournal::default(),
            freed: PageSet::default(),
            pinned: PageSet::default(),
            nonzero_in_backing: PageSet::default(),
        };
        Ok(Self { mapping, state: Mutex::new(state), last_fork: Mutex::default() })
    }

    /// Puts the RAM on a new shared memfd, for a guest that boots.
    pub fn map_boot_memfd(&self) -> Result<()> {
        let file = new_file("mvm-ram").context("create the memory")?;
        file.set_len(self.mapping.len() as u64).context("create the memory")?;
        self.mapping.map_shared(&file).context("map the guest's memory")?;
        self.state.lock().boot = Some(BootMemory { file, data: PageSet::default() });
        Ok(())
    }

    /// Makes the RAM read as `backing`. A stored base is registered with `mapper`, and must be its
    /// first region.
    pub fn restore(&self, backing: Backing, mapper: &mut LazyMapper) -> Result<()> {
        self.state.lock().switch_to_backing(backing, &self.mapping, mapper)
    }

    /// The RAM by guest address, for KVM and the devices.
    pub fn guest(&self) -> &GuestMemoryMmap {
        self.mapping.guest()
    }

    /// Does the part of `capture` that is possible while the machine runs. Write-protecting or
    /// unmapping a page costs more than anything else in a pause, since KVM has to drop its own
    /// mapping of it.
    pub fn prepare_capture(&self) -> Result<()> {
        let state = &mut *self.state.lock();
        if let Some(BootMemory { file, data }) = &mut state.boot {
            data.add_data_in(file).context("examine the memory")?;
            let mut runs = data.runs(UNMAPPED_AT_ONCE);
            return runs.try_for_each(|run| self.mapping.evict(run)).context("unmap the memory");
        }
        if state.writes.is_tracking() { state.scan(&self.mapping) } else { Ok(()) }
    }

    /// Records all writes up to now in the journal, and freezes a booted VM's memfd into a base.
    /// The machine must be frozen.
    pub fn capture(&self) -> Result<CapturedRam<'_>> {
        let (mut state, mapping) = (self.state.lock(), &self.mapping);
        let mut detached = None;
        if let Some(BootMemory { file, data }) = &mut state.boot {
            let backing = Backing::frozen_with(file, mapping.pages(), std::mem::take(data));
            let backing = backing.context("examine the memory")?;
            detached = mapping.detach_page_tables().ok();
            let boot = state.boot.take();
            let zeroed = backing.holes.iter().try_for_each(|&hole| mapping.map_zeroes(hole));
            let begin = |()| state.switch_to_backing(backing, mapping, &mut LazyMapper::default());
            if let Err(error) = zeroed.context("map zeroed memory").and_then(begin) {
                // Nothing has written since, so the file is still all of the RAM.
                let undone = boot.iter().try_for_each(|boot| mapping.map_shared(&boot.file));
                undone.expect("the guest cannot go on without its memory");
                state.boot = boot;
                return Err(error);
            }
        }
        state.scan(mapping)?;
        Ok(CapturedRam { ram: self, _detached: detached })
    }
}

impl RamState {
    /// Adds the pages that were written since the last scan to the journal.
    fn scan(&mut self, mapping: &Mapping) -> Result<()> {
        self.writes.track(mapping, &std::mem::take(&mut self.untracked));
        let written = self.writes.scan(mapping)?;
        self.journal.record(&written);
        self.freed -= &written;
        Ok(())
    }

    /// Maps `backing` in the RAM's place, and records what it has over its stored base.
    fn switch_to_backing(
        &mut self,
        backing: Backing,
        mapping: &Mapping,
        mapper: &mut LazyMapper,
    ) -> Result<()> {
        self.untracked = backing.apply(mapping, mapper)?;
        self.journal.record(&backing.changed());
        self.freed = backing.freed.clone();
        self.nonzero_in_backing = backing.data(mapping.pages());
        self.pinned = &(&backing.changed() - &backing.freed) - &self.untracked;
        self.first_fork_point = Some(ForkPoint { backing, mark: self.journal.mark() });
        Ok(())
    }
}

impl CapturedRam<'_> {
    /// Returns the pages that have changed since `mark`, or without one since the stored base, and
    /// a mark for this instant.
    pub fn changes(&self, mark: Option<&JournalMark>) -> (PageSet, JournalMark) {
        let journal = &mut self.ram.state.lock().journal;
        (journal.since(mark), journal.mark())
    }

    /// Starts a holder process that writes `pages` to `stream`, end to end and as they are now.
    /// `pages` must come from `changes`.
    pub fn send(&self, pages: &PageSet, stream: BorrowedFd) -> Result<HolderProcess> {
        HolderProcess::start(&self.ram.mapping, pages, stream).context("hold the memory")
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

#[cfg(test)]
mod tests {
    use vm_memory::{Bytes, GuestAddress};

    use super::*;

    #[test]
    fn a_first_capture_has_what_was_written_and_not_what_was_freed_after_the_look_ahead() {
        let ram = Ram::new(MachineConfig::new(32 << 20, 1).unwrap()).unwrap();
        ram.map_boot_memfd().unwrap();
        let address = |page: u32| GuestAddress(u64::from(page) * 4096);
        let write = |page: u32| ram.guest().write_obj(page, address(page)).unwrap();
        (10..1500).for_each(write);
        ram.prepare_capture().unwrap();
        ram.free(&(1000..1500).into());
        [9, 1200, 3000].into_iter().for_each(write);

        let (pages, _) = ram.capture().unwrap().changes(None);
        let pages: Vec<u32> = pages.runs(1).map(|run| run.first).collect();
        assert_eq!(pages, Vec::from_iter((9..1000).chain([1200, 3000])));
        for page in pages {
            assert_eq!(ram.guest().read_obj::<u32>(address(page)).unwrap(), page);
        }
    }

    #[test]
    fn a_fork_gets_the_short_runs_that_cross_either_edge_of_a_hole() {
        let config = MachineConfig::new(32 << 20, 1).unwrap();
        let (parent, child) = (Ram::new(config).unwrap(), Ram::new(config).unwrap());
        parent.map_boot_memfd().unwrap();
        let address = |page: u32| GuestAddress(u64::from(page) * 4096);
        let write = |page: u32, value: u32| parent.guest().write_obj(value, address(page)).unwrap();
        let fork = || {
            let pending = parent.capture().unwrap().begin_fork(parent.lock_for_fork()).unwrap();
            pending.finish().unwrap().0
        };
        (2000..2010).for_each(|page| write(page, 1));
        fork();
        [1999, 2000, 2009, 2010].into_iter().for_each(|page| write(page, 2));

        child.restore(fork(), &mut LazyMapper::prepared()).unwrap();
        let read = |page| child.guest().read_obj::<u32>(address(page)).unwrap();
        assert_eq!([1998, 1999, 2000, 2001, 2009, 2010, 2011].map(read), [0, 2, 2, 1, 2, 2, 0]);
    }
}
