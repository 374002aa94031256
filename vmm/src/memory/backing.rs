//! The files that a clone's RAM starts out as, and how they are mapped.
//!
//! A backing is a base, and for a fork also layers with the pages that its ancestors wrote.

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

/// The shortest run of a layer that is mapped. A shorter run is quicker to copy.
const MIN_MAPPED_PAGES: u32 = 4;
/// The most runs that are mapped. Each run splits a mapping twice, and the kernel allows 65,530
/// mappings by default.
const MAX_MAPPED_RUNS: usize = 16_384;
/// The fewest pages that are worth a thread. Copying them takes ten times as long as starting one.
const MIN_PAGES_FOR_THREAD: u64 = 128;
const MAX_THREADS: usize = 4;
/// How many pages are read at a time.
const BATCH: u32 = 16;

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

/// A file whose pages lie end to end, which takes half as long to write as a sparse file.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct PackedLayer {
    pub file: Fd,
    /// The pages that the file holds, in ascending order.
    pub stored: PageSet,
    /// The stored pages that are still current, because no later layer has them.
    pub pages: PageSet,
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
        Self { base: Base::Stored(base), holes, layers: Vec::new(), freed: PageSet::default() }
    }

    /// A backing whose base is a file with all of the RAM. Nothing may change the file from now on.
    pub fn frozen(file: &File, pages: u32) -> io::Result<Self> {
        Self::frozen_with(file, pages, PageSet::default())
    }

    /// Like `frozen`, for a caller that knows some of the pages that hold `data` already.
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

    /// Makes `mapping` read as this backing. The ranges in `holes` must be zeroed memory already.
    /// Returns the pages that no page handler serves.
    ///
    /// KVM walks each range that is mapped anew, so no range is mapped twice.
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
    /// Where a run of stored pages starts in the file.
    fn offset(&self, run: PageRange) -> u64 {
        self.stored.count_below(run.first) * PAGE_SIZE as u64
    }

    /// Reads `pages`, and passes each run to `sink`. Many pages are split among threads: most of
    /// the cost is the kernel's work for each page, which spreads well over cores.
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

/// Creates an empty memfd that can be sealed.
pub(crate) fn new_file(name: &str) -> io::Result<File> {
    Ok(memfd_create(name, MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?.into())
}

/// Seals a memfd, so that no process can change it any more, this one included.
pub(super) fn seal(file: impl AsFd) -> io::Result<()> {
    let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_WRITE;
    Ok(fcntl(file, FcntlArg::F_ADD_SEALS(seals)).map(drop)?)
}
