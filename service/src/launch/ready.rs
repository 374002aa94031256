//! From running vCPUs to a VM that can take a request.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, UNIX_EPOCH};

use mvm_agent::protocol::{Boot, Probe, Request, Step};
use mvm_store::Name;
use mvm_wire::Channel;
use regex::bytes::Regex;
use tokio::time::{Instant, sleep, timeout};

use super::instance::{Pending, Settings};
use crate::error::{Error, Result};
use crate::vm::Vm;

/// The least time between two returns to the host of memory that a booting kernel has only zeroed.
const MIN_TRIM_INTERVAL: Duration = Duration::from_millis(100);
/// The longest such time, which bounds what a large VM holds on the way.
const MAX_TRIM_INTERVAL: Duration = Duration::from_secs(1);

/// What a guest that has booted is told, and how it shows that it is ready. A clone needs none.
#[derive(Default)]
pub(super) struct Startup {
    pub boot: Option<Boot>,
    pub starts_command: bool,
    pub check: Option<Check>,
    /// If it is not the name that the VM has for now.
    pub host_name: Option<Name>,
}

pub(super) enum Check {
    Line(Regex),
    Probe(Probe),
}

/// On failure, and if `abandoned` comes first, the VM is removed.
pub(super) async fn finish(
    vm: &Arc<Vm>,
    settings: &Settings,
    (pending, startup): (Pending, Startup),
    abandoned: impl Future<Output = ()>,
) -> Result<()> {
    super::outbound::supervise(vm);
    let mut obstacle = "its agent did not answer".to_owned();
    let hook_began = Arc::new(AtomicBool::new(false));
    // The `post-restore` hook has a limit of its own, which is added only once the hook runs.
    let expiry = async {
        sleep(settings.ready_timeout).await;
        let extra =
            if hook_began.load(Ordering::Relaxed) { settings.hook_timeout } else { Duration::ZERO };
        sleep(extra).await;
        settings.ready_timeout + extra
    };
    let result = tokio::select! {
        result = steps(vm, settings, pending, startup, hook_began.clone(), &mut obstacle) => Ok(result),
        waited = expiry => Err(waited),
        () = abandoned => Ok(Err(Error::Launch("its caller has gone".to_owned()))),
    };
    let why = match result {
        Ok(Ok(())) => return Ok(()),
        Ok(Err(Error::VmEnded { reason, .. })) => Ok(reason),
        Ok(Err(Error::Guest(words))) => Err(Error::Launch(words)),
        Ok(Err(other)) => Err(other),
        Err(waited) => Ok(format!("{obstacle} in {}", humantime::format_duration(waited))),
    };
    let console = vm.last_lines().await.unwrap_or_default();
    vm.stop().await;
    Err(Error::NotReady { why: why?, console })
}

/// `obstacle` says at each moment what is being waited for.
async fn steps(
    vm: &Arc<Vm>,
    settings: &Settings,
    pending: Pending,
    startup: Startup,
    hook_began: Arc<AtomicBool>,
    obstacle: &mut String,
) -> Result<()> {
    if let Some(boot) = startup.boot {
        boot_and_trim(vm, boot).await?;
        vm.is_booting.store(false, Ordering::Relaxed);
    }
    if vm.has_agent() {
        let identity = settings.identity(
            startup.host_name.as_ref().unwrap_or(&vm.name).to_string(),
            pending.network,
        )?;
        let link = vm.link(&Request::Identify(identity)).await?;
        let told = link.talk(move |agent| follow_identify(agent, &hook_began)).await;
        vm.heard(told).await?;
    }
    if startup.starts_command {
        unless_exited(vm, vm.tell(&Request::Start).await).await?;
    }
    match startup.check {
        Some(Check::Line(pattern)) => {
            *obstacle = format!("no line matched {:?}", pattern.as_str());
            if !vm.wait_for_line(&pattern).await? {
                return Err(Error::VmEnded {
                    name: vm.name.clone(),
                    reason: vm.ended().await.reason,
                });
            }
        }
        Some(Check::Probe(probe)) => wait_for_probe(vm, probe, obstacle).await?,
        None => {}
    }
    for (port, listener) in pending.listeners {
        unless_exited(vm, super::ports::publish(vm, port, listener).await).await?;
    }
    if vm.record().is_starting { vm.update(|record| record.is_starting = false) } else { Ok(()) }
}

/// With `init_on_free=1`, Linux zeroes all of its memory as it boots, which would make all of it
/// resident. The balloon would report those pages only seconds later, and a VM may have none.
async fn boot_and_trim(vm: &Vm, boot: Boot) -> Result<()> {
    // A trim that fails costs only memory, and the boot shows whether the VM has ended.
    let trim = |is_booting: bool| vm.call("trim", move |vmm| vmm.trim_boot_memory(is_booting));
    let (mut booting, began) = (pin!(boot_agent(vm, boot)), Instant::now());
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

/// The guest refuses connections until the agent listens.
async fn boot_agent(vm: &Vm, boot: Boot) -> Result<()> {
    let (request, began) = (Request::Boot(boot), Instant::now());
    loop {
        match vm.link(&request).await?.talk(Channel::answer).await {
            Err(mvm_wire::Error::Closed) => pause_since(began).await,
            answer => return vm.heard(answer).await,
        }
    }
}

/// Answers the agent's steps until it is done, and sets `hook_began` when its hook may be running.
fn follow_identify(agent: &Channel, hook_began: &AtomicBool) -> Result<(), mvm_wire::Error> {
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
            Step::Done => return Ok(()),
        }
    }
}

async fn wait_for_probe(vm: &Vm, probe: Probe, obstacle: &mut String) -> Result<()> {
    let what = match &probe {
        Probe::Port(port) => format!("nothing listened on port {port}"),
        Probe::Command(_) => "the ready command did not succeed".to_owned(),
    };
    obstacle.clone_from(&what);
    let (request, began) = (Request::Probe(probe), Instant::now());
    loop {
        match vm.tell(&request).await {
            Err(Error::Guest(cause)) if matches!(request, Request::Probe(Probe::Command(_))) => {
                *obstacle = format!("{what} [{cause}]")
            }
            Err(Error::Guest(_)) => {}
            other => return other,
        }
        pause_since(began).await;
    }
}

/// Short at first, so that a quick guest is not kept waiting and a slow one is not slowed further.
async fn pause_since(began: Instant) {
    sleep((began.elapsed() / 8).clamp(Duration::from_millis(2), Duration::from_millis(500))).await;
}

/// A command that has run to its end so soon has started well enough.
async fn unless_exited(vm: &Vm, result: Result<()>) -> Result<()> {
    match result {
        Err(Error::VmEnded { .. }) if vm.ended().await.status.is_some() => Ok(()),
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
