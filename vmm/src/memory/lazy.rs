//! Maps stored bases under a userfaultfd, so that each page appears only once the page handler has
//! provided it.

use std::ffi::c_void;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use mvm_wire::Fd;
use serde::{Deserialize, Serialize};
use userfaultfd::Uffd;
use vm_memory::{FileOffset, MmapRegion};

use super::mapping;
use super::{PAGE_SIZE, PageRange, PageSet, check_size, uffd};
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
    /// Where the RAM starts in the VMM's address space, if a handler other than mvm's is to serve it.
    #[serde(default)]
    pub external_ram: Option<u64>,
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
    /// A socket that takes the number of each covered page that faults, as four bytes. The VMM then
    /// puts the page in place.
    #[serde(default)]
    pub covered_faults: Option<Fd>,
}

/// Gives a VM in another process private copies of pages, as if its guest had written them. Use it
/// before a page handler serves the VM, since a page that is mapped already cannot be replaced.
pub struct RamWriter {
    uffd: Uffd,
    address: u64,
}

impl RamWriter {
    /// The VM's RAM must have a stored base.
    pub fn new(memory: &LazyMemory) -> io::Result<Self> {
        let address = memory.regions.first().ok_or(io::ErrorKind::InvalidInput)?.address;
        Ok(Self { uffd: uffd::duplicate(&memory.uffd)?, address })
    }

    /// It wakes no thread that waits for the page. The handler does that when it takes the VM.
    pub fn write(&self, page: u32, bytes: &[u8]) -> io::Result<()> {
        let address = self.address.wrapping_add(u64::from(page) * PAGE_SIZE as u64);
        uffd::copy_to_other_process(&self.uffd, address, bytes)
    }
}

/// Registers all of a VM's stored bases with one userfaultfd. The default value has no userfaultfd,
/// and so refuses every stored base.
#[derive(Default)]
pub(crate) struct LazyMapper {
    uffd: Option<Uffd>,
    /// Why `uffd` could not be opened.
    failure: Option<Error>,
    /// A second userfaultfd, with which a fork serves the faults in memory that no handler serves.
    pub(super) fork_uffd: Option<Uffd>,
    regions: Vec<LazyRegion>,
    external_ram: Option<u64>,
}

impl LazyMapper {
    /// Opens the userfaultfds, which a confined process could not do. A failure is reported only
    /// when the first base is registered, since a VM without one needs no userfaultfd.
    pub fn prepared() -> Self {
        match uffd::open().and_then(|own| Ok((Some(own), Some(uffd::open()?)))) {
            Ok((uffd, fork_uffd)) => Self { uffd, fork_uffd, ..Self::default() },
            Err(error) => Self { failure: Some(error), ..Self::default() },
        }
    }

    pub fn is_open(&self) -> bool {
        self.uffd.is_some()
    }

    /// Maps and registers a disk's base.
    pub fn map(&mut self, base: Fd, pages: u32) -> Result<MmapRegion> {
        check_size(&base, pages.into())?;
        let file = base.clone().into_owned().map(|file| FileOffset::new(file, 0));
        let region = file.and_then(|file| mapping::map(Some(file), pages));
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
        let uffd = self.uffd()?;
        for part in parts {
            uffd::register(uffd, address.wrapping_byte_add(part.offset()), part.bytes())?;
        }
        let (address, covered) = (address.addr() as u64, PageSet::default());
        self.regions.push(LazyRegion { address, base, covered, covered_faults: None });
        Ok(())
    }

    /// Registers anonymous RAM, for the missing faults that Firecracker's page handlers answer.
    pub(super) fn register_external(&mut self, ram: &mapping::Mapping) -> Result<()> {
        uffd::register_anonymous(self.uffd()?, ram, ram.all()).context("register the memory")?;
        self.external_ram = Some(ram.address().addr() as u64);
        Ok(())
    }

    fn uffd(&mut self) -> Result<&Uffd> {
        let unopened = || Error::NoUserfaultfd(io::ErrorKind::NotFound.into());
        self.uffd.as_ref().ok_or_else(|| self.failure.take().unwrap_or_else(unopened))
    }

    /// Tells the handler that a fork has its parent's content at `pages` of the latest region.
    /// Returns the handler's userfaultfd, and the socket on which it forwards faults on those pages.
    pub(super) fn cover(&mut self, pages: PageSet) -> io::Result<(Uffd, UnixStream)> {
        let both = self.uffd.as_ref().zip(self.regions.last_mut());
        let (uffd, region) = both.ok_or(io::ErrorKind::InvalidInput)?;
        let (own, handlers) = UnixStream::pair()?;
        own.set_nonblocking(true)?;
        (region.covered, region.covered_faults) = (pages, Some(Fd::new(handlers)));
        Ok((uffd::duplicate(uffd)?, own))
    }

    /// Returns what the page handler needs, or `None` if no base was registered.
    pub fn finish(self) -> Result<Option<LazyMemory>> {
        let is_used = !self.regions.is_empty() || self.external_ram.is_some();
        let Some(uffd) = self.uffd.filter(|_| is_used) else { return Ok(None) };
        let uffd = Fd::new(uffd.as_fd().try_clone_to_owned().context("keep the userfaultfd")?);
        Ok(Some(LazyMemory { uffd, regions: self.regions, external_ram: self.external_ram }))
    }
}
