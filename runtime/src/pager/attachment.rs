//! Gathers all that a page handler needs in order to serve one VM.

use std::time::Duration;

use mvm_store::MapRoot;
use mvm_uffd_handler::{Attachment, Region};
use mvm_vmm::{LazyMemory, LazyRegion, PageRange};
use mvm_wire::{FailureKind, Fd, Process};

use crate::error::{Error, Result};
use crate::record::VmSource;
use crate::vmm::VmmProcess;

/// Pairs the regions that a VMM has mapped with the maps of `source`. Returns `None` for a VM that
/// needs no handler. The VMM faces the guest, so what it reports is checked.
pub(crate) fn attachment(
    vmm: &VmmProcess,
    source: &VmSource,
    fault_timeout: Option<Duration>,
    memory: Option<LazyMemory>,
) -> Result<Option<Attachment>> {
    let (Some(store), Some(memory)) = (source.store.clone(), memory) else { return Ok(None) };
    let maps = source.layout.maps();
    let fits = |((_, map), at): (&(_, MapRoot), &LazyRegion)| at.covered.fits(map.pages());
    if maps.len() != memory.regions.len() || !maps.iter().zip(&memory.regions).all(fits) {
        return Err(Error::start(FailureKind::Host, "its VMM has other memory than it was given"));
    }
    let regions = maps.into_iter().zip(memory.regions).map(|((name, map), at)| Region {
        name,
        map,
        address: at.address,
        base: at.base,
        covered: at.covered.runs(u32::MAX).map(PageRange::numbers).collect(),
        covered_faults: at.covered_faults,
        changed_pages: Vec::new(),
    });
    Ok(Some(Attachment {
        pid: vmm.pid(),
        store,
        regions: regions.collect(),
        snapshot: source.snapshot_id(),
        prefetch: source.prefetch,
        fault_timeout,
        uffd: memory.uffd,
        process: Process::open(vmm.pid()).map_err(Error::system("open the VMM's process"))?,
        exit: Fd::new(vmm.dir().open_exit_file()?),
    }))
}
