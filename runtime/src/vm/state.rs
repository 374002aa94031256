//! The states of a VM, and the view of them that its owner task publishes. `docs/design.md` draws
//! the transitions.

use std::sync::Arc;

use mvm_api::Name;
use mvm_store::StoreConfig;
use mvm_wire::ExitRecord;

use crate::error::{Error, Result};
use crate::guest::Console;
use crate::pager::SharedCounters;
use crate::record::Record;
use crate::vmm::{VmDir, VmmProcess};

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
    /// The process is gone. The VM keeps its name, its record and its logs until it is stopped.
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
            Self::Ended(_) => None,
        }
    }

    pub fn pause_reason(&self) -> Option<PauseReason> {
        match self {
            Self::Paused(_, reason) => Some(*reason),
            Self::Capturing(_, reason) => *reason,
            Self::Unknown(_) | Self::Running(_) | Self::Ended(_) => None,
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

    /// Why this view's process has ended, or `None` while it runs.
    pub fn exit(&self) -> Option<ExitRecord> {
        match &self.state {
            State::Ended(exit) => Some(exit.clone()),
            live => live.vmm()?.exit(),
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
        let reason = self.exit().map_or(super::STOPPED.to_owned(), |exit| exit.reason);
        Error::VmEnded { name: self.name.clone(), reason }
    }

    /// Why the VM is paused, as its folder tells it, for a pause that the owner does not know of.
    pub(super) fn recorded_pause_reason(&self) -> PauseReason {
        if self.dir.has_memory_pause_marker() {
            PauseReason::LowMemory
        } else {
            PauseReason::Requested
        }
    }

    pub fn console(&self) -> Console {
        match &self.state {
            State::Ended(exit) => Console::of_ended(self.name.clone(), self.dir.clone(), exit),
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

    /// The label that `Launcher::make_standby` gave it, until it has been taken.
    pub fn standby_group(&self) -> Option<&Name> {
        self.record.standby_group.as_ref()
    }

    /// The label that its `Claim` gave it.
    pub fn managed_by(&self) -> Option<&Name> {
        self.record.managed_by.as_ref()
    }
}
