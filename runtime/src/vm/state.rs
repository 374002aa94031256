//! The states of a VM, and the view of them that its owner task publishes. `docs/design.md` draws
//! the transitions.

use std::sync::Arc;

use mvm_api::Name;
use mvm_store::StoreConfig;
use mvm_wire::{ExitRecord, Fd};

use super::ASLEEP;
use crate::error::{Error, Result};
use crate::guest::{Agent, Console, GuestServers};
use crate::pager::SharedCounters;
use crate::record::Record;
use crate::vmm::{Marker, VmDir, VmmProcess};

/// What a VM's process is doing. Only the states that have a process hold one.
#[derive(Clone)]
pub(crate) enum State {
    /// The VMM has not said yet whether it is paused. That is so after an adoption, and after a pause or
    /// a resume has failed, since the VMM may still have carried that out.
    Unknown(VmmProcess),
    Running(VmmProcess),
    Paused(VmmProcess, PauseReason),
    /// A snapshot or a fork has the VMM to itself. Afterwards the VM is paused again if it was before.
    Capturing(VmmProcess, Option<PauseReason>),
    /// The machine is saved, and has no process. The daemon holds the listeners of its ports.
    Asleep(Arc<[Fd]>),
    /// The process is gone. The VM keeps its name, its files and its logs until it is stopped.
    Ended(ExitRecord),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PauseReason {
    /// A caller has asked for the pause, and only a caller ends it.
    Requested,
    /// The host is short of memory. The memory guard resumes the VM when that has passed.
    LowMemory,
}

/// How far the start of a VM has come. It only moves forward, and is independent of the [`State`],
/// since a VM can be paused or end at any stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Readiness {
    /// The kernel is booting, and the agent has not mounted the root yet.
    Booting,
    /// The guest is being given its identity, or its ready check has not passed yet.
    Starting,
    Ready,
}

impl State {
    pub fn vmm(&self) -> Option<&VmmProcess> {
        match self {
            Self::Unknown(vmm)
            | Self::Running(vmm)
            | Self::Paused(vmm, _)
            | Self::Capturing(vmm, _) => Some(vmm),
            Self::Asleep(_) | Self::Ended(_) => None,
        }
    }

    pub fn pause_reason(&self) -> Option<PauseReason> {
        match self {
            Self::Paused(_, reason) => Some(*reason),
            Self::Capturing(_, reason) => *reason,
            Self::Unknown(_) | Self::Running(_) | Self::Asleep(_) | Self::Ended(_) => None,
        }
    }
}

/// A VM as it was at one moment. Its process, record and folder always belong together, even if the
/// VM has been rolled back or stopped since.
#[derive(Clone)]
pub struct VmView {
    pub(crate) name: Name,
    pub(crate) state: State,
    pub(crate) readiness: Readiness,
    pub(crate) record: Arc<Record>,
    pub(crate) dir: Arc<VmDir>,
    pub(crate) counters: SharedCounters,
}

impl VmView {
    /// The VM's process, or `Error::VmEnded`.
    pub(crate) fn vmm(&self) -> Result<&VmmProcess> {
        self.state.vmm().ok_or_else(|| self.ended_error())
    }

    /// Whether the VM is asleep in this view, or this view's process has since ended for a sleep.
    pub fn is_asleep(&self) -> bool {
        matches!(self.state, State::Asleep(_))
            || self.state.vmm().and_then(VmmProcess::exit).is_some_and(|it| it.reason == ASLEEP)
    }

    /// Whether it has a process that has not ended.
    pub fn has_process(&self) -> bool {
        self.state.vmm().is_some_and(|vmm| vmm.exit().is_none())
    }

    pub(crate) fn is_ready_and_running(&self) -> bool {
        matches!((&self.state, self.readiness), (State::Running(_), Readiness::Ready))
    }

    /// Why this view's process has ended, or `None` while it runs or the VM is asleep.
    pub fn exit(&self) -> Option<ExitRecord> {
        match &self.state {
            State::Ended(exit) => Some(exit.clone()),
            live => live.vmm()?.exit().filter(|exit| exit.reason != ASLEEP),
        }
    }

    /// Waits until this view's process has ended.
    pub async fn ended(&self) {
        if let Some(vmm) = self.state.vmm() {
            vmm.ended().await;
        }
    }

    /// The error for an operation that finds this view's process gone, or in other hands.
    pub(crate) fn ended_error(&self) -> Error {
        if self.is_asleep() {
            return Error::Asleep(self.name.clone());
        }
        let reason = self.exit().map_or(super::STOPPED.to_owned(), |exit| exit.reason);
        Error::VmEnded { name: self.name.clone(), reason }
    }

    /// Why the VM is paused, as its folder tells it, for a pause that the owner does not know of.
    pub(super) fn recorded_pause_reason(&self) -> PauseReason {
        if self.dir.has_marker(Marker::MemoryPause) {
            PauseReason::LowMemory
        } else {
            PauseReason::Requested
        }
    }

    pub fn console(&self) -> Console {
        match &self.state {
            State::Ended(exit) => Console::of_ended(self.name.clone(), self.dir.clone(), exit),
            State::Asleep(_) => {
                Console::of_ended(self.name.clone(), self.dir.clone(), &ExitRecord::failure(ASLEEP))
            }
            State::Unknown(vmm)
            | State::Running(vmm)
            | State::Paused(vmm, _)
            | State::Capturing(vmm, _) => Console::of(vmm),
        }
    }

    /// Whether it runs an image, and so has an agent.
    pub fn has_agent(&self) -> bool {
        self.record.source.layout.has_agent
    }

    /// The store that its pages come from. A VM without one does not need the page handler.
    pub fn store(&self) -> Option<&StoreConfig> {
        self.record.source.store.as_ref()
    }

    pub(crate) fn agent(&self) -> Result<Agent> {
        Ok(Agent::new(self.vmm()?.clone()))
    }

    pub(crate) fn servers(&self) -> Result<GuestServers> {
        Ok(GuestServers::new(self.vmm()?.clone(), self.has_agent()))
    }

    /// Its servers, without the checks of `Vm::servers`. It fails if the VM has been rolled back since
    /// `earlier`.
    pub fn servers_since(&self, earlier: &Self) -> Result<GuestServers> {
        if self.record.created != earlier.record.created {
            return Err(Error::VmEnded {
                name: self.name.clone(),
                reason: super::REPLACED.to_owned(),
            });
        }
        self.servers()
    }

    /// Whether it has a process that needs the page handler.
    pub fn is_paged(&self) -> bool {
        self.store().is_some() && self.state.vmm().is_some()
    }

    /// The label that `Launcher::make_standby` gave it, until it has been taken.
    pub fn standby_group(&self) -> Option<&Name> {
        self.record.standby_group.as_ref()
    }

    /// The label that its `StandbyRequest` gave it.
    pub fn managed_by(&self) -> Option<&Name> {
        self.record.managed_by.as_ref()
    }
}
