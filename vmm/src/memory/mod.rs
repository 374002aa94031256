//! The guest's RAM: one private mapping, either anonymous or over a snapshot's shared base.

mod lazy;
mod mapping;
mod pages;
mod uffd;

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use vm_memory::{GuestMemoryMmap, MmapRegion};

pub(crate) use self::lazy::LazyMapper;
pub use self::lazy::{LazyMemory, LazyRegion};
use self::mapping::Mapping;
pub use self::pages::{PAGE_SIZE, PageRange, PageSet};
pub use self::uffd::check_userfaultfd;
use crate::MachineConfig;
use crate::error::{Context, Result};

pub(crate) struct Ram {
    mapping: Mapping,
    pages: u32,
    /// Opened early, so that capture needs no `/proc`.
    pagemap: File,
}

impl Ram {
    pub fn zeroed(config: MachineConfig) -> Result<Self> {
        Self::new(config, Mapping::anonymous(config.memory_bytes())?)
    }

    /// RAM in a region from a [`LazyMapper`].
    ///
    /// `holes` are known to be zero. They get plain memory, so a guest that allocates there does
    /// not wait for the handler.
    pub fn lazy(config: MachineConfig, region: MmapRegion, holes: &[PageRange]) -> Result<Self> {
        let mut mapping = Mapping::new(region).context("map the snapshot's memory")?;
        for &hole in holes {
            mapping.make_anonymous(hole)?;
        }
        Self::new(config, mapping)
    }

    fn new(config: MachineConfig, mapping: Mapping) -> Result<Self> {
        let pagemap = File::open("/proc/self/pagemap").context("open /proc/self/pagemap")?;
        Ok(Self { mapping, pages: config.pages(), pagemap })
    }

    pub fn guest(&self) -> &GuestMemoryMmap {
        self.mapping.guest()
    }

    /// The pages that may differ from the base, or from zero where there is none.
    ///
    /// They are the ones that this process has its own copy of. Unlike KVM's dirty log, that
    /// covers the VMM's writes too, and no failed snapshot can clear it.
    pub fn private_pages(&self) -> Result<PageSet> {
        const PRESENT_OR_SWAPPED: u64 = 0b11 << 62;
        const FILE: u64 = 1 << 61;
        const BATCH: u32 = 8192;

        let mut set = PageSet::new(self.pages);
        let mut entries = vec![[0; 8]; BATCH as usize];
        let origin = (self.mapping.address().addr() / PAGE_SIZE) as u64;
        for first in (0..self.pages).step_by(BATCH as usize) {
            let entries = &mut entries[..BATCH.min(self.pages - first) as usize];
            self.pagemap
                .read_exact_at(entries.as_flattened_mut(), (origin + u64::from(first)) * 8)
                .context("read the page map")?;
            for (page, entry) in (first..).zip(entries.iter().copied().map(u64::from_ne_bytes)) {
                if entry & PRESENT_OR_SWAPPED != 0 && entry & FILE == 0 {
                    set.insert(page);
                }
            }
        }
        Ok(set)
    }

    /// Writes the pages of `set` end to end. The guest must be stopped.
    pub fn send(&self, set: &PageSet, mut target: impl Write) -> io::Result<()> {
        const BATCH: u32 = 64;
        let mut buffer = vec![0; BATCH as usize * PAGE_SIZE];
        for run in set.runs(BATCH) {
            let buffer = &mut buffer[..run.bytes()];
            self.mapping.read(run, buffer)?;
            target.write_all(buffer)?;
        }
        Ok(())
    }
}
