//! The HTTP server in one VM, and the connections to it that are open.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use mvm_store::Name;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::settings::ServiceSettings;
use crate::error::{Error, Result};
use crate::launch::remote;
use crate::vm::{HttpConnection, Vm};

/// Servers close an idle connection after 2 s or more. A request that met such a close could not be
/// told from one that had crashed its server.
const REUSE_WITHIN: Duration = Duration::from_secs(1);
/// A connection whose response has been read is ready within a few polls.
const READY_WITHIN: Duration = Duration::from_millis(20);
const PROBE_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Upstream {
    pub vm: Arc<Vm>,
    port: u16,
    /// The agent's vsock port, which decides whether the guest takes the clients for local or remote.
    /// A service has one address, so each of the connections suits each of its clients.
    agent_port: u32,
    idle: Mutex<Vec<(Instant, HttpConnection)>>,
}

impl Upstream {
    pub fn new(vm: Arc<Vm>, port: u16, agent_port: u32) -> Self {
        Self { vm, port, agent_port, idle: Mutex::default() }
    }

    /// Also says whether the connection has been used before.
    pub async fn connect(&self) -> Result<(HttpConnection, bool)> {
        while let Some(mut connection) = self.recent() {
            if let Ok(Ok(())) = timeout(READY_WITHIN, connection.sender.ready()).await {
                return Ok((connection, true));
            }
        }
        Ok((self.vm.connect_http_on(self.agent_port, self.port).await?, false))
    }

    pub fn keep(&self, connection: HttpConnection) {
        if !connection.sender.is_closed() {
            self.idle.lock().push((Instant::now(), connection));
        }
    }

    /// The stale ones are closed first, since a server may take one connection at a time.
    fn recent(&self) -> Option<HttpConnection> {
        let mut idle = self.idle.lock();
        idle.retain(|(since, _)| since.elapsed() < REUSE_WITHIN);
        idle.pop().map(|(_, connection)| connection)
    }
}

/// Checks that the service's clients would reach a server in `vm`, which is a clone of `snapshot`.
pub(super) async fn check_server(
    vm: &Vm,
    snapshot: &Name,
    settings: &ServiceSettings,
) -> Result<()> {
    let ServiceSettings { port, listen, .. } = *settings;
    let check = async {
        if remote::is_reachable(vm, listen.ip(), port).await? {
            return Ok(());
        }
        let is_on_loopback = remote::is_reachable(vm, Ipv4Addr::LOCALHOST.into(), port).await?;
        Err(Error::NoAnswer(if is_on_loopback {
            format!(
                "the server on port {port} in {snapshot} listens on loopback alone, where clients of {listen} cannot reach it; have it listen on 0.0.0.0"
            )
        } else {
            format!(
                "nothing listens on port {port} in {snapshot}; take the snapshot after `mvm run -d --ready-port {port}`"
            )
        }))
    };
    let checked = timeout(PROBE_TIMEOUT, check).await;
    checked.unwrap_or_else(|_| Err(Error::NoAnswer("its agent is silent".to_owned())))
}
