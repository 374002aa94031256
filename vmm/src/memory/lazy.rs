//! Maps stored bases under a userfaultfd, so that each page appears only once the page handler has
//! provided it.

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

/// What a page handler needs to serve a VM.
///
/// The VMM keeps a copy for the next handler. That also keeps `uffd` open: once its last copy was
/// closed, the kernel would fill the bases' holes with zeroes.
#[derive(Clone, Serialize, Deserialize)]
pub struct LazyMemory {
    pub uffd: Fd,
    /// The RAM if it has a stored base, and then each disk that has one.
    pub regions: Vec<LazyRegion>,
}

/// One mapping of a stored base.
#[derive(Clone, Serialize, Deserialize)]
pub struct LazyRegion {
    /// Where the mapping starts in the VMM's address space.
    pub address: u64,
    pub base: Fd,
    /// The pages at which a fork has its parent's content. The handler must not put the base's
    /// pages there.
    pub covered: PageSet,
}

/// Registers all of a VM's stored bases with one userfaultfd. The default value has no userfaultfd,
/// and so refuses every stored base.
#[derive(Default)]
pub(crate) struct LazyMapper {
    uffd: Option<Uffd>,
    /// Why `uffd` could not be opened.
    failure: Option<Error>,
    /// A second userfaultfd, with which a fork copies its parent's pages into memory that no
    /// handler serves.
    pub(super) copy_uffd: Option<Uffd>,
    regions: Vec<LazyRegion>,
}

impl LazyMapper {
    /// Opens the userfaultfds, which a confined process could not do. A failure is reported only
    /// when the first base is registered, since a VM without one needs no userfaultfd.
    pub fn prepared() -> Self {
        match uffd::open() {
            Ok(own) => Self { uffd: Some(own), copy_uffd: uffd::open().ok(), ..Self::default() },
            Err(error) => Self { failure: Some(error), ..Self::default() },
        }
    }

    pub fn is_open(&self) -> bool {
        self.uffd.is_some()
    }

    /// Maps and registers a disk's base.
    pub fn map(&mut self, base: Fd, pages: u32) -> Result<MmapRegion> {
        check_size(&base, pages.into())?;
        let region = base.clone().into_owned().and_then(|file| mapping::map(Some(file), pages));
        let region = region.context("map a base")?;
        self.register(region.as_ptr().cast(), &[(0..pages).into()], base).map(|()| region)
    }

    /// Adds a region that starts at `address`. `parts` are its ranges that map `base`.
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

    /// Copies `bytes` into registered memory as private pages, without a fault to the handler.
    pub(super) fn fill(&self, mapping: &Mapping, run: PageRange, bytes: &[u8]) -> io::Result<()> {
        uffd::copy(self.uffd.as_ref().ok_or(io::ErrorKind::InvalidInput)?, mapping, run, bytes)
    }

    /// Adds `pages` to `covered` of the latest region, if there is one.
    pub(super) fn cover(&mut self, pages: &PageSet) {
        self.regions.last_mut().into_iter().for_each(|region| region.covered |= pages);
    }

    /// Returns what the page handler needs, or `None` if no base was registered.
    pub fn finish(self) -> Result<Option<LazyMemory>> {
        let Some(uffd) = self.uffd.filter(|_| !self.regions.is_empty()) else { return Ok(None) };
        let uffd = Fd::new(uffd.as_fd().try_clone_to_owned().context("keep the userfaultfd")?);
        Ok(Some(LazyMemory { uffd, regions: self.regions }))
    }
}
