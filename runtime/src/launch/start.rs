//! The one path that every start takes: a boot, a restore, a rollback, a fork and a take.
//!
//! 1. A machine is loaded into a VMM, or a standby VM's machine is resumed.
//! 2. An owner task takes it over, and the VM is listed.
//! 3. The guest gets its identity, passes its ready check, and has its ports published.
//! 4. For a rollback, the machine moves on to the VM whose place it takes.
//! 5. The start is reported, and the guest may ask for its own snapshots and forks.

use std::future::pending;

use futures::future::{BoxFuture, join_all};
use futures::{FutureExt, StreamExt, stream};
use mvm_api::{EventAction, Name, Restored};
use mvm_vmm::Links;
use mvm_wire::FailureKind;

use super::Launcher;
use super::instance::{InstanceSettings, PendingConnections};
use super::load::{MachineTemplate, resume_standby};
use super::ready::{self, Startup};
use crate::error::{Error, Result};
use crate::observer::StartKind;
use crate::stopwatch::Stopwatch;
use crate::vm::{Machine, PauseReason, Place, Readiness, Reservation, State, Vm, spawn_owner};

/// How many VMs of one request are started at once.
const PARALLEL_STARTS: usize = 8;

/// A future that ends when a start is no longer wanted. The start then fails, and cleans up.
pub type Cancelled<'a> = BoxFuture<'a, ()>;

/// A VM that is ready, and the API's account of its start.
pub struct Started {
    pub vm: Vm,
    pub reply: Restored,
}

/// What one VM is started from.
pub(super) enum MachineSource<'a> {
    Template(&'a MachineTemplate),
    /// Like `Template`, but the vCPUs do not run, so the start ends after its second step.
    PausedTemplate(&'a MachineTemplate),
    /// A standby VM, with the connections that have been opened for its new life.
    Standby(Vm, Box<(Links, PendingConnections)>),
}

/// The start of one VM.
pub(super) struct Start<'a> {
    pub source: MachineSource<'a>,
    pub place: Reservation,
    /// For a rollback: the VM that gets the machine once it is ready. Until then, `place` is unnamed.
    pub replaces: Option<Vm>,
    pub startup: Startup,
    pub cancelled: Cancelled<'a>,
}

impl<'a> Start<'a> {
    /// The start of a clone, which nobody cancels.
    pub fn new(source: MachineSource<'a>, place: Reservation) -> Self {
        Self {
            source,
            place,
            replaces: None,
            startup: Startup::default(),
            cancelled: pending().boxed(),
        }
    }
}

impl Launcher {
    /// Reserves the name that was asked for, or else `stem` with a random ending. With a `count`, it
    /// reserves so many, and a name that was asked for gets a number.
    pub(super) fn reserve_names(
        &self,
        name: Option<&Name>,
        count: Option<u32>,
        stem: &str,
    ) -> Result<Vec<Reservation>> {
        let reserve = |number: u32| match (name, count) {
            (Some(name), None) => self.registry.reserve(Place::Named(name.clone())),
            (Some(name), Some(_)) => {
                self.registry.reserve(Place::Named(format!("{name}-{number}").parse()?))
            }
            (None, _) => self.registry.reserve_generated(stem),
        };
        (1..=count.unwrap_or(1)).map(reserve).collect()
    }

    /// Starts a clone of `template` at each place, or at none.
    pub(super) async fn start_clones(
        &self,
        kind: StartKind,
        template: &MachineTemplate,
        places: Vec<Reservation>,
        settings: &InstanceSettings,
        watch: Stopwatch,
    ) -> Result<Vec<Restored>> {
        let start = |place| Start::new(MachineSource::Template(template), place);
        let started =
            self.start_all(kind, places.into_iter().map(start).collect(), settings, watch);
        Ok(started.await?.into_iter().map(|started| started.reply).collect())
    }

    /// Starts one VM that users see.
    pub(super) async fn start_one(
        &self,
        kind: StartKind,
        start: Start<'_>,
        settings: &InstanceSettings,
        watch: Stopwatch,
    ) -> Result<Started> {
        Ok(self.start_all(kind, vec![start], settings, watch).await?.remove(0))
    }

    /// Starts VMs that users see: all of them, or none.
    async fn start_all(
        &self,
        kind: StartKind,
        starts: Vec<Start<'_>>,
        settings: &InstanceSettings,
        watch: Stopwatch,
    ) -> Result<Vec<Started>> {
        let starts: Vec<_> =
            starts.into_iter().map(|start| self.start(start, settings, watch.clone())).collect();
        let results: Vec<Result<Started>> =
            stream::iter(starts).buffered(PARALLEL_STARTS).collect().await;
        if results.iter().any(Result::is_err) {
            let stops: Vec<_> = results.iter().flatten().map(|started| started.vm.stop()).collect();
            join_all(stops).await;
        } else {
            for Started { vm, reply } in results.iter().flatten() {
                self.observer.vm_started(kind, reply);
                self.listen_for_guest_actions(vm);
            }
        }
        results.into_iter().collect()
    }

    /// Has a named VM's own requests for snapshots and forks served, if it is allowed any.
    pub(crate) fn listen_for_guest_actions(&self, vm: &Vm) {
        let instance = &vm.view().record.instance;
        if instance.guest_snapshot.is_some() || instance.guest_forks.is_some() {
            // The receiver is gone only when the daemon exits.
            let _ = self.ready_vms.send(vm.clone());
        }
    }

    /// Does the first four steps for one VM. An unnamed VM needs no more.
    pub(super) async fn start(
        &self,
        start: Start<'_>,
        settings: &InstanceSettings,
        mut watch: Stopwatch,
    ) -> Result<Started> {
        let Start { source, place, replaces, startup, mut cancelled } = start;
        let is_paused = matches!(source, MachineSource::PausedTemplate(_));
        let (machine, pending) = tokio::select! {
            biased;
            loaded = self.obtain_machine(source, &place, settings, &mut watch) => loaded?,
            () = &mut cancelled => return Err(cancellation()),
        };
        let (restore_ms, pid) = (watch.total_ms(), machine.record.pid);
        let ports = machine.record.instance.ports.clone();

        // A replacement has the old VM's name from the start, since that becomes its host name.
        let name = replaces.as_ref().map_or(place.name(), Vm::name).clone();
        let readiness = startup.first_stage(&machine.record);
        let state = |vmm| match is_paused {
            true => State::Paused(vmm, PauseReason::Requested),
            false => State::Running(vmm),
        };
        let (view, cleanup) = machine.into_view(name.clone(), state, readiness);
        let mut vm = spawn_owner(place, view.clone())?;
        cleanup.disarm();

        if !is_paused && readiness != Readiness::Ready {
            let result = tokio::select! {
                result = ready::make_ready(&vm, &view, settings, pending, startup) => result,
                () = cancelled => Err(cancellation()),
            };
            if let Err(error) = result {
                vm.stop().await;
                return Err(error);
            }
        }
        watch.lap("identify");

        if let Some(old) = replaces {
            old.replace_machine(vm.release().await?).await?;
            vm = old;
            self.registry.events().emit_vm(EventAction::Rollback, &vm.view(), &[]);
        }
        let (ready_ms, phases) = (watch.total_ms(), watch.phases);
        Ok(Started { vm, reply: Restored { name, pid, ports, restore_ms, ready_ms, phases } })
    }

    async fn obtain_machine(
        &self,
        source: MachineSource<'_>,
        place: &Reservation,
        settings: &InstanceSettings,
        watch: &mut Stopwatch,
    ) -> Result<(Machine, PendingConnections)> {
        match source {
            MachineSource::Template(it) => self.load(it, place, settings, false, watch).await,
            MachineSource::PausedTemplate(it) => self.load(it, place, settings, true, watch).await,
            MachineSource::Standby(vm, connections) => {
                resume_standby(vm, *connections, place, settings, watch).await
            }
        }
    }
}

pub(super) fn cancellation() -> Error {
    Error::start(FailureKind::Input, "its caller has gone")
}
