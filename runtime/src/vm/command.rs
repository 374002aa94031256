//! The commands that a VM's handle sends to its owner task.

use std::time::SystemTime;

use mvm_api::UpdateVm;
use mvm_wire::Fd;
use tokio::sync::{mpsc, oneshot};

use super::{CaptureLock, Continuation, Machine, Readiness, VmView};
use crate::error::Result;
use crate::record::Record;
use crate::vmm::VmmProcess;

/// Where the owner sends the result of a command.
pub(crate) type Reply<T> = oneshot::Sender<Result<T>>;

/// What the owner can be asked to do. The methods of `Vm` describe each.
pub(super) enum Command {
    Pause(Reply<()>),
    Resume(Reply<()>),
    PauseForMemory(String),
    EndMemoryPause,
    StopUnlessReplaced(SystemTime, Reply<bool>),
    Update(Box<UpdateVm>, Reply<()>),
    BeginCapture(VmmProcess, Reply<CaptureLock>),
    EditRecord(VmmProcess, Box<dyn FnOnce(&mut Record) + Send>, Reply<()>),
    SetReadiness(Readiness, Reply<()>),
    Replace(Box<Machine>, Reply<()>),
    Release(Reply<Machine>),
    FallAsleep(Box<FallAsleep>, Reply<()>),
    Continue(Box<Continuation>, Reply<VmView>),
}

/// What the owner needs to finish a sleep.
pub(crate) struct FallAsleep {
    /// The VM's process, which has been saved and is still frozen.
    pub vmm: VmmProcess,
    /// Makes the record that of a sleeping VM.
    pub edit: Box<dyn FnOnce(&mut Record) + Send>,
    pub metadata: Vec<u8>,
    pub listeners: Vec<Fd>,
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
            | Self::FallAsleep(..)
            | Self::Continue(..)
            | Self::StopUnlessReplaced(..) => false,
        }
    }
}

/// Refuses new commands, and drops the others, so that their callers hear of the owner's end. Dropping
/// the queue would miss a command that is being sent just then, and its caller would wait for ever.
pub(super) async fn close_queue(mut commands: mpsc::Receiver<Box<Command>>) {
    commands.close();
    while commands.recv().await.is_some() {}
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_command_that_is_being_sent_as_the_queue_closes_is_dropped() {
        let ((sender, commands), (reply, mut answer)) = (mpsc::channel(1), oneshot::channel());
        // `send` has these two steps.
        let permit = sender.reserve().await.unwrap();
        let mut closing = pin!(close_queue(commands).fuse());
        (&mut closing).now_or_never();
        permit.send(Command::Pause(reply).into());
        closing.now_or_never();
        assert!(matches!(answer.try_recv(), Err(oneshot::error::TryRecvError::Closed)));
    }
}
