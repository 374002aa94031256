//! Ranges that read as a shared base, but only where a page handler has mapped a page in.

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use mvm_wire::Fd;
use serde::{Deserialize, Serialize};
use userfaultfd::Uffd;
use vm_memory::MmapRegion;

use super::mapping::{self, Mapping};
use super::{PageSet, check_size, uffd};
use crate::error::{Context, Result};

/// What a page handler needs to serve a VM. The VMM keeps it for the next handler, and because the
/// kernel would fill the bases' holes with zeroes once the last copy of `uffd` was closed.
#[derive(Clone, Serialize, Deserialize)]
pub struct LazyMemory {
    pub uffd: Fd,
    /// The RAM if it has a stored base, and then each disk that has one.
    pub regions: Vec<LazyRegion>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct LazyRegion {
    /// Where it starts in the VMM.
    pub address: u64,
    pub base: Fd,
    /// Where a fork has its parent's pages. The handler must not put the base's there.
    pub covered: PageSet,
}

/// Puts all of a VM's bases under one userfaultfd, which is opened for the first.
#[derive(Default)]
pub(crate) struct LazyMapper {
    uffd: Option<Uffd>,
    regions: Vec<LazyRegion>,
}

impl LazyMapper {
    pub fn map(&mut self, base: Fd, pages: u32) -> Result<MmapRegion> {
        check_size(&base, pages)?;
        let region = base.clone().into_owned().and_then(|file| mapping::map(Some(file), pages));
        let region = region.context("map a base")?;
        self.register(region.as_ptr().cast(), region.size(), base).map(|()| region)
    }

    pub(super) fn register(&mut self, address: *mut c_void, len: usize, base: Fd) -> Result<()> {
        let uffd = self.uffd.take().map_or_else(uffd::open, Ok)?;
        uffd::register(self.uffd.insert(uffd), address, len)?;
        let (address, covered) = (address.addr() as u64, PageSet::default());
        self.regions.push(LazyRegion { address, base, covered });
        Ok(())
    }

    /// Gives registered memory its own copies of a file's pages, without a fault to the handler.
    pub(super) fn fill(&self, mapping: &Mapping, pages: &PageSet, source: &Fd) -> io::Result<()> {
        const BATCH: u32 = 64;
        let Some(uffd) = &self.uffd else { return Ok(()) };
        let (source, mut buffer): (File, _) = (source.clone().into_owned()?, Vec::new());
        for run in pages.runs(BATCH) {
            buffer.resize(run.bytes(), 0);
            source.read_exact_at(&mut buffer, run.offset() as u64)?;
            uffd::copy(uffd, mapping, run, &buffer)?;
        }
        Ok(())
    }

    /// Adds to what is covered of the latest region, if there is one.
    pub(super) fn cover(&mut self, pages: &PageSet) {
        self.regions.last_mut().into_iter().for_each(|region| region.covered |= pages);
    }

    pub fn finish(self) -> Result<Option<LazyMemory>> {
        let Some(uffd) = self.uffd else { return Ok(None) };
        let uffd = Fd::new(uffd.as_fd().try_clone_to_owned().context("keep the userfaultfd")?);
        Ok(Some(LazyMemory { uffd, regions: self.regions }))
    }
}
