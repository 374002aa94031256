//! Checks whether a guest's server can be reached by the clients of a listener on the host.
//!
//! A guest must not take clients from beyond the host's loopback for local ones, so they go through a
//! vsock port of their own. The listener's address decides which port is used. So one connection to
//! the guest never serves both kinds of client, even if it is kept open for the next request.

use std::io;
use std::net::IpAddr;
use std::path::Path;

use mvm_agent::archive;
use mvm_agent::protocol::{Command, Exec, FORWARD_REMOTE, Probe, REMOTE_PORT, Request};
use mvm_wire::stream::{self, Frame, printable};
use mvm_wire::{Channel, Error as WireError, FailureKind, Refusal};

use super::{Agent, agent_port};
use crate::error::{Error, Result};

/// Where the forwarder is put in a guest. `/dev` is in memory, and only root can write to it.
const FORWARDER: &str = "/dev/.mvm-agent";

impl Agent {
    /// Whether a client of a listener on `address` would reach a server on `port` of the guest. Call it
    /// before the first such client, since it also prepares an older guest for remote clients.
    ///
    /// The agent of 0.1.0 lives on in its snapshots, and does not listen on `REMOTE_PORT`. Such a guest
    /// is given today's agent as a second process, which serves only that port.
    pub(crate) async fn is_reachable(&self, address: IpAddr, port: u16) -> Result<bool> {
        let (agent_port, request) = (agent_port(address), Request::Probe(Probe::Port(port)));
        let probe = async || {
            let connection = self.connect_on(agent_port, &request).await?;
            Ok::<_, Error>(connection.run_raw(Channel::answer::<()>).await)
        };
        let mut answer = probe().await?;
        if agent_port == REMOTE_PORT && matches!(answer, Err(WireError::Closed)) {
            self.install_forwarder().await.map_err(|error| match error {
                Error::Guest(cause) => Error::Guest(format!(
                    "the agent in the VM {} is too old to tell remote clients from local ones, and cannot \
                     be given a newer one ({cause}); listen on loopback, or boot the image again",
                    self.vmm.name
                )),
                other => other,
            })?;
            answer = probe().await?;
        }
        match answer {
            Ok(()) => Ok(true),
            Err(WireError::Refused(_)) => Ok(false),
            Err(cause) => Err(self.explain(cause).await),
        }
    }

    async fn install_forwarder(&self) -> Result<()> {
        let own = std::env::current_exe().map_err(Error::system("find mvm's programs"))?;
        let program = own.with_file_name("mvm-agent");
        let copy = self.connect(&Request::CopyIn { path: FORWARDER.into(), name: None }).await?;
        copy.run(move |agent| send_file(agent, &program)).await?;

        let command = Command {
            arguments: vec![FORWARDER.to_owned(), FORWARD_REMOTE.to_owned()],
            folder: Some("/".into()),
            user: Some("0:0".to_owned()),
            ..Command::default()
        };
        let exec = Request::Exec(Exec { command, terminal: None, timeout: None });
        self.connect(&exec).await?.run(await_success).await
    }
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

/// Reads frames up to the last. A failure's message includes the start of the standard error.
fn await_success(agent: &Channel) -> Result<(), WireError> {
    let mut stderr = String::new();
    loop {
        match Frame::read_from(agent.stream())? {
            Frame::Exit { status: 0, .. } => return Ok(()),
            Frame::Exit { status, message } => {
                let message = format!("status {status}: {stderr}{message}");
                return Err(WireError::Refused(Refusal::new(FailureKind::Unspecified, message)));
            }
            Frame::Error(bytes) if stderr.len() < 1000 => {
                stderr += &printable(&String::from_utf8_lossy(&bytes));
            }
            _ => {}
        }
    }
}
