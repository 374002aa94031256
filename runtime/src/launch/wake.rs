//! Wakes a sleeping VM.
//!
//! Its machine is loaded into a new VMM, paused. Up to there a failure leaves the VM asleep. Then the
//! VM's owner takes the machine over, and from there on the VM is awake: if the daemon dies, the next
//! one finishes the wake.

use std::sync::Arc;

use mvm_agent::protocol::Network;
use mvm_api::Restored;
use mvm_snapshotter::{Contents, LoadedMachine, RestorePlan};
use mvm_store::{Store, StoreConfig};
use mvm_vmm::{Backing, MachineState, Source};
use mvm_wire::FailureKind;
use parking_lot::Mutex;

use super::instance::{InstanceSettings, PendingConnections};
use super::load::{MachineTemplate, Predecessor};
use super::{Launcher, ready};
use crate::disks;
use crate::error::{Error, Result};
use crate::network::ports;
use crate::observer::StartKind;
use crate::record::VmSource;
use crate::stopwatch::Stopwatch;
use crate::vm::{Continuation, Readiness, State, Vm, VmView};
use crate::vmm::Marker;

impl Launcher {
    /// Wakes `vm`, which is asleep in `view`. The caller has its transition lock.
    pub(crate) async fn wake(
        &self,
        vm: &Vm,
        view: &VmView,
        store: Option<StoreConfig>,
        mut watch: Stopwatch,
    ) -> Result<Restored> {
        let (State::Asleep(listeners), Some(sleep)) = (&view.state, &view.record.sleep) else {
            return Err(view.ended_error());
        };
        let mut settings = self.settings_of(view)?;
        settings.inherited_ports = ports::take_over(&settings.instance.ports, listeners)?;
        settings.previous = Some(view.record.clone());
        let mut source = view.record.source.clone();
        let store = self.reopen_store(&mut source, store).await?;
        let store = store.ok_or_else(|| Error::start(FailureKind::Host, "it has no store"))?;
        let mut claims = Vec::new();
        for volume in &source.volumes {
            let Some(id) = &volume.claim else { continue };
            let (guard, base) = self.volumes.resume(&store, id).await?;
            source.layout.disks[volume.disk].1 = Some(base);
            claims.push(guard);
        }

        let prefetch = source.snapshot_id().filter(|_| source.prefetch.is_on());
        let open = self.open_bases(&store, &source.layout, None, prefetch, &settings.host);
        let load = async { Ok(sleep.machine.load(&store).await?) };
        let (saved, (bases, store_reads)) = tokio::try_join!(load, open)?;
        let LoadedMachine { state: encoded, changed, freed } = saved;
        if !changed.pages.fits(source.layout.config.pages()) {
            return Err(Error::start(FailureKind::StoreDamaged, "its saved pages do not fit"));
        }
        let contents =
            Contents { state: MachineState::decode(&encoded)?, layout: source.layout.clone() };
        let RestorePlan { cpu, state, holes, .. } =
            RestorePlan::of(&view.name, encoded, contents, self.cpu.get().await?)?;
        // The memory's base comes first, and the disks' follow.
        let mut bases = bases.into_iter();
        let no_base = || Error::start(FailureKind::Host, "the page handler gave no base");
        let memory =
            Backing::woken(bases.next().ok_or_else(no_base)?, holes, &changed.pages, freed);
        let template = MachineTemplate {
            cpu,
            guest: Source::Restore { state: state.to_vec(), memory },
            disks: disks::plan(&source.layout, bases, Vec::new()),
            source,
            store_reads: Mutex::new(store_reads),
            predecessor: Some(Predecessor {
                dir: view.dir.clone(),
                passes_log_on: true,
                changed_pages: Some(changed),
            }),
        };
        watch.lap("bases");

        let place = self.registry.reserve_unnamed("waking")?;
        let (machine, pending) = self.load(&template, &place, &settings, true, &mut watch).await?;
        drop(template);
        machine.vmm.dir().begin_wake(pending.network.as_ref())?;
        let (pid, ports) = (machine.record.pid, machine.record.instance.ports.clone());
        let readiness = if view.has_agent() { Readiness::Starting } else { Readiness::Ready };
        let awake =
            vm.continue_with(Continuation { machine, after: view.clone(), readiness }).await?;
        drop(claims);
        watch.lap("resume");
        let restore_ms = watch.total_ms();

        let finished = self.finish_wake(vm, &awake, &settings, pending).await;
        watch.lap("identify");
        let (name, ready_ms) = (view.name.clone(), watch.total_ms());
        let woken = Restored { name, pid, ports, restore_ms, ready_ms, phases: watch.phases };
        self.observer.vm_started(StartKind::Wake, &woken);
        finished.map(|()| woken)
    }

    /// Finishes a wake that an earlier daemon has begun. `network` is what that daemon had set up.
    pub(crate) async fn resume_wake(
        self: Arc<Self>,
        vm: Vm,
        network: Option<Network>,
    ) -> Result<()> {
        let (_transition, view) = (vm.lock_for_transition().await, vm.view());
        let (vmm, settings) = (view.vmm()?, self.settings_of(&view)?);
        let (_, published) = vmm.call("reach", |vmm| vmm.links()).await?;
        let mut listeners = Vec::new();
        for port in ports::missing(&view.record.instance.ports, &published) {
            // The VM is of use without the port, and cannot go back to sleep by itself.
            listeners.extend(ports::listen(port).inspect_err(|error| tracing::error!("{error}")));
        }
        self.finish_wake(&vm, &view, &settings, PendingConnections { network, listeners }).await
    }

    /// Thaws the guest and publishes its ports. The VM stays awake even if its hook fails.
    async fn finish_wake(
        &self,
        vm: &Vm,
        view: &VmView,
        settings: &InstanceSettings,
        pending: PendingConnections,
    ) -> Result<()> {
        let finished = ready::finish_wake(vm, view, settings, pending).await;
        view.dir.set_marker(Marker::Waking, false);
        if view.readiness != Readiness::Ready {
            vm.set_readiness(Readiness::Ready).await?;
        }
        self.listen_for_guest_actions(vm);
        finished
    }

    /// The settings with which a VM without a process goes on.
    pub(super) fn settings_of(&self, vm: &VmView) -> Result<InstanceSettings> {
        if self.registry.is_closed() {
            return Err(Error::ShuttingDown);
        }
        let (instance, host) = (vm.record.instance.clone(), self.settings.load()?);
        let settings = InstanceSettings::new(instance, 1, vm.has_agent(), host)?;
        let metadata = vm.dir.read_metadata(self.registry.record_key())?;
        Ok(InstanceSettings { metadata, ..settings })
    }

    /// Opens a VM's store, if it has one. `store` takes the place of its settings.
    pub(super) async fn reopen_store(
        &self,
        source: &mut VmSource,
        store: Option<StoreConfig>,
    ) -> Result<Option<Store>> {
        let Some(config) = &mut source.store else { return Ok(None) };
        if let Some(store) = store {
            *config = store;
        }
        Ok(Some(self.stores.open(config).await?))
    }
}
