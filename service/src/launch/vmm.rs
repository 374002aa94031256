//! A VMM, from its order until it runs its machine.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use mvm_snapshotter::Layout;
use mvm_store::{Progress, Store};
use mvm_uffd_handler::{Counters, OpenBases};
use mvm_vmm::{CpuModel, DiskFiles, Order, Shell, Source};
use mvm_wire::Fd;
use parking_lot::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::disks;
use super::instance::{Pending, Settings};
use super::new_vmm::NewVmm;
use crate::error::{Error, Result};
use crate::host::Host;
use crate::lease_check::Start;
use crate::stopwatch::Stopwatch;
use crate::vm::{Confinement, Descent, Reservation, Vm, VmDir};

/// A cgroup has this much to spare for disks, so most restores leave it as it is.
const NEGLIGIBLE: u64 = 64 << 20;

/// A machine, of which any number of VMs can be started.
pub(super) struct Blueprint {
    pub cpu: CpuModel,
    pub source: Source,
    /// Without their overlays.
    pub disks: Vec<DiskFiles>,
    pub descent: Descent,
    /// What has been read from the store for it. That is put down to the first VM.
    pub spent: Mutex<Counters>,
    pub starts_paused: bool,
}

/// Has the page handler open a base for each of the layout's maps, and fill them if `eager` is
/// there to take its progress. Also returns what the request has cost so far.
pub(super) async fn open_bases(
    host: &Host,
    store: &Store,
    layout: &Layout,
    eager: Option<Arc<Progress>>,
) -> Result<(Vec<Fd>, Counters)> {
    host.lease_checks.require(host, store.config(), Start::FromStore).await?;
    let maps = layout.maps().into_iter().map(|(_, map)| map).collect();
    let request = OpenBases { store: store.config().clone(), maps, eager: eager.is_some() };
    let (bases, opening) = host.pager.open_bases(store, request, eager.unwrap_or_default()).await?;
    Ok((bases, opening + store.traffic().into()))
}

/// Lets a VMM's cgroup hold its disks, and one more fork's pages.
pub(super) fn make_room(confinement: &Confinement, dir: &VmDir, layout: &Layout) -> Result<()> {
    let Some(cgroup) = &confinement.cgroup else { return Ok(()) };
    let made = cgroup.make_room(layout.config, disks::bytes_in_memory(dir, layout));
    made.map_err(Error::system("raise a VMM's memory limit"))
}

/// Returns once the vCPUs run, or could.
pub(super) async fn start(
    host: &Host,
    reservation: Reservation,
    blueprint: &Blueprint,
    settings: &Settings,
    watch: &mut Stopwatch,
) -> Result<(Arc<Vm>, Pending)> {
    let (dir, descent) = (reservation.dir.clone(), blueprint.descent.clone());
    let (config, cpu) = (descent.layout.config, blueprint.cpu.clone());
    let shell = Shell { config, cpu, is_confined: settings.config.confine };
    settings.check_room(host, 1, config)?;
    let mut vmm = NewVmm::obtain(host, &shell, &dir).await?;
    host.ledger.admit(&vmm.process, config.memory_bytes(), settings.config.guest_memory)?;
    let ((links, pending), mut disks) = (settings.connect(&dir).await?, blueprint.disks.clone());
    if !disks.is_empty() {
        let (dir, layout, is_boot) = (dir.clone(), descent.layout.clone(), !descent.is_clone());
        if disks::bytes_in_memory(&dir, &layout) > NEGLIGIBLE {
            make_room(&vmm.confinement, &dir, &layout)?;
        }
        disks = spawn_blocking(move || disks::complete(&dir, &layout, disks, is_boot)).await??;
    }
    watch.lap("prepare");
    let order = Order { source: blueprint.source.clone(), disks, drives: Vec::new(), links };
    vmm.send(|setup| setup.order(&order))?;
    // The record is written before the VMM is told to start, so no running VM lacks one.
    let record = settings.record((vmm.process.pid, vmm.confinement.clone()), descent, &pending);
    dir.write_record(&record)?;
    vmm.send(|setup| setup.start(blueprint.starts_paused))?;
    let memory = vmm.answer().await?;
    watch.lap("map");

    // The VMM builds the machine meanwhile. A fault of its waits until the handler is there.
    let counters = Arc::new(Mutex::new(std::mem::take(&mut *blueprint.spent.lock())));
    let paged = match dir.attachment(&record, memory)? {
        Some(attachment) => Some(host.pager.attach(attachment, counters.clone()).await?),
        None => None,
    };
    watch.lap("attach");
    wait_until_built(host, &vmm, settings.ready_timeout).await?;
    watch.lap("start");
    let vm = reservation.fill(record, counters, Some(vmm.process.clone()))?;
    vmm.keep = true;
    vm.keep_while_live(paged);
    Ok((vm, pending))
}

/// Waits until the VMM has loaded its machine, which can touch guest memory. A fault has no deadline
/// by default, but a VM that has not run has nothing to lose, so a start that is still stalled after
/// `limit` fails.
async fn wait_until_built(host: &Host, vmm: &NewVmm, limit: Duration) -> Result<()> {
    let mut built = pin!(vmm.answer());
    loop {
        if let Ok(answer) = timeout(limit, &mut built).await {
            return answer;
        }
        if let Some(stall) = host.pager.report().await.stall(vmm.process.pid) {
            return Err(Error::Launch(stall));
        }
    }
}
