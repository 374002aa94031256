//! How clients from beyond the host's loopback reach a guest, which must not take them for local.
//!
//! The address that the host listens on decides. So a connection to the guest never serves both kinds
//! of client, even if a service keeps it open for the next request.

use std::io;
use std::net::IpAddr;
use std::path::Path;

use mvm_agent::archive;
use mvm_agent::protocol::{Command, Exec, FORWARD_REMOTE, PORT, Probe, REMOTE_PORT, Request};
use mvm_agent::stream::{self, Frame, printable};
use mvm_wire::{Channel, Error as WireError};

use crate::error::{Error, Result};
use crate::vm::Vm;

/// Where the forwarder is put in a guest. `/dev` is in memory, and only root can write to it.
const FORWARDER: &str = "/dev/.mvm-agent";

/// The agent's vsock port for the clients of a listener on `address`.
pub(crate) fn agent_port(address: IpAddr) -> u32 {
    if address.to_canonical().is_loopback() { PORT } else { REMOTE_PORT }
}

/// Whether a client of a listener on `address` would reach a server on `port` of the guest. Call it
/// before the first such client: it also gets an older guest ready for remote clients.
///
/// The first release's agent lives on in its snapshots, and knows no [`REMOTE_PORT`]. Such a guest is
/// given today's agent as a second process, which serves only that port.
pub(crate) async fn is_reachable(vm: &Vm, address: IpAddr, port: u16) -> Result<bool> {
    let (agent_port, request) = (agent_port(address), Request::Probe(Probe::Port(port)));
    let probe = async || {
        Ok::<_, Error>(vm.link_on(agent_port, &request).await?.talk(Channel::answer::<()>).await)
    };
    let mut answer = probe().await?;
    if agent_port == REMOTE_PORT && matches!(answer, Err(WireError::Closed)) {
        install_forwarder(vm).await.map_err(|error| match error {
            Error::Guest(cause) => Error::Guest(format!(
                "the agent in the VM {} is too old to tell remote clients from local ones, and cannot \
                 be given a newer one ({cause}); listen on loopback, or boot the image again",
                vm.name
            )),
            other => other,
        })?;
        answer = probe().await?;
    }
    match answer {
        Err(WireError::Refused(_)) => Ok(false),
        other => vm.heard(other).await.map(|()| true),
    }
}

async fn install_forwarder(vm: &Vm) -> Result<()> {
    let own = std::env::current_exe().map_err(Error::system("find mvm's programs"))?;
    let program = own.with_file_name("mvm-agent");
    let copy = vm.link(&Request::CopyIn { path: FORWARDER.into(), name: None }).await?;
    vm.heard(copy.talk(move |agent| send_file(agent, &program)).await).await?;

    let command = Command {
        arguments: vec![FORWARDER.to_owned(), FORWARD_REMOTE.to_owned()],
        folder: Some("/".into()),
        user: Some("0:0".to_owned()),
        ..Command::default()
    };
    let exec = vm.link(&Request::Exec(Exec { command, terminal: None, timeout: None })).await?;
    vm.heard(exec.talk(await_success).await).await
}

fn send_file(agent: &Channel, path: &Path) -> Result<(), WireError> {
    let sent = archive::pack(path, stream::Writer(agent.stream(), Frame::Input))
        .and_then(|()| Frame::Input(Vec::new()).write_to(agent.stream()));
    match sent {
        // An agent that stops reading says why.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(WireError::Io(error)),
        _ => await_success(agent),
    }
}

/// Reads frames up to the last. A failure is given in the last words that the guest sent.
fn await_success(agent: &Channel) -> Result<(), WireError> {
    let mut words = String::new();
    loop {
        match Frame::read_from(agent.stream())? {
            Frame::Exit { status: 0, .. } => return Ok(()),
            Frame::Exit { status, message } => {
                return Err(WireError::Refused(format!("status {status}: {words}{message}")));
            }
            Frame::Error(bytes) if words.len() < 1000 => {
                words += &printable(&String::from_utf8_lossy(&bytes));
            }
            _ => {}
        }
    }
}
