//! What a clone's RAM starts out as, and how that is put in place.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use mvm_wire::Fd;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use serde::{Deserialize, Serialize};

use super::mapping::{Mapping, Transfer};
use super::{Layer, LazyMapper, PageRange, PageSet, check_size};
use crate::error::{Context, Error, Result};

/// A shorter run of a layer is quicker to copy than to map.
const MIN_MAPPED_PAGES: u32 = 4;
/// Each splits the address space twice, and the kernel allows 65,530 parts by default.
const MAX_MAPPED_RUNS: usize = 16_384;

/// Files that any number of clones map, and that none can change.
#[derive(Clone, Serialize, Deserialize)]
pub struct Backing {
    pub(super) base: Base,
    /// Ranges of the base that are zero. They get plain memory, so that a guest that allocates
    /// there neither waits for the page handler nor makes the base grow.
    pub(super) holes: Vec<PageRange>,
    /// What the VMs that this one was forked from have written over that. No two overlap.
    pub(super) layers: Vec<Layer>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Base {
    /// A page handler fills it from a snapshot.
    Stored(Fd),
    /// The RAM of a booted VM at its first capture. Its other pages are zero.
    Frozen(Layer),
}

impl Backing {
    /// Over a page handler's base.
    pub fn stored(base: Fd, holes: Vec<PageRange>) -> Self {
        Self { base: Base::Stored(base), holes, layers: Vec::new() }
    }

    pub(super) fn frozen(file: &File, pages: u32) -> io::Result<Self> {
        let base = Layer { file: Fd::new(file.try_clone()?), pages: PageSet::with_data_in(file)? };
        let holes = PageRange::best_holes((&PageSet::from(0..pages) - &base.pages).runs(u32::MAX));
        Ok(Self { base: Base::Frozen(base), holes, layers: Vec::new() })
    }

    /// The pages that differ from the stored base, or from zero where there is none.
    pub(super) fn changed(&self) -> PageSet {
        let mut pages = match &self.base {
            Base::Stored(_) => PageSet::default(),
            Base::Frozen(base) => base.pages.clone(),
        };
        self.layers.iter().for_each(|layer| pages |= &layer.pages);
        pages
    }

    /// Makes `mapping` read as this. Returns the pages that no page handler serves.
    pub(super) fn apply(&self, mapping: &Mapping, mapper: &mut LazyMapper) -> Result<PageSet> {
        let (Base::Stored(base) | Base::Frozen(Layer { file: base, .. })) = &self.base;
        let mut files = self.layers.iter().map(|layer| &layer.file).chain([base]);
        files.try_for_each(|file| check_size(file, mapping.pages()))?;
        if !self.changed().fits(mapping.pages()) {
            return Err(Error::BadState("a layer lies outside the memory".to_owned()));
        }

        mapping.put_private(mapping.all(), base).context("map the memory's base")?;
        if let Base::Stored(base) = &self.base {
            mapper.register(mapping.address(), mapping.len(), base.clone())?;
        }
        let zeroed = self.holes.iter().try_for_each(|&hole| mapping.put_zeroes(hole));
        zeroed.context("map zeroed memory")?;
        let mut plain: PageSet = match &self.base {
            Base::Stored(_) => self.holes.iter().copied().collect(),
            Base::Frozen(_) => (0..mapping.pages()).into(),
        };

        for layer in &self.layers {
            let most = MAX_MAPPED_RUNS / self.layers.len();
            let runs = PageRange::longest(layer.pages.runs(u32::MAX), MIN_MAPPED_PAGES, most);
            let mapped = runs.iter().try_for_each(|&run| mapping.put_private(run, &layer.file));
            mapped.context("map what the parent wrote")?;
            let mapped: PageSet = runs.into_iter().collect();
            let rest = &layer.pages - &mapped;
            let load = |run| mapping.transfer(run, Transfer::Load, layer.file.as_fd());
            let loaded = (&rest & &plain).runs(u32::MAX).try_for_each(load);
            loaded
                .and_then(|()| mapper.fill(mapping, &(&rest - &plain), &layer.file))
                .context("copy what the parent wrote")?;
            mapper.cover(&layer.pages);
            plain |= &mapped;
        }
        Ok(plain)
    }
}

/// A sparse file in memory, of the RAM's size.
pub(super) fn new_file(name: &str, mapping: &Mapping) -> io::Result<File> {
    let file = File::from(memfd_create(name, MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?);
    file.set_len(mapping.len() as u64)?;
    Ok(file)
}

/// From here on no process can change the file, this one included.
pub(super) fn seal(file: impl AsFd) -> io::Result<()> {
    let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_WRITE;
    Ok(fcntl(file, FcntlArg::F_ADD_SEALS(seals)).map(drop)?)
}
