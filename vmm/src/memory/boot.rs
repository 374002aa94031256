//! The RAM of a booted VM, and how it becomes a base.
//!
//! A booted VM runs on a shared memfd of its own. Its first capture *freezes* that memfd: the file
//! is mapped privately in the same place, and sealed. No page is copied.

use std::fs::File;
use std::io;

use mvm_wire::Fd;
use userfaultfd::Uffd;

use super::backing::{self, Base};
use super::mapping::{Mapping, StagedMapping};
use super::{Backing, PageRange, PageSet, SparseLayer, uffd};

/// How many pages are unmapped in one call while the guest runs. Its faults wait during each call.
const UNMAPPED_AT_ONCE: u32 = 512;

/// The shared memfd that takes all of a booted guest's writes until its first capture.
pub(super) struct BootMemory {
    pub file: File,
    /// The pages of `file` that are known to hold data. Seeking for data again skips them.
    pub data: PageSet,
}

impl BootMemory {
    /// Puts `mapping` on a new shared memfd.
    pub fn new(mapping: &Mapping) -> io::Result<Self> {
        let file = backing::new_file("mvm-ram")?;
        file.set_len(mapping.len() as u64)?;
        mapping.map_shared(&file).map(|()| Self { file, data: PageSet::default() })
    }

    /// Finds the data, and empties its page tables in small steps. The mapping reads as before, and
    /// is quicker to replace.
    pub fn unmap(&mut self, mapping: &Mapping) -> io::Result<()> {
        self.data.add_data_in(&self.file)?;
        self.data.runs(UNMAPPED_AT_ONCE).try_for_each(|run| mapping.evict(run))
    }

    /// Freezes the memfd of a machine that is stopped. The backing can be shared at once. The caller
    /// must move the staged mapping into place before the machine runs again.
    pub fn freeze(&mut self, mapping: &Mapping) -> io::Result<(Backing, StagedMapping)> {
        self.data.add_data_in(&self.file)?;
        let holes = self.holes_among(&(0..mapping.pages()).into());
        let (staged, file) = self.stage(mapping, &holes)?;
        Ok((self.backing(file, holes), staged))
    }

    /// Freezes the memfd while the guest runs, so that the pause need not grow with the RAM.
    ///
    /// Replacing a shared mapping with a private one of the same file loses no write. Replacing a
    /// hole with anonymous memory could. So the holes are first registered with `uffd`, which makes
    /// a thread that touches one wait until it has been replaced.
    pub fn freeze_running(&mut self, mapping: &Mapping, uffd: &Uffd) -> io::Result<Backing> {
        let blocked = self.holes_among(&(0..mapping.pages()).into());
        let mut block_and_stage = || {
            blocked.iter().try_for_each(|&hole| uffd::register_file(uffd, mapping, hole))?;
            self.data.add_data_in(&self.file)?;
            let holes = self.holes_among(&blocked.iter().copied().collect());
            self.stage(mapping, &holes).map(|(staged, file)| (staged, file, holes))
        };
        let frozen = block_and_stage().map(|(staged, file, holes)| {
            staged.move_into(mapping);
            (file, holes)
        });
        uffd::release(uffd, mapping).expect("the guest cannot go on while its memory is blocked");
        let (file, holes) = frozen?;
        // The guest has written to the file until its last part was replaced.
        self.data.add_data_in(&self.file).expect("seeking in a memfd cannot fail");
        Ok(self.backing(file, holes))
    }

    /// The runs of `pages` that have no data, and that are worth anonymous memory.
    fn holes_among(&self, pages: &PageSet) -> Vec<PageRange> {
        PageRange::best_holes((pages - &self.data).runs(u32::MAX))
    }

    /// Does all that can fail: it makes the private mapping elsewhere, and seals the file. The seal
    /// leaves the present mapping writable.
    fn stage(&self, mapping: &Mapping, holes: &[PageRange]) -> io::Result<(StagedMapping, Fd)> {
        let staged = StagedMapping::new(&self.file, mapping.pages(), holes)?;
        let file = Fd::new(self.file.try_clone()?);
        backing::seal(&file).map(|()| (staged, file))
    }

    fn backing(&self, file: Fd, holes: Vec<PageRange>) -> Backing {
        Backing::new(Base::Frozen(SparseLayer { file, pages: self.data.clone() }), holes)
    }
}
