//! Connections to the agent in a guest, over vsock. Nothing that the agent sends is trusted, and it may
//! never answer at all.

use std::net::{IpAddr, Shutdown};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;

use mvm_agent::protocol::{PORT, REMOTE_PORT, Request, VERSION};
use mvm_vmm::Vmm;
use mvm_wire::stream::printable;
use mvm_wire::{Channel, Error as WireError, Fd, frame};
use tokio::sync::oneshot;

use crate::error::{Error, Result};
use crate::vmm::VmmProcess;

/// The agent of one VMM's guest.
#[derive(Clone)]
pub struct Agent {
    pub(super) vmm: VmmProcess,
}

/// A connection on which a request has been sent. Dropping it closes the connection, which also ends
/// any wait on it.
pub(crate) struct AgentConnection {
    agent: Agent,
    channel: Arc<Channel>,
    /// Whether the connection has been given to another owner, and so must stay open.
    is_given_away: bool,
}

/// The agent's vsock port for the clients of a host listener on `address`. The guest's server takes
/// connections through `PORT` for local ones, and those through `REMOTE_PORT` for remote ones.
pub(crate) fn agent_port(address: IpAddr) -> u32 {
    if address.to_canonical().is_loopback() { PORT } else { REMOTE_PORT }
}

/// The bytes that begin a connection to the agent.
pub(crate) fn encode_request(request: &Request) -> Result<Vec<u8>> {
    frame::encode(VERSION, request).map_err(|error| Error::Invalid(error.to_string()))
}

/// Whether a user waits for the request, so that the VM is not idle while its connection is open.
fn is_for_user(request: &Request) -> bool {
    use Request::*;
    matches!(
        request,
        Exec(_) | Attach { .. } | Connect { .. } | CopyIn { .. } | CopyOut { .. } | Export
    )
}

impl Agent {
    pub(crate) fn new(vmm: VmmProcess) -> Self {
        Self { vmm }
    }

    /// Makes a request that has one answer, without a value.
    pub(crate) async fn call(&self, request: &Request) -> Result<()> {
        self.connect(request).await?.run(Channel::answer).await
    }

    /// Opens a connection, and sends `request` on it.
    pub(crate) async fn connect(&self, request: &Request) -> Result<AgentConnection> {
        self.connect_on(PORT, request).await
    }

    pub(super) async fn connect_on(&self, port: u32, request: &Request) -> Result<AgentConnection> {
        let (ours, theirs) = UnixStream::pair().map_err(Error::system("make a socket"))?;
        let bytes = encode_request(request)?;
        let connect = if is_for_user(request) { Vmm::connect_client } else { Vmm::connect };
        self.vmm.call("reach", move |vmm| connect(&vmm, Fd::new(theirs), port, bytes)).await?;
        let channel = Arc::new(Channel::new(ours, VERSION));
        Ok(AgentConnection { agent: self.clone(), channel, is_given_away: false })
    }

    /// Fails unless the VM still answers.
    pub(crate) async fn check_alive(&self) -> Result<()> {
        self.vmm.activity().await.map(drop)
    }

    /// Converts the error of an exchange. If the VM has ended under it, it gives the reason for that.
    pub(crate) async fn explain(&self, cause: WireError) -> Error {
        if let WireError::Refused(refusal) = &cause {
            return Error::Guest(printable(&refusal.message));
        }
        match self.vmm.explain("reach", cause).await {
            Error::Vmm { name, cause, .. } => {
                let cause = match cause {
                    WireError::Closed => "it hung up".to_owned(),
                    other => printable(&other.to_string()),
                };
                Error::Guest(format!("the agent in the VM {name} has failed: {cause}"))
            }
            other => other,
        }
    }
}

impl AgentConnection {
    /// A second descriptor of the connection.
    pub fn stream(&self) -> Result<UnixStream> {
        self.channel.stream().try_clone().map_err(Error::system("copy a socket"))
    }

    /// The connection's socket, which the caller is to close.
    pub(super) fn into_stream(mut self) -> Result<UnixStream> {
        self.stream().inspect(|_| self.is_given_away = true)
    }

    /// Has the VMM append the output that arrives on this connection to the log. If that fails, as
    /// with a VMM before revision 3, the connection closes, and the agent uses the serial console.
    pub async fn record_output(mut self) {
        let Ok(stream) = self.stream() else { return };
        let call = self.agent.vmm.call("reach", |vmm| vmm.record_output(Fd::new(stream)));
        self.is_given_away = call.await.is_ok();
    }

    /// Runs a blocking exchange of messages with the agent.
    pub async fn run<T: Send + 'static>(
        &self,
        exchange: impl FnOnce(&Channel) -> Result<T, WireError> + Send + 'static,
    ) -> Result<T> {
        match self.run_raw(exchange).await {
            Ok(value) => Ok(value),
            Err(cause) => Err(self.agent.explain(cause).await),
        }
    }

    /// Like `run`, for a caller that expects certain errors, and passes the rest to `Agent::explain`.
    pub async fn run_raw<T: Send + 'static>(
        &self,
        exchange: impl FnOnce(&Channel) -> Result<T, WireError> + Send + 'static,
    ) -> Result<T, WireError> {
        // The guest decides how long this takes, so it gets a thread outside the runtime's pool.
        let (channel, (sender, receiver)) = (self.channel.clone(), oneshot::channel());
        let thread = thread::Builder::new().name("agent".to_owned());
        thread.spawn(move || drop(sender.send(exchange(&channel)))).map_err(WireError::Io)?;
        receiver.await.unwrap_or(Err(WireError::Closed))
    }
}

impl Drop for AgentConnection {
    fn drop(&mut self) {
        if !self.is_given_away {
            let _ = self.channel.stream().shutdown(Shutdown::Both);
        }
    }
}
