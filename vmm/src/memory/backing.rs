//! What a clone's RAM starts out as, and how that is put in place.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::{io, thread};

use mvm_wire::Fd;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use serde::{Deserialize, Serialize};

use super::mapping::Mapping;
use super::{LazyMapper, PAGE_SIZE, PageRange, PageSet, SparseLayer, check_size, uffd};
use crate::error::{Context, Error, Result};

/// A shorter run of a layer is quicker to copy than to map.
const MIN_MAPPED_PAGES: u32 = 4;
/// Each splits the address space twice, and the kernel allows 65,530 parts by default.
const MAX_MAPPED_RUNS: usize = 16_384;
/// Copying so many pages takes ten times as long as starting a thread for it.
const MIN_PAGES_FOR_THREAD: u64 = 128;
const MAX_THREADS: usize = 4;
/// How many pages are read at a time.
const BATCH: u32 = 16;

/// Files that any number of clones map, and that none can change.
#[derive(Clone, Serialize, Deserialize)]
pub struct Backing {
    pub(super) base: Base,
    /// Ranges of the base that are zero. They get plain memory, so that a guest that allocates
    /// there neither waits for the page handler nor makes the base grow.
    pub(super) holes: Vec<PageRange>,
    /// What the VMs that this one was forked from have written over that. No two overlap.
    pub(super) layers: Vec<PackedLayer>,
    /// What their guests have given up. No layer has any of it.
    pub(super) freed: PageSet,
}

/// A layer whose pages lie end to end, which takes half the time to write.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct PackedLayer {
    pub file: Fd,
    pub stored: PageSet,
    /// Those of them that no later layer has.
    pub pages: PageSet,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Base {
    /// A page handler fills it from a snapshot.
    Stored(Fd),
    /// The RAM of a booted VM at its first capture. Its other pages are zero.
    Frozen(SparseLayer),
}

impl Backing {
    /// Over a page handler's base.
    pub fn stored(base: Fd, holes: Vec<PageRange>) -> Self {
        Self { base: Base::Stored(base), holes, layers: Vec::new(), freed: PageSet::default() }
    }

    /// Over a file that has all of the RAM, and that no one changes from now on.
    pub fn frozen(file: &File, pages: u32) -> io::Result<Self> {
        Self::frozen_with(file, pages, PageSet::default())
    }

    /// `data` is some of the pages that are no holes.
    pub(super) fn frozen_with(file: &File, pages: u32, mut data: PageSet) -> io::Result<Self> {
        data.add_data_in(file)?;
        let base = SparseLayer { file: Fd::new(file.try_clone()?), pages: data };
        let holes = PageRange::best_holes((&PageSet::from(0..pages) - &base.pages).runs(u32::MAX));
        Ok(Self { base: Base::Frozen(base), holes, layers: Vec::new(), freed: PageSet::default() })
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

    /// Makes `mapping` read as this, if its holes are zeroed memory already. Returns the pages that
    /// no page handler serves.
    ///
    /// KVM walks each range that is mapped anew, so none is mapped twice.
    pub(super) fn apply(&self, mapping: &Mapping, mapper: &mut LazyMapper) -> Result<PageSet> {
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
        let mut plain: PageSet = match &self.base {
            Base::Stored(_) => holes.clone(),
            Base::Frozen(_) => (0..mapping.pages()).into(),
        };

        let copy_uffd = mapper.copy_uffd.take_if(|_| !self.layers.is_empty());
        let copy_uffd = copy_uffd.and_then(|it| uffd::register_for_copy(it, mapping, &plain).ok());
        let mut mapped = PageSet::default();
        for layer in &self.layers {
            let most = MAX_MAPPED_RUNS / self.layers.len();
            let runs = PageRange::longest(layer.pages.runs(u32::MAX), MIN_MAPPED_PAGES, most);
            mapped |= &runs.iter().copied().collect();
            let rest = &layer.pages - &mapped;
            // A userfaultfd puts a page in place for a third of what a write to the mapping costs.
            // And a write would have the page handler fetch what it replaces.
            let put = |run, bytes: &[u8]| match &copy_uffd {
                Some(copy_uffd) => uffd::copy(copy_uffd, mapping, run, bytes),
                None => mapping.write(run, bytes),
            };
            // `UFFDIO_COPY` fails on a range that spans two of the kernel's mappings, and a hole
            // is a mapping of its own. So no run may cross a hole's edge.
            let (in_holes, in_base) = (&rest & &holes, &(&rest & &plain) - &holes);
            let in_plain = layer.read(&in_holes, put).and_then(|()| layer.read(&in_base, put));
            let in_lazy =
                layer.read(&(&rest - &plain), |run, bytes| mapper.fill(mapping, run, bytes));
            in_plain.and(in_lazy).context("copy what the parent wrote")?;
            let map = |&run: &PageRange| mapping.map_private(run, &layer.file, layer.offset(run));
            runs.iter().try_for_each(map).context("map what the parent wrote")?;
            mapper.cover(&layer.pages);
        }
        plain |= &mapped;
        Ok(plain)
    }
}

impl PackedLayer {
    fn offset(&self, run: PageRange) -> u64 {
        self.stored.count_below(run.first) * PAGE_SIZE as u64
    }

    /// Most of the cost is the kernel's for each page, and that divides well among cores.
    fn read(
        &self,
        pages: &PageSet,
        sink: impl Fn(PageRange, &[u8]) -> io::Result<()> + Sync,
    ) -> io::Result<()> {
        let (runs, sink): (Vec<PageRange>, _) = (pages.runs(BATCH).collect(), &sink);
        if pages.len() < 2 * MIN_PAGES_FOR_THREAD {
            return self.read_runs(&runs, sink);
        }
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let mut shares = runs.chunks(runs.len().div_ceil(cores.min(MAX_THREADS)));
        thread::scope(|scope| {
            let own = shares.next().unwrap_or_default();
            let start = |share| {
                thread::Builder::new().spawn_scoped(scope, move || self.read_runs(share, sink))
            };
            let others = shares.map(start).collect::<io::Result<Vec<_>>>()?;
            self.read_runs(own, sink)?;
            others.into_iter().try_for_each(|other| other.join().expect("a panic aborts"))
        })
    }

    fn read_runs(
        &self,
        runs: &[PageRange],
        sink: &impl Fn(PageRange, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let file: File = self.file.clone().into_owned()?;
        let (mut buffer, mut start) = (Vec::new(), 0);
        for &run in runs {
            let offset = self.offset(run);
            if offset + run.bytes() as u64 > start + buffer.len() as u64 {
                let left = usize::try_from(self.stored.bytes() - offset).unwrap_or(usize::MAX);
                buffer.resize(left.min(BATCH as usize * PAGE_SIZE), 0);
                file.read_exact_at(&mut buffer, offset)?;
                start = offset;
            }
            let at = usize::try_from(offset - start).map_err(io::Error::other)?;
            sink(run, &buffer[at..at + run.bytes()])?;
        }
        Ok(())
    }
}

pub(crate) fn new_file(name: &str) -> io::Result<File> {
    Ok(memfd_create(name, MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?.into())
}

/// From here on no process can change the file, this one included.
pub(super) fn seal(file: impl AsFd) -> io::Result<()> {
    let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_WRITE;
    Ok(fcntl(file, FcntlArg::F_ADD_SEALS(seals)).map(drop)?)
}
