//! The second half of a start: from running vCPUs to a VM that can take a request.

use std::net::Ipv4Addr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, UNIX_EPOCH};

use mvm_agent::protocol::{Identity, Probe, Request, Step};
use mvm_wire::{Channel, FailureKind, Refusal};
use regex::bytes::Regex;
use tokio::time::{Instant, sleep, timeout};

use super::instance::{InstanceSettings, PendingConnections};
use crate::error::{Error, Result};
use crate::guest::{AGENT_REVISION_2, Agent};
use crate::network::{self, ports};
use crate::record::Record;
use crate::vm::{Readiness, Vm, VmView};
use crate::vmm::VmmProcess;

/// The shortest and the longest time between two trims, which give the host back the memory that a
/// booting kernel has only zeroed. The longest bounds what a large VM holds on the way.
const MIN_TRIM_INTERVAL: Duration = Duration::from_millis(100);
const MAX_TRIM_INTERVAL: Duration = Duration::from_secs(1);

/// What a booted guest is told, and how it shows that it is ready. For a clone, all of it is empty.
#[derive(Default)]
pub(super) struct Startup {
    /// `Request::Boot` or `Request::BootAgain`.
    pub boot: Option<Request>,
    /// Whether the image's command is started now, and not later by `attach`.
    pub starts_command: bool,
    pub check: Option<ReadyCheck>,
}

pub(super) enum ReadyCheck {
    /// A line in the log, from this offset on.
    Line(Regex, u64),
    /// A port, or a command that the agent runs.
    Probe(Probe),
}

impl Startup {
    /// The readiness of a VM whose vCPUs have just begun to run with this record.
    pub fn first_stage(&self, record: &Record) -> Readiness {
        if self.boot.is_some() {
            Readiness::Booting
        } else if record.is_starting || self.check.is_some() {
            Readiness::Starting
        } else {
            Readiness::Ready
        }
    }
}

/// Takes `vm` from its first stage to `Readiness::Ready`, within its ready timeout. `view` is the VM as
/// it was started. On failure the caller must stop the VM.
pub(super) async fn make_ready(
    vm: &Vm,
    view: &VmView,
    settings: &InstanceSettings,
    pending: PendingConnections,
    startup: Startup,
) -> Result<()> {
    let mut waiting_for = "its agent did not answer".to_owned();
    let hook_began = Arc::new(AtomicBool::new(false));
    // The `post-restore` hook has a limit of its own, which is added only once the hook runs.
    let expiry = async {
        sleep(settings.ready_timeout).await;
        let extra =
            if hook_began.load(Ordering::Relaxed) { settings.hook_timeout } else { Duration::ZERO };
        sleep(extra).await;
        settings.ready_timeout + extra
    };
    let steps =
        run_steps(vm, view, settings, (pending, startup), hook_began.clone(), &mut waiting_for);
    let result = tokio::select! {
        result = steps => Ok(result),
        waited = expiry => Err(waited),
    };
    let cause = match result {
        Ok(Ok(())) => return Ok(()),
        Ok(Err(Error::VmEnded { reason, .. })) => {
            let kind = view.exit().and_then(|exit| exit.outcome.err());
            Refusal::new(kind.unwrap_or(FailureKind::Unspecified), reason)
        }
        Ok(Err(Error::Guest(message))) => return Err(Error::start(FailureKind::Input, message)),
        Ok(Err(other)) => return Err(other),
        Err(waited) => {
            let waited = humantime::format_duration(waited);
            Refusal::new(FailureKind::Input, format!("{waiting_for} in {waited}"))
        }
    };
    Err(Error::NotReady { cause, console: view.console().last_lines().await })
}

/// At each moment, `waiting_for` has the message that a timeout would need.
async fn run_steps(
    vm: &Vm,
    view: &VmView,
    settings: &InstanceSettings,
    (pending, startup): (PendingConnections, Startup),
    hook_began: Arc<AtomicBool>,
    waiting_for: &mut String,
) -> Result<()> {
    let vmm = view.vmm()?;
    let agent = Agent::new(vmm.clone());
    if let Some(boot) = startup.boot {
        // A new start after a power cut needs every disk, also those that the guest never flushes.
        let flush = vmm.call("sync the disks of", |vmm| vmm.flush_disks());
        let (booted, flushed) = tokio::join!(boot_and_trim(vmm, &agent, boot), flush);
        booted.and(flushed)?;
        vm.set_readiness(Readiness::Starting).await?;
    }
    let mut agent_revision = 0;
    if view.has_agent() {
        let identity = settings.identity(vm, view.name.to_string(), pending.network)?;
        let is_clone = view.record.source.is_clone();
        agent_revision = identify(&agent, identity, hook_began, is_clone).await?;
        ports::check_agent(&view.record.instance.ports, agent_revision)?;
        network::check_agent(&view.name, &view.record.instance, agent_revision)?;
        if !is_clone {
            // A boot's log is read, and its VM can be captured, long before it is ready.
            vm.edit_record(vmm, move |record| record.agent_revision = agent_revision).await?;
        }
    }
    if startup.starts_command {
        unless_exited(vmm, agent.call(&Request::Start).await)?;
    }
    match startup.check {
        Some(ReadyCheck::Line(pattern, offset)) => {
            *waiting_for = format!("no line matched {:?}", pattern.as_str());
            if !view.console().wait_for_line(&pattern, offset).await? {
                return Err(vmm.ended_error(vmm.ended().await));
            }
        }
        Some(ReadyCheck::Probe(Probe::Port(port))) if !view.has_agent() => {
            *waiting_for =
                format!("nothing listened on port {port} of the address that DHCP gives");
            let (servers, began) = (view.servers()?, Instant::now());
            while !servers.is_reachable(Ipv4Addr::LOCALHOST.into(), port).await? {
                back_off(began).await;
            }
        }
        Some(ReadyCheck::Probe(probe)) => wait_for_probe(&agent, probe, waiting_for).await?,
        None => {}
    }
    for (port, listener) in pending.listeners {
        unless_exited(vmm, ports::publish(vmm, view.has_agent(), port, listener).await)?;
    }
    if !view.record.source.is_clone() {
        // Nobody waits for this. If it fails, the VM's first capture does the same work.
        let vmm = vmm.clone();
        tokio::spawn(async move { vmm.call("examine", |vmm| vmm.survey_boot_memory()).await });
    }
    if view.has_agent() && view.record.source.is_clone() {
        // With `is_starting` cleared here, the next step need not write the record again.
        let edit = move |record: &mut Record| {
            (record.agent_revision, record.is_starting) = (agent_revision, false);
        };
        unless_exited(vmm, vm.edit_record(vmm, edit).await)?;
    }
    vm.set_readiness(Readiness::Ready).await
}

/// Thaws a woken guest, and publishes its ports. There is no time limit: the VM cannot go back to its
/// sleep, and shows as stalled if it waits for a page.
pub(super) async fn finish_wake(
    vm: &Vm,
    view: &VmView,
    settings: &InstanceSettings,
    PendingConnections { network, listeners }: PendingConnections,
) -> Result<()> {
    let (vmm, mut result) = (view.vmm()?, Ok(()));
    if view.has_agent() {
        let identify = async || {
            let identity = settings.identity(vm, view.name.to_string(), network.clone())?;
            let identity = Identity { is_wake: true, ..identity };
            identify(&Agent::new(vmm.clone()), identity, Arc::default(), true).await.map(drop)
        };
        result = identify().await;
        if matches!(result, Err(Error::Guest(_))) {
            // Its hook has failed. The agent does not run that twice, and so now lets the guest go on.
            let _ = identify().await;
        }
    }
    for (port, listener) in listeners {
        result = result.and(ports::publish(vmm, view.has_agent(), port, listener).await);
    }
    unless_exited(vmm, result)
}

/// Gives the guest its identity, and has its command's output recorded from then on. Returns the
/// agent's revision.
async fn identify(
    agent: &Agent,
    identity: Identity,
    hook_began: Arc<AtomicBool>,
    is_clone: bool,
) -> Result<u32> {
    let request = Request::Identify(Identity { records_output: true, ..identity });
    let connection = agent.connect(&request).await?;
    let revision = connection.run(move |agent| follow_identify(agent, &hook_began)).await?;
    if revision >= AGENT_REVISION_2 {
        // A clone's start does not wait for this. Its output waits in the socket meanwhile.
        let recording = tokio::spawn(connection.record_output());
        if !is_clone {
            recording.await?;
        }
    }
    Ok(revision)
}

/// Waits until the agent has mounted the root, and trims the guest's memory meanwhile.
///
/// With `init_on_free=1`, Linux zeroes all of its memory as it boots, which would make all of it
/// resident. The balloon would report those pages only seconds later, and a VM may have none.
async fn boot_and_trim(vmm: &VmmProcess, agent: &Agent, boot: Request) -> Result<()> {
    // A trim that fails costs only memory, and the boot shows whether the VM has ended.
    let trim = |is_booting: bool| vmm.call("trim", move |vmm| vmm.trim_boot_memory(is_booting));
    let (mut booting, began) = (pin!(boot_agent(agent, boot)), Instant::now());
    loop {
        let _ = trim(true).await;
        // A slow host must not spend its time on trims instead of the boot.
        let interval = (began.elapsed() / 16).clamp(MIN_TRIM_INTERVAL, MAX_TRIM_INTERVAL);
        if let Ok(booted) = timeout(interval, &mut booting).await {
            break booted?;
        }
    }
    let _ = trim(false).await;
    Ok(())
}

/// Sends the agent its boot request, again and again: the guest refuses connections until it listens.
async fn boot_agent(agent: &Agent, request: Request) -> Result<()> {
    let began = Instant::now();
    loop {
        match agent.connect(&request).await?.run_raw(Channel::answer).await {
            Err(mvm_wire::Error::Closed) => back_off(began).await,
            Err(cause) => return Err(agent.explain(cause).await),
            Ok(()) => return Ok(()),
        }
    }
}

/// Answers the agent's steps until it is done, and sets `hook_began` when its hook may be running.
/// Returns the agent's revision.
fn follow_identify(agent: &Channel, hook_began: &AtomicBool) -> Result<u32, mvm_wire::Error> {
    let mut revision = 0;
    loop {
        match agent.answer()? {
            Step::Revision(own) => revision = own,
            Step::WhatTime => {
                // An agent of revision 0 does not announce its hook, which follows the clock.
                hook_began.fetch_or(revision == 0, Ordering::Relaxed);
                agent.send(&UNIX_EPOCH.elapsed().unwrap_or_default())?;
            }
            Step::HookBegins => hook_began.store(true, Ordering::Relaxed),
            Step::Done => return Ok(revision),
        }
    }
}

async fn wait_for_probe(agent: &Agent, probe: Probe, waiting_for: &mut String) -> Result<()> {
    let what = match &probe {
        Probe::Port(port) => format!("nothing listened on port {port}"),
        Probe::Command(_) => "the ready command did not succeed".to_owned(),
    };
    waiting_for.clone_from(&what);
    let (request, began) = (Request::Probe(probe), Instant::now());
    loop {
        match agent.call(&request).await {
            Err(Error::Guest(cause)) if matches!(request, Request::Probe(Probe::Command(_))) => {
                *waiting_for = format!("{what} [{cause}]")
            }
            Err(Error::Guest(_)) => {}
            other => return other,
        }
        back_off(began).await;
    }
}

/// Sleeps between two tries. The delay grows with the time since `began`, so that
/// a quick guest is not kept waiting and a slow one is not slowed further.
async fn back_off(began: Instant) {
    sleep((began.elapsed() / 8).clamp(Duration::from_millis(2), Duration::from_millis(500))).await;
}

/// Turns the failure of a step into success if the guest's command has run to its end meanwhile. Such a
/// VM has started well, and its caller wants the exit status.
fn unless_exited(vmm: &VmmProcess, result: Result<()>) -> Result<()> {
    match result {
        Err(Error::VmEnded { .. }) if vmm.exit().is_some_and(|exit| exit.outcome.is_ok()) => Ok(()),
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use mvm_agent::protocol::VERSION;

    use super::*;

    #[test]
    fn a_hooks_time_is_granted_only_once_a_hook_may_be_running() {
        for (steps, is_granted) in [
            (&[Step::Revision(1), Step::WhatTime, Step::Done][..], false),
            (&[Step::Revision(1), Step::WhatTime, Step::HookBegins, Step::Done], true),
            (&[Step::WhatTime, Step::Done], true),
        ] {
            let ends = <[UnixStream; 2]>::from(UnixStream::pair().unwrap());
            let [host, agent] = ends.map(|end| Channel::new(end, VERSION));
            steps.iter().for_each(|step| agent.reply(step).unwrap());
            let hook_began = AtomicBool::new(false);
            follow_identify(&host, &hook_began).unwrap();
            assert_eq!(hook_began.into_inner(), is_granted, "{steps:?}");
        }
    }
}
