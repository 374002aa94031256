//! From running vCPUs to a VM that can take a request.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, UNIX_EPOCH};

use mvm_agent::protocol::{Boot, Probe, Request, Step};
use mvm_store::Name;
use mvm_wire::Channel;
use regex::bytes::Regex;
use tokio::time::{Instant, sleep, timeout};

use super::instance::{Pending, Settings};
use crate::error::{Error, Result};
use crate::vm::Vm;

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
    // A clone's time is for its agent, and its hook has a limit of its own.
    let hook = if startup.boot.is_none() { settings.hook_timeout } else { Duration::ZERO };
    let steps = timeout(
        settings.ready_timeout + hook,
        steps(vm, settings, pending, startup, &mut obstacle),
    );
    let result = tokio::select! {
        result = steps => result,
        () = abandoned => Ok(Err(Error::Launch("its caller has gone".to_owned()))),
    };
    let why = match result {
        Ok(Ok(())) => return Ok(()),
        Ok(Err(Error::VmEnded { reason, .. })) => Ok(reason),
        Ok(Err(Error::Guest(words))) => Err(Error::Launch(words)),
        Ok(Err(other)) => Err(other),
        Err(_) => {
            Ok(format!("{obstacle} in {}", humantime::format_duration(settings.ready_timeout)))
        }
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
    obstacle: &mut String,
) -> Result<()> {
    if let Some(boot) = startup.boot {
        boot_agent(vm, boot).await?;
        vm.is_booting.store(false, Ordering::Relaxed);
    }
    if vm.has_agent() {
        let identity = settings.identity(
            startup.host_name.as_ref().unwrap_or(&vm.name).to_string(),
            pending.network,
        )?;
        let told = vm.link(&Request::Identify(identity)).await?.talk(tell_time).await;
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

fn tell_time(agent: &Channel) -> Result<(), mvm_wire::Error> {
    while let Step::WhatTime = agent.answer()? {
        agent.send(&UNIX_EPOCH.elapsed().unwrap_or_default())?;
    }
    Ok(())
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
