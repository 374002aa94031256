//! The guest's RAM: a private mapping over a base that clones share, and what it has written there.
//!
//! A VM boots on a file of its own. Its first capture *freezes* that file into a base, with no copy.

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
use self::fork::Shared;
pub(crate) use self::holder::Holder;
pub(crate) use self::journal::{Journal, Mark};
pub(crate) use self::lazy::LazyMapper;
pub use self::lazy::{LazyMemory, LazyRegion};
use self::mapping::{Aside, Mapping};
use self::pages::Layer;
pub use self::pages::{PAGE_SIZE, PageRange, PageSet};
pub use self::uffd::check_userfaultfd;
use self::writes::Writes;
use crate::MachineConfig;
use crate::error::{Context, Error, Result};

/// The guest's faults wait while so many pages are unmapped.
const UNMAPPED_AT_ONCE: u32 = 512;

pub(crate) struct Ram {
    mapping: Mapping,
    history: Mutex<History>,
    /// Locked from the start of a fork until its layer is whole.
    shared: Mutex<Option<Shared>>,
}

struct History {
    /// Takes all writes, from the boot until the first capture.
    boot_file: Option<File>,
    /// Pages of that file that are known to be no holes.
    boot_data: PageSet,
    /// Set at a restore or a freeze, for the first fork to build on.
    first_shared: Option<Shared>,
    /// Tracking slows page faults down, so it begins for these at the first capture.
    unwatched: PageSet,
    writes: Writes,
    journal: Journal,
    /// What the guest has given up, and not written since.
    freed: PageSet,
    /// A parent's pages that were copied over a stored base. They cannot be freed, since the page
    /// handler would answer no fault there.
    pinned: PageSet,
    /// The pages under whose private copies the base or a layer may have other bytes than zeroes.
    data_beneath: PageSet,
}

/// The RAM at a capture. Keep it until the guest runs again: dropping it can take a while.
pub(crate) struct Settled<'a> {
    ram: &'a Ram,
    _aside: Option<Aside>,
}

impl Ram {
    /// Zeroes, which `boot` or `restore` replace.
    pub fn new(config: MachineConfig) -> Result<Self> {
        let mapping = Mapping::new(config.pages()).context("map the guest's memory")?;
        let history = History {
            boot_file: None,
            boot_data: PageSet::default(),
            first_shared: None,
            unwatched: (0..config.pages()).into(),
            writes: Writes::new()?,
            journal: Journal::default(),
            freed: PageSet::default(),
            pinned: PageSet::default(),
            data_beneath: PageSet::default(),
        };
        Ok(Self { mapping, history: Mutex::new(history), shared: Mutex::default() })
    }

    pub fn boot(&self) -> Result<()> {
        let file = new_file("mvm-ram").context("create the memory")?;
        file.set_len(self.mapping.len() as u64).context("create the memory")?;
        self.mapping.put_shared(&file).context("map the guest's memory")?;
        self.history.lock().boot_file = Some(file);
        Ok(())
    }

    /// A stored base goes under `mapper`, which must have no other yet.
    pub fn restore(&self, backing: Backing, mapper: &mut LazyMapper) -> Result<()> {
        self.history.lock().begin_on(backing, &self.mapping, mapper)
    }

    pub fn guest(&self) -> &GuestMemoryMmap {
        self.mapping.guest()
    }

    /// Does what it can of `settle` while the machine runs. Protecting or unmapping a page costs
    /// more than anything else in a pause, since KVM has to drop its own mapping of it.
    pub fn settle_ahead(&self) -> Result<()> {
        let history = &mut *self.history.lock();
        match &history.boot_file {
            Some(file) => {
                history.boot_data.add_data_in(file).context("examine the memory")?;
                let mut runs = history.boot_data.runs(UNMAPPED_AT_ONCE);
                runs.try_for_each(|run| self.mapping.evict(run)).context("unmap the memory")
            }
            None if history.writes.is_tracking() => history.scan(&self.mapping),
            None => Ok(()),
        }
    }

    /// Brings the journal up to date. The machine must stand still.
    pub fn settle(&self) -> Result<Settled<'_>> {
        let (mut history, mapping) = (self.history.lock(), &self.mapping);
        let mut aside = None;
        let data = std::mem::take(&mut history.boot_data);
        if let Some(file) = &history.boot_file {
            let backing = Backing::frozen_with(file, mapping.pages(), data);
            let backing = backing.context("examine the memory")?;
            aside = mapping.move_aside().ok();
            let file = history.boot_file.take();
            let zeroed = backing.holes.iter().try_for_each(|&hole| mapping.put_zeroes(hole));
            let begin = |()| history.begin_on(backing, mapping, &mut LazyMapper::default());
            if let Err(error) = zeroed.context("map zeroed memory").and_then(begin) {
                // Nothing has written since, so the file is still all of the RAM.
                let undone = file.iter().try_for_each(|file| mapping.put_shared(file));
                undone.expect("the guest cannot go on without its memory");
                history.boot_file = file;
                return Err(error);
            }
        }
        history.scan(mapping)?;
        Ok(Settled { ram: self, _aside: aside })
    }
}

impl History {
    fn scan(&mut self, mapping: &Mapping) -> Result<()> {
        self.writes.watch(mapping, &std::mem::take(&mut self.unwatched));
        let written = self.writes.scan(mapping)?;
        self.journal.record(&written);
        self.freed -= &written;
        Ok(())
    }

    fn begin_on(
        &mut self,
        backing: Backing,
        mapping: &Mapping,
        mapper: &mut LazyMapper,
    ) -> Result<()> {
        self.unwatched = backing.apply(mapping, mapper)?;
        self.journal.record(&backing.changed());
        self.freed = backing.freed.clone();
        self.data_beneath = backing.data(mapping.pages());
        self.pinned = &(&backing.changed() - &backing.freed) - &self.unwatched;
        self.first_shared = Some(Shared { backing, mark: self.journal.mark() });
        Ok(())
    }
}

impl Settled<'_> {
    /// What has changed since `mark`, or else since the stored base, and a mark for this instant.
    pub fn changes(&self, mark: Option<&Mark>) -> (PageSet, Mark) {
        let journal = &mut self.ram.history.lock().journal;
        (journal.since(mark), journal.mark())
    }

    /// Has pages from `changes` written to `stream` end to end, as they are now.
    pub fn send(&self, pages: &PageSet, stream: BorrowedFd) -> Result<Holder> {
        Holder::start(&self.ram.mapping, pages, stream).context("hold the memory")
    }
}

/// A mapping that reaches past the end of its file would end this process at the first touch.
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
        ram.boot().unwrap();
        let address = |page: u32| GuestAddress(u64::from(page) * 4096);
        let write = |page: u32| ram.guest().write_obj(page, address(page)).unwrap();
        (10..1500).for_each(write);
        ram.settle_ahead().unwrap();
        ram.free(&(1000..1500).into());
        [9, 1200, 3000].into_iter().for_each(write);

        let (pages, _) = ram.settle().unwrap().changes(None);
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
        parent.boot().unwrap();
        let address = |page: u32| GuestAddress(u64::from(page) * 4096);
        let write = |page: u32, value: u32| parent.guest().write_obj(value, address(page)).unwrap();
        let fork = || {
            let sharing = parent.settle().unwrap().share(parent.turn_to_fork()).unwrap();
            sharing.finish().unwrap().0
        };
        (2000..2010).for_each(|page| write(page, 1));
        fork();
        [1999, 2000, 2009, 2010].into_iter().for_each(|page| write(page, 2));

        child.restore(fork(), &mut LazyMapper::prepared()).unwrap();
        let read = |page| child.guest().read_obj::<u32>(address(page)).unwrap();
        assert_eq!([1998, 1999, 2000, 2001, 2009, 2010, 2011].map(read), [0, 2, 2, 1, 2, 2, 0]);
    }
}
