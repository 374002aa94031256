//! Follows the health that a guest's agent reports, so that `ps` never has to ask a guest.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use mvm_agent::protocol::{Health, Request, VERSION};
use mvm_api::{EventAction, VmHealth};
use mvm_wire::{Refusal, frame};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::sync::watch;
use tokio::time::sleep;

use super::Events;
use crate::guest::{AGENT_REVISION_2, Agent};
use crate::vm::{Readiness, VmView};
use crate::vmm::VmmProcess;

/// How long a clone is left to its first clients, and the delay after a broken connection.
const CONNECT_DELAY: Duration = Duration::from_secs(1);
/// Delay after each report, so that a guest cannot flood the events.
const REPORT_DELAY: Duration = Duration::from_millis(100);
/// The longest message that the agent may send.
const MAX_MESSAGE: u32 = 4096;

/// Keeps `vmm`'s health up to date, and emits an event at each change. It returns if the guest has no
/// health check, and must otherwise be dropped when the process ends.
pub(crate) async fn watch(
    vmm: VmmProcess,
    mut views: watch::Receiver<VmView>,
    events: Arc<Events>,
) {
    // An agent that has not mounted the root yet would refuse, as if its image had no check.
    let can_report = |vm: &VmView| {
        vm.readiness != Readiness::Booting && vm.record.agent_revision >= AGENT_REVISION_2
    };
    let Ok(is_clone) = views.wait_for(can_report).await.map(|vm| vm.record.source.is_clone())
    else {
        return;
    };
    if is_clone {
        sleep(CONNECT_DELAY).await;
    }
    let report = |health: VmHealth| {
        // As with Docker, the first state of every check is no event.
        if vmm.set_health(health) != Some(health) && health != VmHealth::Starting {
            let vm = views.borrow().clone();
            events.emit_vm(EventAction::HealthStatus, &vm, &[("health", health.to_string())]);
        }
    };
    while follow(&Agent::new(vmm.clone()), report).await.is_err() {
        sleep(CONNECT_DELAY).await;
    }
}

/// Passes on the reports of one connection. It succeeds only when the agent refuses to report.
async fn follow(agent: &Agent, report: impl Fn(VmHealth)) -> io::Result<()> {
    let connection = agent.connect(&Request::WatchHealth).await.map_err(io::Error::other)?;
    let stream = connection.stream().map_err(io::Error::other)?;
    stream.set_nonblocking(true)?;
    let mut stream = UnixStream::from_std(stream)?;
    while let Ok(health) = read_reply(&mut stream).await? {
        report(match health {
            Health::Starting => VmHealth::Starting,
            Health::Healthy => VmHealth::Healthy,
            Health::Unhealthy => VmHealth::Unhealthy,
        });
        sleep(REPORT_DELAY).await;
    }
    Ok(())
}

/// Reads one message. A `Channel` would block a thread for as long as the VM runs.
async fn read_reply(stream: &mut UnixStream) -> io::Result<Result<Health, Refusal>> {
    let (version, len) = (stream.read_u32_le().await?, stream.read_u32_le().await?);
    if len > MAX_MESSAGE {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut body = vec![0; len as usize];
    stream.read_exact(&mut body).await?;
    let message = [&version.to_le_bytes()[..], &len.to_le_bytes(), &body].concat();
    Ok(frame::read(VERSION, &message[..])?)
}
