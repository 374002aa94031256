//! The handle through which all other code reaches a VM's owner task.

use std::sync::Arc;

use mvm_agent::protocol::Request;
use mvm_api::{Name, UpdateVm};
use mvm_egress::Authority;
use mvm_vmm::Activity;
use tokio::sync::{mpsc, oneshot, watch};

use super::command::{Command, Reply};
use super::owner::network;
use super::transition_lock::Transitions;
use super::{CaptureLock, Continuation, FallAsleep, Machine, Readiness, State, VmView};
use crate::error::{Error, Result};
use crate::guest::{Agent, CheckedRequest, GuestServers};
use crate::record::Record;
use crate::vmm::VmmProcess;

/// A handle on one VM. It follows the VM through rollbacks, and never comes to mean a later VM that
/// has the same name. Once the VM has been stopped, its commands fail with `Error::VmEnded`.
#[derive(Clone)]
pub struct Vm {
    pub(super) name: Name,
    /// They are boxed, since the channel allocates 32 slots at once, even for a VM that sleeps.
    pub(super) commands: mpsc::Sender<Box<Command>>,
    /// Set once, by whoever first asks for the VM's end. A stop is no command in the queue, because it
    /// must not wait behind a call to a VMM that hangs.
    pub(super) is_stopping: watch::Sender<bool>,
    pub(super) views: watch::Receiver<VmView>,
    pub(super) transitions: Arc<Transitions>,
    pub(super) authority: Arc<Authority>,
}

impl Vm {
    pub fn name(&self) -> &Name {
        &self.name
    }

    /// The VM as its owner last published it. This does not wait for the owner.
    pub fn view(&self) -> VmView {
        self.views.borrow().clone()
    }

    /// Ends the VM, removes its files and frees its name, and returns when all that is done. Returns
    /// false if another caller, or the VM's time to live, had begun that already.
    pub async fn stop(&self) -> bool {
        let was_stopping = self.is_stopping.send_replace(true);
        self.commands.closed().await;
        !was_stopping
    }

    /// Like `stop`, but does nothing if the VM has been rolled back since `view`. Use it for a stop that
    /// is meant for the VM as the caller started it.
    pub async fn stop_unless_replaced(&self, view: &VmView) {
        let request = self.request(|reply| Command::StopUnlessReplaced(view.record.created, reply));
        if request.await.unwrap_or(true) {
            self.commands.closed().await;
        }
    }

    pub async fn pause(&self) -> Result<()> {
        self.request(Command::Pause).await
    }

    pub async fn resume(&self) -> Result<()> {
        self.request(Command::Resume).await
    }

    /// Changes the time to live, the rate limits, the balloon or the outbound rules. A request that is
    /// refused changes nothing.
    pub async fn update(&self, request: UpdateVm) -> Result<()> {
        let mut _no_transition = None;
        if let Some(outbound) = &request.outbound {
            // A wake, a new start or a rollback that is under way would go on with the old rules.
            _no_transition = Some(self.lock_for_transition().await);
            let view = self.view();
            let (_, rules) = network::updated(&view, outbound)?;
            if rules.has_secrets() && view.record.instance.secrets.is_empty() && view.has_process()
            {
                if view.state.pause_reason().is_some() {
                    return Err(Error::Paused(self.name.clone()));
                }
                view.agent()?.call(&Request::Trust(self.authority_certificate()?)).await?;
            }
        }
        self.request(|reply| Command::Update(Box::new(request), reply)).await
    }

    /// The certificate that the guest must trust if the VM has a secret.
    pub(crate) fn authority_certificate(&self) -> Result<String> {
        self.authority.certificate().map_err(Error::system("make the proxy's certificate"))
    }

    /// The guest's agent, if it can answer a user's request now. A sleeping VM is woken.
    pub async fn agent(&self) -> Result<Agent> {
        self.agent_and_view().await.map(|(agent, _)| agent)
    }

    /// Sends the guest one request. Returns what the guest printed, or the body of its response.
    pub async fn ask(&self, request: &CheckedRequest) -> Result<String> {
        let view = self.awake().await?;
        request.send(view.vmm()?, self.running()).await
    }

    /// Like `agent`, with the view that the agent belongs to.
    pub(crate) async fn agent_and_view(&self) -> Result<(Agent, VmView)> {
        if !self.view().has_agent() {
            return Err(Error::NoAgent(self.name.clone()));
        }
        let view = self.running().await?;
        Ok((view.agent()?, view))
    }

    /// The guest's TCP servers, if it can answer a user's request now. A sleeping VM is woken.
    pub async fn servers(&self) -> Result<GuestServers> {
        self.running().await?.servers()
    }

    async fn running(&self) -> Result<VmView> {
        let (name, view) = (self.name.clone(), self.awake().await?);
        let is_paused = match &view.state {
            State::Unknown(vmm) => vmm.activity().await? == Activity::Paused,
            known => known.pause_reason().is_some(),
        };
        if view.exit().is_some() {
            Err(view.ended_error())
        } else if is_paused {
            Err(Error::Paused(name))
        } else if view.readiness == Readiness::Booting {
            Err(Error::Booting(name))
        } else {
            Ok(view)
        }
    }

    /// Waits until `vmm` can be captured, and keeps it from being paused, resumed or captured
    /// by others until the lock is dropped. Fails if `vmm` is no longer this VM's process.
    pub(crate) async fn lock_for_capture(&self, vmm: &VmmProcess) -> Result<CaptureLock> {
        self.request(|reply| Command::BeginCapture(vmm.clone(), reply)).await
    }

    /// Changes the record, unless `vmm` is no longer this VM's process. The change holds for this
    /// daemon even if it cannot be written down for the next.
    pub(crate) async fn edit_record(
        &self,
        vmm: &VmmProcess,
        edit: impl FnOnce(&mut Record) + Send + 'static,
    ) -> Result<()> {
        self.request(|reply| Command::EditRecord(vmm.clone(), Box::new(edit), reply)).await
    }

    pub(crate) async fn set_readiness(&self, readiness: Readiness) -> Result<()> {
        self.request(|reply| Command::SetReadiness(readiness, reply)).await
    }

    /// Gives this VM another machine, and ends the one that it had. On failure `machine` is ended.
    pub(crate) async fn replace_machine(&self, machine: Machine) -> Result<()> {
        self.request(|reply| Command::Replace(Box::new(machine), reply)).await
    }

    /// Records that the VM is asleep, and ends its process. On failure the VM goes on.
    pub(crate) async fn fall_asleep(&self, sleep: FallAsleep) -> Result<()> {
        self.request(|reply| Command::FallAsleep(Box::new(sleep), reply)).await
    }

    /// Gives a VM without a process a new one, and lets that run. On failure the machine is ended, and
    /// the VM is as it was.
    pub(crate) async fn continue_with(&self, continuation: Continuation) -> Result<VmView> {
        self.request(|reply| Command::Continue(Box::new(continuation), reply)).await
    }

    /// Takes the machine out of this VM, for another VM to have. This VM is gone afterwards, whether
    /// or not that succeeds.
    pub(crate) async fn release(&self) -> Result<Machine> {
        let released = self.request(Command::Release).await;
        if released.is_err() {
            self.stop().await;
        }
        released
    }

    /// Pauses a running VM because of `shortage`, without waiting for the result.
    pub(crate) fn pause_for_memory(&self, shortage: String) {
        self.send_if_idle(Command::PauseForMemory(shortage));
    }

    /// Resumes the VM if `pause_for_memory` has paused it, without waiting for the result.
    pub(crate) fn end_memory_pause(&self) {
        self.send_if_idle(Command::EndMemoryPause);
    }

    /// Sends nothing while other commands are queued. The memory guard asks again within milliseconds,
    /// and would otherwise fill the queue.
    fn send_if_idle(&self, command: Command) {
        if self.commands.capacity() == self.commands.max_capacity() {
            let _ = self.commands.try_send(command.into());
        }
    }

    async fn request<T>(&self, command: impl FnOnce(Reply<T>) -> Command) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        // If the owner has ended, the command is dropped, and with it `reply`.
        let _ = self.commands.send(command(reply).into()).await;
        answer.await.unwrap_or_else(|_| Err(self.view().ended_error()))
    }
}
