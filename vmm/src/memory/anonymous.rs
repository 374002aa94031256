//! RAM without a base, for the features of Firecracker's API that need it: huge pages, a page handler
//! that is not mvm's, and a jail's limit on the size of files.
//!
//! Writes to such RAM are not tracked, so each capture has all of its pages. It cannot be forked.

use std::sync::atomic::Ordering::Relaxed;

use vm_memory::Bytes;

use super::mapping::Mapping;
use super::{LazyMapper, PAGE_SIZE, Ram};
use crate::MachineConfig;
use crate::error::{Context, Result};

impl Ram {
    /// Creates zeroed RAM. With `has_huge_pages` it comes from the host's pool of 2 MiB pages.
    pub fn anonymous(config: MachineConfig, has_huge_pages: bool) -> Result<Self> {
        let reserve = "reserve 2 MiB pages, for which vm.nr_hugepages must be high enough";
        let ram = match has_huge_pages {
            true => Self::on(Mapping::on_huge_pages(config.pages()).context(reserve)?),
            false => Self::new(config),
        }?;
        ram.state.lock().is_anonymous = true;
        Ok(ram)
    }

    /// Leaves each page to whoever gets the userfaultfd of `mapper`.
    pub fn restore_externally(&self, mapper: &mut LazyMapper) -> Result<()> {
        let state = &mut *self.state.lock();
        (state.is_anonymous, state.nonzero_in_backing) = (true, (0..self.mapping.pages()).into());
        self.is_lazy.store(true, Relaxed);
        mapper.register_external(&self.mapping)
    }

    /// Touches every page. A capture's holder process has no page handler and no reserved huge pages, so
    /// it must find each page in place.
    pub(super) fn load_all(&self) -> Result<()> {
        let all = self.mapping.slice(self.mapping.all()).context("load the memory")?;
        (0..all.len()).step_by(PAGE_SIZE).for_each(|offset| drop(all.load::<u8>(offset, Relaxed)));
        Ok(())
    }
}
