//! The first half of a start: gets a machine running, in a new VMM or in that of a standby VM.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use mvm_files::Durability;
use mvm_snapshotter::{ChangedPages, Layout};
use mvm_store::{Progress, SnapshotId, Store};
use mvm_uffd_handler::{Counters, OpenBases};
use mvm_vmm::{
    CpuModel, DiskFiles, LazyMemory, Links, LoadRequest, MachineConfig, MachineShape, PageRange,
    RamWriter, Setup, Source,
};
use mvm_wire::{FailureKind, Fd};
use parking_lot::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::Launcher;
use super::instance::{InstanceSettings, PendingConnections};
use crate::disks;
use crate::error::{Error, Result};
use crate::lease_check::History;
use crate::pager::{self, Pager, SharedCounters};
use crate::record::{Record, VmSource};
use crate::settings::HostSettings;
use crate::stopwatch::Stopwatch;
use crate::vm::{Machine, Registry, Reservation, Vm};
use crate::vmm::{NewVmm, VmDir};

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
    /// For a wake, or a boot on a VM's old files.
    pub predecessor: Option<Predecessor>,
}

/// What a VM without a process leaves to its next machine.
pub(super) struct Predecessor {
    /// Its folder, which has its disks.
    pub dir: Arc<VmDir>,
    pub passes_log_on: bool,
    /// For a wake: what its memory has over the base.
    pub changed_pages: Option<ChangedPages>,
}

/// A VMM that has been told what to run, and has not been told to start.
pub(super) struct LoadedVmm {
    pub vmm: NewVmm,
    counters: SharedCounters,
    is_attached: bool,
}

impl MachineTemplate {
    pub fn shape(&self, is_confined: bool) -> MachineShape {
        let (config, cpu) = (self.source.layout.config, self.cpu.clone());
        MachineShape { config, cpu, is_confined, options: Default::default() }
    }

    /// A copy that has read nothing from the store.
    pub fn clone_unread(&self) -> Self {
        let (cpu, guest) = (self.cpu.clone(), self.guest.clone());
        let (disks, source) = (self.disks.clone(), self.source.clone());
        Self { cpu, guest, disks, source, store_reads: Mutex::default(), predecessor: None }
    }
}

impl LoadedVmm {
    /// Makes the disks' overlays, and tells `vmm` to load `template`. It waits for no answer.
    pub async fn new(
        vmm: NewVmm,
        template: &MachineTemplate,
        fault_timeout: Option<Duration>,
        registry: &Registry,
    ) -> Result<Self> {
        let (dir, predecessor) = (vmm.process.dir(), template.predecessor.as_ref());
        let (source, mut disks) = (&template.source, template.disks.clone());
        if !disks.is_empty() {
            if disks::bytes_in_memory(dir, &source.layout) > SPARE_CGROUP_MEMORY {
                disks::raise_memory_limit(&vmm.confinement, dir, &source.layout)?;
            }
            let folders = registry.disks(predecessor.map_or(dir, |it| &it.dir), source)?;
            let (are_kept, is_boot) = (predecessor.is_some(), !source.is_clone());
            disks = spawn_blocking(move || folders.open(disks, are_kept, is_boot)).await??;
        }
        let old_log = predecessor.filter(|it| it.passes_log_on);
        let log = old_log.map(|it| dir.inherit_log(&it.dir)).transpose()?;
        let (source, drives) = (template.guest.clone(), Vec::new());
        vmm.send(|setup| setup.load(&LoadRequest { source, disks, drives, fault_timeout, log }))?;
        Ok(Self { vmm, counters: Arc::default(), is_attached: false })
    }

    /// Waits until the VMM has mapped its memory, and has the page handler serve that for as long
    /// as the VMM lives. A second call does nothing.
    pub async fn attach(
        &mut self,
        pager: &Pager,
        template: &MachineTemplate,
        fault_timeout: Option<Duration>,
    ) -> Result<()> {
        if !std::mem::replace(&mut self.is_attached, true) {
            let (memory, vmm) = (self.vmm.answer().await?, &self.vmm.process);
            let changed = template.predecessor.as_ref().and_then(|it| it.changed_pages.as_ref());
            if let Some(changed) = changed {
                write_changed_pages(changed, Option::as_ref(&memory)).await?;
            }
            if let Some(mut attachment) =
                pager::attachment(vmm, &template.source, fault_timeout, memory)?
            {
                if let Some((ram, changed)) = attachment.regions.first_mut().zip(changed) {
                    ram.changed_pages =
                        changed.pages.runs(u32::MAX).map(PageRange::numbers).collect();
                }

                vmm.keep_until_exit(pager.attach(attachment, self.counters.clone()).await?);
            }
        }
        Ok(())
    }
}

impl Launcher {
    /// Has the page handler open a base for each of the layout's maps. With `eager`, the bases are
    /// filled first, and that takes the progress. Otherwise the handler starts to load the working set
    /// of the snapshot `prefetch`. Also returns what the request has read so far.
    pub(super) async fn open_bases(
        &self,
        store: &Store,
        layout: &Layout,
        eager: Option<Arc<Progress>>,
        prefetch: Option<SnapshotId>,
        host: &HostSettings,
    ) -> Result<(Vec<Fd>, Counters)> {
        let maps = layout.maps().into_iter().map(|(_, map)| map).collect();
        let request =
            OpenBases { store: store.config().clone(), maps, eager: eager.is_some(), prefetch };
        let check = || self.lease_checks.require(store, History::Unknown, host);
        if request.eager {
            check().await?;
        }
        let open = self.pager.open_bases(store, request, eager.unwrap_or_default());
        // On a new host, the check overlaps with the handler's first requests.
        let ((), (bases, read)) = tokio::try_join!(check(), open)?;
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
        self.check_room(1, config, host)?;
        let mut loaded = match place.is_named().then(|| self.preloaded.take(template, settings)) {
            Some(Some(preloaded)) => preloaded,
            _ => {
                let vmm = self.spares.obtain(&template.shape(host.confine), &host.cgroup).await?;
                LoadedVmm::new(vmm, template, settings.fault_timeout, &self.registry).await?
            }
        };
        if !loaded.is_attached {
            *loaded.counters.lock() = std::mem::take(&mut *template.store_reads.lock());
        }
        let (vmm, dir) = (&loaded.vmm, loaded.vmm.process.dir().clone());
        self.ledger.admit(vmm.process.process(), config.memory_bytes(), host.guest_memory)?;
        let (links, pending) = settings.connect(&dir).await?;
        watch.lap("prepare");

        // The VMM starts while its folder is named and its record is written. Until it is detached, it
        // ends with this daemon, so the next daemon finds no running VM without a record.
        vmm.send(|setup| setup.start(links, is_paused))?;
        dir.move_to(place.path())?;
        let record = settings.record(vmm.process.pid(), vmm.confinement.clone(), source, &pending);
        dir.write_record(&record, place.record_key())?;
        vmm.send(Setup::detach)?;
        dir.write_metadata(&settings.metadata, place.record_key(), Durability::Unsynced)?;
        watch.lap("map");
        // The VMM builds the machine meanwhile. If it faults, it waits until the handler has it.
        loaded.attach(&self.pager, template, record.fault_timeout).await?;
        watch.lap("attach");
        let LoadedVmm { vmm, counters, .. } = loaded;
        let is_fork = record.source.forked_from.is_some();
        wait_until_built(&self.pager, &vmm, is_fork, settings.ready_timeout).await?;
        watch.lap("start");
        Ok((Machine { vmm: vmm.process, record, counters, cleanup: vmm.cleanup }, pending))
    }
}

/// Copies a woken VM's changed pages straight into its memory. The VM is still asleep by its record, so
/// a failure or a crash here loses nothing.
async fn write_changed_pages(changed: &ChangedPages, memory: Option<&LazyMemory>) -> Result<()> {
    let memory = memory.ok_or_else(|| Error::start(FailureKind::Host, "its memory has no base"))?;
    let ram = RamWriter::new(memory).map_err(Error::system("reach the VM's memory"))?;
    let write = move |page, bytes: &_| {
        ram.write(page, bytes).map_err(Error::system("fill the VM's memory"))
    };
    changed.take_each(write).await
}

/// Moves the machine of a standby VM to `place`, gives it its own links, and resumes it.
pub(super) async fn resume_standby(
    standby: Vm,
    (mut links, pending): (Links, PendingConnections),
    place: &Reservation,
    settings: &InstanceSettings,
    watch: &mut Stopwatch,
) -> Result<(Machine, PendingConnections)> {
    let mut machine = standby.release().await?;
    // From this rename on, no daemon takes it for a standby VM, so it cannot be handed out twice.
    machine.vmm.dir().move_to(place.path())?;
    crate::network::fit_links(&mut links, &settings.instance, &machine.vmm).await?;
    watch.lap("prepare");
    machine.vmm.call("resume", |vmm| vmm.relink(links)).await?;
    watch.lap("start");
    let Record { pid, confinement, source, fault_timeout, .. } = machine.record;
    // The page handler enforces the fault timeout that it was given at the restore.
    machine.record =
        Record { fault_timeout, ..settings.record(pid, confinement, source, &pending) };
    machine.vmm.dir().write_record(&machine.record, place.record_key())?;
    machine.vmm.dir().write_metadata(
        &settings.metadata,
        place.record_key(),
        Durability::Unsynced,
    )?;
    Ok((machine, pending))
}

/// Waits until the VMM has loaded its machine, which can touch guest memory. A fault has no deadline
/// by default, but a VM that has not run has nothing to lose, so a start that is still stalled after
/// `limit` fails.
async fn wait_until_built(
    pager: &Pager,
    vmm: &NewVmm,
    is_fork: bool,
    limit: Duration,
) -> Result<()> {
    let (mut built, pid) = (pin!(vmm.answer()), vmm.process.pid());
    loop {
        if let Ok(answer) = timeout(limit, &mut built).await {
            return answer;
        }
        let report = pager.report().await;
        if let Some(stall) = report.stall(pid) {
            let kind = if report.serves(pid) { FailureKind::Store } else { FailureKind::Host };
            return Err(Error::start(kind, stall));
        } else if is_fork {
            // The VMM may be waiting for its parent's holder, and cannot be asked before it is built.
            let cause = format!(
                "it was not built within {limit:?}; raise --ready-timeout, unless the process that \
                 copies its parent's memory is stopped"
            );
            return Err(Error::start(FailureKind::Host, cause));
        }
    }
}
