//! Ranges that read as a shared base, but only where a page handler has mapped a page in.

use std::ffi::c_void;
use std::io;
use std::os::fd::AsFd;

use mvm_wire::Fd;
use serde::{Deserialize, Serialize};
use userfaultfd::Uffd;
use vm_memory::MmapRegion;

use super::mapping::{self, Mapping};
use super::{PageRange, PageSet, check_size, uffd};
use crate::error::{Context, Error, Result};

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

/// Puts all of a VM's bases under one userfaultfd. The default has none, and takes no base.
#[derive(Default)]
pub(crate) struct LazyMapper {
    uffd: Option<Uffd>,
    /// Why there is none.
    failure: Option<Error>,
    /// Another, for copying a parent's pages into plain memory.
    pub(super) copy_uffd: Option<Uffd>,
    regions: Vec<LazyRegion>,
}

impl LazyMapper {
    /// Opens what a confined process could not. A failure is left for the first base to report.
    pub fn prepared() -> Self {
        match uffd::open() {
            Ok(own) => Self { uffd: Some(own), copy_uffd: uffd::open().ok(), ..Self::default() },
            Err(error) => Self { failure: Some(error), ..Self::default() },
        }
    }

    pub fn is_open(&self) -> bool {
        self.uffd.is_some()
    }

    pub fn map(&mut self, base: Fd, pages: u32) -> Result<MmapRegion> {
        check_size(&base, pages.into())?;
        let region = base.clone().into_owned().and_then(|file| mapping::map(Some(file), pages));
        let region = region.context("map a base")?;
        self.register(region.as_ptr().cast(), &[(0..pages).into()], base).map(|()| region)
    }

    /// `parts` are those of the region at `address` that map the base.
    pub(super) fn register(
        &mut self,
        address: *mut c_void,
        parts: &[PageRange],
        base: Fd,
    ) -> Result<()> {
        let unopened = || Error::NoUserfaultfd(io::ErrorKind::NotFound.into());
        let uffd =
            self.uffd.as_ref().ok_or_else(|| self.failure.take().unwrap_or_else(unopened))?;
        for part in parts {
            uffd::register(uffd, address.wrapping_byte_add(part.offset()), part.bytes())?;
        }
        let (address, covered) = (address.addr() as u64, PageSet::default());
        self.regions.push(LazyRegion { address, base, covered });
        Ok(())
    }

    /// Gives registered memory its own pages, without a fault to the handler.
    pub(super) fn fill(&self, mapping: &Mapping, run: PageRange, bytes: &[u8]) -> io::Result<()> {
        uffd::copy(self.uffd.as_ref().ok_or(io::ErrorKind::InvalidInput)?, mapping, run, bytes)
    }

    /// Adds to what is covered of the latest region, if there is one.
    pub(super) fn cover(&mut self, pages: &PageSet) {
        self.regions.last_mut().into_iter().for_each(|region| region.covered |= pages);
    }

    pub fn finish(self) -> Result<Option<LazyMemory>> {
        let Some(uffd) = self.uffd.filter(|_| !self.regions.is_empty()) else { return Ok(None) };
        let uffd = Fd::new(uffd.as_fd().try_clone_to_owned().context("keep the userfaultfd")?);
        Ok(Some(LazyMemory { uffd, regions: self.regions }))
    }
}
