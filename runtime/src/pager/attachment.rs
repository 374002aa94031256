//! Gathers all that a page handler needs in order to serve one VM.

use mvm_store::MapRoot;
use mvm_uffd_handler::{Attachment, Region};
use mvm_vmm::{LazyMemory, LazyRegion, PageRange};
use mvm_wire::{FailureKind, Fd, Process};

use crate::error::{Error, Result};
use crate::record::Record;
use crate::vmm::VmDir;

/// Pairs the regions that a VMM has mapped with the maps in its record. Returns `None` for a VM that
/// needs no handler. The VMM faces the guest, so what it reports is checked.
pub(crate) fn attachment(
    record: &Record,
    dir: &VmDir,
    memory: Option<LazyMemory>,
) -> Result<Option<Attachment>> {
    let source = &record.source;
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
    });
    Ok(Some(Attachment {
        pid: record.pid,
        store,
        regions: regions.collect(),
        snapshot: source.snapshot_id(),
        prefetch: source.prefetch,
        fault_timeout: record.fault_timeout,
        uffd: memory.uffd,
        process: Process::open(record.pid).map_err(Error::system("open the VMM's process"))?,
        exit: Fd::new(dir.open_exit_file()?),
    }))
}
