//! The one VM of this process. It is only a configuration until it is booted or loaded from a
//! snapshot.

use anyhow::{Context, Result, ensure};
use mvm_vmm::Activity;
use serde_json::Value;
use tokio::sync::mpsc::UnboundedSender;

use crate::log::Log;
use crate::machine::{Guest, Machine, VmmProgram};
use crate::metrics::MetricsWriter;
use crate::mmds::Document;
use crate::resources::{DriveUpdate, InterfaceUpdate, Resources};
use crate::{Event, snapshot};

/// The VM's configuration, its log and metrics, and its machine once that has started.
pub struct Instance {
    pub id: String,
    pub log: Log,
    pub metrics: MetricsWriter,
    program: VmmProgram,
    metadata: Document,
    events: UnboundedSender<Event>,
    resources: Resources,
    machine: Option<Machine>,
}

impl Instance {
    pub(crate) fn new(
        id: String,
        program: VmmProgram,
        metadata: Document,
        events: UnboundedSender<Event>,
    ) -> Self {
        let (log, (metrics, resources, machine)) = (Log::new(id.clone()), Default::default());
        Self { id, log, metrics, program, metadata, events, resources, machine }
    }

    /// The configuration, to read at any time.
    pub fn configuration(&self) -> &Resources {
        &self.resources
    }

    /// The configuration, to change. Fails once the VM has started.
    pub fn resources(&mut self) -> Result<&mut Resources> {
        ensure!(self.machine.is_none(), "that cannot be done once the VM has started");
        Ok(&mut self.resources)
    }

    /// The VM's state, as `GET /` spells it.
    pub fn state(&self) -> Result<&'static str> {
        let Some(machine) = &self.machine else { return Ok("Not started") };
        Ok(if machine.vmm.status()?.activity == Activity::Paused { "Paused" } else { "Running" })
    }

    pub fn boot(&mut self) -> Result<()> {
        let ((cpu, source), resources) = (self.resources()?.to_boot()?, self.resources.clone());
        self.start(resources, Guest { cpu, source, page_handler: None }, false)
    }

    /// Starts the VM from a snapshot. Nothing may have been configured before.
    pub fn load(&mut self, request: snapshot::Load) -> Result<()> {
        let is_unconfigured = *self.resources()? == Resources::default();
        ensure!(is_unconfigured, "a snapshot cannot be loaded once a VM has been configured");
        let (resources, guest) = snapshot::open(&request)?;
        self.start(resources, guest, !request.resume_vm)
    }

    /// Writes a snapshot of the paused VM.
    pub fn save(&self, request: snapshot::Create) -> Result<()> {
        let machine @ Machine { vmm, .. } = self.machine()?;
        ensure!(vmm.status()?.activity == Activity::Paused, "the VM must be paused for a snapshot");
        snapshot::create(machine, &self.resources, &request)
    }

    pub fn set_paused(&self, is_paused: bool) -> Result<()> {
        let vmm = &self.machine()?.vmm;
        Ok(if is_paused { vmm.pause() } else { vmm.resume() }?)
    }

    pub fn update_drive(&mut self, update: DriveUpdate) -> Result<()> {
        let (vmm, drives) = (self.machine()?.vmm.clone(), &mut self.resources.drives);
        let index = drives.iter().position(|drive| drive.drive_id == update.drive_id);
        let index = index.with_context(|| format!("there is no drive {:?}", update.drive_id))?;
        let (has_new_file, new) = (update.path_on_host.is_some(), drives[index].with(update));
        if let Some(machine) = self.machine.as_mut().filter(|_| has_new_file) {
            machine.swap_drive(index, new.open()?)?;
        }
        drives[index] = new;
        Ok(vmm.set_limits(self.resources.limits())?)
    }

    pub fn update_interface(&mut self, update: InterfaceUpdate) -> Result<()> {
        let vmm = self.machine()?.vmm.clone();
        let mut interfaces = self.resources.network_interfaces.iter_mut().enumerate();
        let found = interfaces.find(|(_, it)| it.iface_id == update.iface_id);
        let (index, interface) = found
            .with_context(|| format!("there is no network interface {:?}", update.iface_id))?;
        interface.update(update);
        Ok(match index.checked_sub(1) {
            Some(further) => vmm.set_interface_limits(further, interface.limits()),
            None => vmm.set_limits(self.resources.limits()),
        }?)
    }

    pub fn metadata(&self) -> &Document {
        &self.metadata
    }

    pub fn set_metadata(&mut self, new: Document) -> Result<()> {
        self.machine.iter().try_for_each(|machine| machine.vmm.set_metadata(new.bytes()))?;
        self.metadata = new;
        Ok(())
    }

    pub fn press_ctrl_alt_del(&self) -> Result<()> {
        Ok(self.machine()?.vmm.press_ctrl_alt_del()?)
    }

    pub fn balloon_statistics(&self) -> Result<Value> {
        let balloon = self.resources.balloon.context("the VM has no balloon")?;
        Ok(balloon.statistics(self.machine()?.vmm.balloon_stats()?))
    }

    pub fn set_stats_interval(&mut self, seconds: u32) -> Result<()> {
        let vmm = self.machine()?.vmm.clone();
        let balloon = self.resources.balloon.as_mut().context("the VM has no balloon")?;
        ensure!(
            (seconds == 0) == (balloon.stats_polling_interval_s == 0),
            "statistics cannot be turned on or off once the VM has started"
        );
        if seconds > 0 {
            vmm.set_balloon_stats_interval(seconds)?;
        }
        balloon.stats_polling_interval_s = seconds;
        Ok(())
    }

    pub fn update_balloon(&mut self, amount_mib: u32) -> Result<()> {
        let vmm = self.machine()?.vmm.clone();
        let balloon = self.resources.balloon.as_mut().context("the VM has no balloon")?;
        vmm.set_balloon(self.resources.machine_config.balloon_pages(amount_mib)?)?;
        balloon.amount_mib = amount_mib;
        Ok(())
    }

    pub fn flush_metrics(&mut self) -> Result<()> {
        let usage = self.machine()?.vmm.usage()?;
        self.metrics.flush(&self.resources, usage)
    }

    /// Kills the VMM, and returns once it is gone. Nothing writes to a drive after that.
    pub fn end(&mut self) {
        self.machine = None;
    }

    fn machine(&self) -> Result<&Machine> {
        self.machine.as_ref().context("that cannot be done before the VM has started")
    }

    fn start(&mut self, resources: Resources, guest: Guest, paused: bool) -> Result<()> {
        let (metadata, events) = (self.metadata.bytes(), self.events.clone());
        let machine = Machine::start(&self.program, (&resources, metadata), guest, paused, events);
        (self.machine, self.resources) = (Some(machine.context("cannot start the VM")?), resources);
        Ok(())
    }
}
