//! Sends a VM's command a signal, or ends it. The VM keeps its name and its files.

use std::time::Duration;

use mvm_agent::protocol::Request;
use mvm_api::{EventAction, KillVm, RestartVm, StartVm};
use mvm_store::Store;
use mvm_wire::ExitRecord;
use nix::sys::signal::Signal;
use tokio::time::timeout;

use super::Lifecycle;
use crate::error::{Error, Result};
use crate::guest::{AGENT_REVISION_2, Agent};
use crate::settings::optional_duration;
use crate::vm::{Readiness, Vm, VmView};
use crate::vmm::{Marker, VmmProcess};

const SIGKILL: u8 = Signal::SIGKILL as u8;
/// After these signals, as after SIGKILL, a restart policy leaves the VM ended.
const ASKS_TO_END: [u8; 3] = [Signal::SIGINT as u8, Signal::SIGQUIT as u8, Signal::SIGTERM as u8];
/// How long `restart` lets a command take to end, as in Docker.
const DEFAULT_GRACE: Duration = Duration::from_secs(10);
/// How long an agent may take to confirm a signal.
const REPLY_TIMEOUT: Duration = Duration::from_secs(20);
/// How long an agent may take to write out its guest's files, once the command has been killed.
const SYNC_TIMEOUT: Duration = Duration::from_secs(120);

impl Lifecycle {
    /// Sends the signal. After SIGKILL, or with a timeout, it returns once the VM has ended and its
    /// volumes are saved. A sleeping or paused VM runs again first, since only its guest can write out
    /// its files.
    pub async fn kill(&self, vm: &Vm, request: KillVm) -> Result<()> {
        let number = request.signal.as_deref().map(parse_signal).transpose()?;
        let grace = optional_duration("timeout_ms", request.timeout_ms)?;
        if grace.is_none() && number.is_some_and(|number| number != SIGKILL) {
            let (_, view) = vm.agent_and_view().await?;
            self.note_kill(&view, number);
            if number.is_some_and(|number| ASKS_TO_END.contains(&number)) {
                view.dir.set_marker(Marker::Killed, true);
            }
            return send(&view, number).await;
        }
        let view = vm.view();
        if view.exit().is_some() && !view.record.restarts_by_policy() {
            return Err(view.ended_error());
        }
        self.note_kill(&view, number.or(grace.is_none().then_some(SIGKILL)));
        self.end(vm, grace.map(|grace| (number, grace))).await
    }

    /// `None` is the image's stop signal.
    fn note_kill(&self, vm: &VmView, number: Option<u8>) {
        let details = Vec::from_iter(number.map(|number| ("signal", number.to_string())));
        self.launcher.registry.events().emit_vm(EventAction::Kill, vm, &details);
    }

    /// Ends the VM's command in good order if it runs, and starts it again.
    pub async fn restart(&self, vm: &Vm, request: RestartVm, caller: Option<&Store>) -> Result<()> {
        let number = request.signal.as_deref().map(parse_signal).transpose()?;
        let grace = optional_duration("timeout_ms", request.timeout_ms)?.unwrap_or(DEFAULT_GRACE);
        // A VM that cannot start again must not be ended.
        self.launcher.check_bootable(&vm.view(), request.kernel.clone()).await?;
        self.end(vm, Some((number, grace))).await?;
        self.start(vm, StartVm { kernel: request.kernel }, caller).await?;
        self.launcher.registry.events().emit_vm(EventAction::Restart, &vm.view(), &[]);
        Ok(())
    }

    /// `grace` is a signal to try first, where `None` is the image's stop signal, and how long to wait.
    async fn end(&self, vm: &Vm, grace: Option<(Option<u8>, Duration)>) -> Result<()> {
        let view = loop {
            // A VM that is still starting is killed without the transition lock, which its start may hold
            // for ever.
            let view = vm.view();
            if view.readiness != Readiness::Ready && view.has_process() {
                end_process(vm, &view, grace).await;
                break view;
            }
            let view = vm.awake().await?;
            let _no_sleep = vm.exclude_transitions().await;
            if view.dir.is_same_as(&vm.view().dir) && !vm.view().is_asleep() {
                end_process(vm, &view, grace).await;
                break view;
            }
        };
        self.launcher.volumes.release_unused_among(view.record.source.claims()).await
    }
}

fn parse_signal(text: &str) -> Result<u8> {
    let unknown = || Error::Invalid(format!("{text:?} is no signal; write it like TERM or 15"));
    mvm_agent::signals::parse(text).ok_or_else(unknown)
}

/// Ends the command, and lets the agent write out the guest's files if it can.
pub(super) async fn end_process(vm: &Vm, view: &VmView, grace: Option<(Option<u8>, Duration)>) {
    view.dir.set_marker(Marker::Killed, true);
    let Some(vmm) = view.state.vmm().filter(|vmm| vmm.exit().is_none()) else { return };
    if view.record.agent_revision >= AGENT_REVISION_2 {
        if view.state.pause_reason().is_some() {
            let _ = timeout(REPLY_TIMEOUT, vm.resume()).await;
        }
        for (number, limit) in grace.into_iter().chain([(Some(SIGKILL), SYNC_TIMEOUT)]) {
            if send(view, number).await.is_ok() && timeout(limit, vmm.ended()).await.is_ok() {
                return;
            }
        }
    }
    cut_power(vmm).await;
}

/// Ends a VM whose guest cannot be asked. What the guest has not synced is lost.
pub(super) async fn cut_power(vmm: &VmmProcess) {
    vmm.dir().note_exit(&ExitRecord::exited(128 + SIGKILL, "it was killed"));
    vmm.process().kill().await;
}

/// Has the agent send its command a signal. `None` is the image's stop signal.
pub(super) async fn send(view: &VmView, number: Option<u8>) -> Result<()> {
    let (vmm, name) = (view.vmm()?, view.name.clone());
    if !view.has_agent() {
        return Err(Error::NoAgent(name));
    } else if view.record.agent_revision < AGENT_REVISION_2 {
        return Err(Error::OldGuest { name, lacks: "take a signal other than SIGKILL" });
    }
    match timeout(REPLY_TIMEOUT, Agent::new(vmm.clone()).call(&Request::Signal(number))).await {
        // The signal has had its effect before its confirmation came.
        Ok(Err(Error::VmEnded { .. })) if view.exit().is_some_and(|it| it.outcome.is_ok()) => {
            Ok(())
        }
        Ok(result) => result,
        Err(_) => Err(Error::NoAnswer("its agent is silent".to_owned())),
    }
}
