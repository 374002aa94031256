//! The commands that a VM's handle sends to its owner task.

use std::sync::Arc;

use mvm_api::UpdateVm;
use tokio::sync::oneshot;

use super::{CaptureLock, Machine, Readiness};
use crate::error::Result;
use crate::record::Record;
use crate::vmm::{VmDir, VmmProcess};

/// Where the owner sends the result of a command.
pub(super) type Reply<T> = oneshot::Sender<Result<T>>;

/// What the owner can be asked to do. The methods of `Vm` describe each.
pub(super) enum Command {
    Pause(Reply<()>),
    Resume(Reply<()>),
    PauseForMemory(String),
    EndMemoryPause,
    StopUnlessReplaced(Arc<VmDir>, Reply<bool>),
    Update(UpdateVm, Reply<()>),
    BeginCapture(VmmProcess, Reply<CaptureLock>),
    EditRecord(VmmProcess, Box<dyn FnOnce(&mut Record) + Send>, Reply<()>),
    SetReadiness(Readiness, Reply<()>),
    Replace(Box<Machine>, Reply<()>),
    Release(Reply<Machine>),
}

impl Command {
    /// Whether it needs the vCPUs, which a capture may have stopped or resumed for itself.
    pub fn must_wait_for_capture(&self) -> bool {
        match self {
            Self::Pause(_)
            | Self::Resume(_)
            | Self::PauseForMemory(_)
            | Self::EndMemoryPause
            | Self::BeginCapture(..)
            | Self::Release(_) => true,
            Self::Update(..)
            | Self::EditRecord(..)
            | Self::SetReadiness(..)
            | Self::Replace(..)
            | Self::StopUnlessReplaced(..) => false,
        }
    }
}
