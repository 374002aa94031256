//! Ranges that read as a shared base, but only where a page handler has mapped a page in.

use std::fs::File;
use std::os::fd::AsFd;

use mvm_wire::Fd;
use serde::{Deserialize, Serialize};
use userfaultfd::Uffd;
use vm_memory::MmapRegion;

use super::{mapping, uffd};
use crate::error::{Context, Error, Result};

/// What a page handler needs to serve a VM. The VMM keeps it for the next handler, and because the
/// kernel would fill the bases' holes with zeroes once the last copy of `uffd` was closed.
#[derive(Clone, Serialize, Deserialize)]
pub struct LazyMemory {
    pub uffd: Fd,
    /// The RAM if it has a base, and then each disk that has one.
    pub regions: Vec<LazyRegion>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct LazyRegion {
    /// Where it starts in the VMM.
    pub address: u64,
    pub base: Fd,
}

/// Puts all of a VM's bases under one userfaultfd, which is opened for the first.
#[derive(Default)]
pub(crate) struct LazyMapper {
    uffd: Option<Uffd>,
    regions: Vec<LazyRegion>,
}

impl LazyMapper {
    pub fn map(&mut self, base: Fd, bytes: u64) -> Result<MmapRegion> {
        let file: File = base.clone().into_owned().context("open a base")?;
        if file.metadata().context("examine a base")?.len() != bytes {
            return Err(Error::BadState("a page map has the wrong size".to_owned()));
        }
        let region = mapping::map(Some(file), bytes).context("map a base")?;
        let uffd = self.uffd.take().map_or_else(uffd::open, Ok)?;
        uffd::register(self.uffd.insert(uffd), &region)?;
        self.regions.push(LazyRegion { address: region.as_ptr().addr() as u64, base });
        Ok(region)
    }

    pub fn finish(self) -> Result<Option<LazyMemory>> {
        let Some(uffd) = self.uffd else { return Ok(None) };
        let uffd = Fd::new(uffd.as_fd().try_clone_to_owned().context("keep the userfaultfd")?);
        Ok(Some(LazyMemory { uffd, regions: self.regions }))
    }
}
