//! The files that a clone's RAM starts out as, and how they are mapped.
//!
//! A backing is a base, and for a fork also layers with the pages that its ancestors wrote.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use mvm_wire::Fd;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use serde::{Deserialize, Serialize};

use super::filler::{Filler, PendingLayer, Underlay};
use super::layer::PackedLayer;
use super::mapping::Mapping;
use super::{LazyMapper, PageRange, PageSet, SparseLayer, check_size};
use crate::error::{Context, Error, Result};

/// The shortest run of a layer that is mapped. A shorter run is quicker to copy.
const MIN_MAPPED_PAGES: u32 = 4;
/// The most runs that are mapped. Each run splits a mapping twice, and the kernel allows 65,530
/// mappings by default.
const MAX_MAPPED_RUNS: usize = 16_384;

/// The initial content of a clone's RAM: files that any number of clones map, and that none can
/// change.
#[derive(Clone, Serialize, Deserialize)]
pub struct Backing {
    pub(super) base: Base,
    /// Ranges of the base that are zero. They get anonymous memory, so that a guest that allocates
    /// there neither waits for the page handler nor makes the base grow.
    pub(super) holes: Vec<PageRange>,
    /// What this VM's fork ancestors have written over the base. No page is in two layers.
    pub(super) layers: Vec<PackedLayer>,
    /// Pages that the ancestors' guests have given to the balloon. No layer has any of them.
    pub(super) freed: PageSet,
}

/// The file at the bottom of a backing.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Base {
    /// A memfd that a page handler fills from a snapshot, on demand.
    Stored(Fd),
    /// The RAM of a booted VM at its first capture. Its other pages are zero.
    Frozen(SparseLayer),
}

impl Backing {
    /// A backing whose base a page handler fills.
    pub fn stored(base: Fd, holes: Vec<PageRange>) -> Self {
        Self::new(Base::Stored(base), holes)
    }

    /// The backing of a woken VM, whose `changed` pages a [`super::RamWriter`] will put over the base.
    /// Its guest has given the pages that are `freed` to the balloon.
    pub fn woken(base: Fd, holes: Vec<PageRange>, changed: &PageSet, freed: PageSet) -> Self {
        // The writer reaches only pages that are registered with the userfaultfd.
        let holes = &holes.into_iter().collect::<PageSet>() - changed;
        Self { freed, ..Self::stored(base, PageRange::best_holes(holes.runs(u32::MAX))) }
    }

    /// A backing whose base is a file with all of the RAM. Nothing may change the file from now on.
    pub fn frozen(file: &File, pages: u32) -> io::Result<Self> {
        let base =
            SparseLayer { file: Fd::new(file.try_clone()?), pages: PageSet::with_data_in(file)? };
        let holes = PageRange::best_holes((&PageSet::from(0..pages) - &base.pages).runs(u32::MAX));
        Ok(Self::new(Base::Frozen(base), holes))
    }

    pub(super) fn new(base: Base, holes: Vec<PageRange>) -> Self {
        Self { base, holes, layers: Vec::new(), freed: PageSet::default() }
    }

    /// The pages that differ from the stored base, or from zero where there is none.
    pub(super) fn changed(&self) -> PageSet {
        let mut pages = match &self.base {
            Base::Stored(_) => PageSet::default(),
            Base::Frozen(base) => base.pages.clone(),
        };
        self.layers.iter().for_each(|layer| pages |= &layer.pages);
        pages |= &self.freed;
        pages
    }

    /// Makes `mapping`, which must be zeroed memory, read as this backing. Returns the pages that no
    /// page handler serves, and for a fork the work that puts the rest of its layers in place.
    ///
    /// KVM walks each range that is mapped anew, so no range is mapped twice.
    pub(super) fn apply(
        &self,
        mapping: &Arc<Mapping>,
        mapper: &mut LazyMapper,
    ) -> Result<(PageSet, Option<Filler>)> {
        let (Base::Stored(base) | Base::Frozen(SparseLayer { file: base, .. })) = &self.base;
        check_size(base, mapping.pages().into())?;
        self.layers.iter().try_for_each(|layer| check_size(&layer.file, layer.stored.len()))?;
        let is_valid = |layer: &PackedLayer| (&layer.pages - &layer.stored).is_empty();
        if !(self.changed().fits(mapping.pages()) && self.layers.iter().all(is_valid)) {
            return Err(Error::BadState("a layer does not fit".to_owned()));
        }

        let holes: PageSet = self.holes.iter().copied().collect();
        let data: Vec<PageRange> =
            (&PageSet::from(0..mapping.pages()) - &holes).runs(u32::MAX).collect();
        let map = |&range: &PageRange| mapping.map_private(range, base, range.offset() as u64);
        data.iter().try_for_each(map).context("map the memory's base")?;
        if let Base::Stored(base) = &self.base {
            mapper.register(mapping.address(), &data, base.clone())?;
        }
        let (mut unserved, frozen_data) = match &self.base {
            Base::Stored(_) => (holes.clone(), PageSet::default()),
            Base::Frozen(base) => ((0..mapping.pages()).into(), base.pages.clone()),
        };
        if self.layers.is_empty() {
            return Ok((unserved, None));
        }

        let mut map_layers = || {
            let (mut layers, mut covered) = (Vec::new(), PageSet::default());
            for layer in &self.layers {
                let most = MAX_MAPPED_RUNS / self.layers.len();
                let runs = PageRange::longest(layer.pages.runs(u32::MAX), MIN_MAPPED_PAGES, most);
                for &run in &runs {
                    mapping.map_private(run, &layer.file, layer.offset(run))?;
                }
                let mapped = runs.into_iter().collect();
                unserved |= &mapped;
                covered |= &layer.pages;
                layers.push(PendingLayer::new(layer.clone(), mapped)?);
            }
            let stored = matches!(self.base, Base::Stored(_)).then(|| mapper.cover(covered));
            Ok((layers, stored.transpose()?))
        };
        let filler = map_layers().and_then(|(layers, stored)| {
            let underlay = Underlay { holes, frozen_data, stored };
            Filler::new(mapping.clone(), layers, underlay, mapper.fork_uffd.take())
        });
        Ok((unserved, filler.context("map what the parent wrote")?))
    }
}

/// Creates an empty memfd that can be sealed.
pub(crate) fn new_file(name: &str) -> io::Result<File> {
    Ok(memfd_create(name, MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?.into())
}

/// Seals a memfd, so that only the writable mappings that exist already can change it.
///
/// `F_SEAL_WRITE` would refuse such mappings, and examine every page of the file.
pub(super) fn seal(file: impl AsFd) -> io::Result<()> {
    let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_FUTURE_WRITE;
    Ok(fcntl(file, FcntlArg::F_ADD_SEALS(seals)).map(drop)?)
}
