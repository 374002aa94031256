//! The first half of a start: gets a machine running, in a new VMM or in that of a standby VM.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use mvm_snapshotter::Layout;
use mvm_store::{Progress, Store};
use mvm_uffd_handler::{Counters, OpenBases};
use mvm_vmm::{CpuModel, DiskFiles, Links, LoadRequest, MachineConfig, MachineShape, Source};
use mvm_wire::{FailureKind, Fd};
use parking_lot::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::Launcher;
use super::instance::{InstanceSettings, PendingConnections};
use crate::disks;
use crate::error::{Error, Result};
use crate::lease_check::History;
use crate::pager::{self, Pager};
use crate::record::{Record, VmSource};
use crate::settings::HostSettings;
use crate::stopwatch::Stopwatch;
use crate::vm::{Machine, Reservation, Vm};
use crate::vmm::NewVmm;

/// The memory that a new cgroup has to spare for disks. Most starts need less, and so skip the write
/// that would raise its limit.
const SPARE_CGROUP_MEMORY: u64 = 64 << 20;

/// A kernel to boot or a saved state to restore, from which any number of VMs can be started.
pub(super) struct MachineTemplate {
    pub cpu: CpuModel,
    pub guest: Source,
    /// The disks without their overlays, which each VM has for itself.
    pub disks: Vec<DiskFiles>,
    pub source: VmSource,
    /// What was read from the store to make the template. The first VM's counters take it.
    pub store_reads: Mutex<Counters>,
}

impl Launcher {
    /// Has the page handler open a base for each of the layout's maps. With `eager`, the bases are
    /// filled first, and that takes the progress. Also returns what the request has read so far.
    pub(super) async fn open_bases(
        &self,
        store: &Store,
        layout: &Layout,
        eager: Option<Arc<Progress>>,
        host: &HostSettings,
    ) -> Result<(Vec<Fd>, Counters)> {
        self.lease_checks.require(store, History::Unknown, host).await?;
        let maps = layout.maps().into_iter().map(|(_, map)| map).collect();
        let request = OpenBases { store: store.config().clone(), maps, eager: eager.is_some() };
        let (bases, read) =
            self.pager.open_bases(store, request, eager.unwrap_or_default()).await?;
        Ok((bases, read + store.traffic().into()))
    }

    /// Fails unless the host has room for `count` more VMs of this size.
    pub(super) fn check_room(
        &self,
        count: u32,
        config: MachineConfig,
        host: &HostSettings,
    ) -> Result<()> {
        self.ledger.check(u64::from(count) * config.memory_bytes(), host.guest_memory)
    }

    /// Loads `template` into a VMM whose folder is at `place`. Returns once the vCPUs run, or with
    /// `is_paused` once they could.
    pub(super) async fn load(
        &self,
        template: &MachineTemplate,
        place: &Reservation,
        settings: &InstanceSettings,
        is_paused: bool,
        watch: &mut Stopwatch,
    ) -> Result<(Machine, PendingConnections)> {
        let (source, host) = (template.source.clone(), &settings.host);
        let config = source.layout.config;
        let shape = MachineShape { config, cpu: template.cpu.clone(), is_confined: host.confine };
        self.check_room(1, config, host)?;
        let vmm = self.spares.obtain(&shape, &host.cgroup).await?;
        let dir = vmm.process.dir().clone();
        dir.move_to(place.path())?;
        self.ledger.admit(vmm.process.process(), config.memory_bytes(), host.guest_memory)?;
        let ((links, pending), mut disks) = (settings.connect(&dir).await?, template.disks.clone());
        if !disks.is_empty() {
            let (dir, layout, is_boot) = (dir.clone(), source.layout.clone(), !source.is_clone());
            if disks::bytes_in_memory(&dir, &layout) > SPARE_CGROUP_MEMORY {
                disks::raise_memory_limit(&vmm.confinement, &dir, &layout)?;
            }
            disks = spawn_blocking(move || disks::add_overlays(&dir, &layout, disks, is_boot))
                .await??;
        }
        watch.lap("prepare");

        let request =
            LoadRequest { source: template.guest.clone(), disks, drives: Vec::new(), links };
        vmm.send(|setup| setup.load(&request))?;
        // The record is written before the VMM is told to start, so no running VM lacks one.
        let record = settings.record(vmm.process.pid(), vmm.confinement.clone(), source, &pending);
        dir.write_record(&record, place.record_key())?;
        vmm.send(|setup| setup.start(is_paused))?;
        let memory = vmm.answer().await?;
        watch.lap("map");

        // The VMM builds the machine meanwhile. If it faults, it waits until the handler has it.
        let counters = Arc::new(Mutex::new(std::mem::take(&mut *template.store_reads.lock())));
        let paged = match pager::attachment(&record, &dir, memory)? {
            Some(attachment) => Some(self.pager.attach(attachment, counters.clone()).await?),
            None => None,
        };
        watch.lap("attach");
        wait_until_built(&self.pager, &vmm, settings.ready_timeout).await?;
        watch.lap("start");
        vmm.process.keep_until_exit(paged);
        Ok((Machine { vmm: vmm.process, record, counters, cleanup: vmm.cleanup }, pending))
    }
}

/// Moves the machine of a standby VM to `place`, gives it its own links, and resumes it.
pub(super) async fn resume_standby(
    standby: Vm,
    (links, pending): (Links, PendingConnections),
    place: &Reservation,
    settings: &InstanceSettings,
    watch: &mut Stopwatch,
) -> Result<(Machine, PendingConnections)> {
    let mut machine = standby.release().await?;
    // From this rename on, no daemon takes it for a standby VM, so it cannot be handed out twice.
    machine.vmm.dir().move_to(place.path())?;
    watch.lap("prepare");
    machine.vmm.call("resume", |vmm| vmm.relink(links)).await?;
    watch.lap("start");
    let Record { pid, confinement, source, fault_timeout, .. } = machine.record;
    // The page handler enforces the fault timeout that it was given at the restore.
    machine.record =
        Record { fault_timeout, ..settings.record(pid, confinement, source, &pending) };
    machine.vmm.dir().write_record(&machine.record, place.record_key())?;
    Ok((machine, pending))
}

/// Waits until the VMM has loaded its machine, which can touch guest memory. A fault has no deadline
/// by default, but a VM that has not run has nothing to lose, so a start that is still stalled after
/// `limit` fails.
async fn wait_until_built(pager: &Pager, vmm: &NewVmm, limit: Duration) -> Result<()> {
    let (mut built, pid) = (pin!(vmm.answer()), vmm.process.pid());
    loop {
        if let Ok(answer) = timeout(limit, &mut built).await {
            return answer;
        }
        let report = pager.report().await;
        if let Some(stall) = report.stall(pid) {
            let kind = if report.serves(pid) { FailureKind::Store } else { FailureKind::Host };
            return Err(Error::start(kind, stall));
        }
    }
}
