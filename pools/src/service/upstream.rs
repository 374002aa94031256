//! The HTTP server in one VM, and the idle connections to it.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, Weak};
use std::time::Duration;

use axum::body::Body;
use mvm_api::Name;
use mvm_runtime::{Error, GuestServers, HttpConnection, Result, Vm, VmView};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::spec::ServiceSettings;

/// How long an idle connection may be reused. Servers close one after 2 s or more, and a request that
/// met such a close could not be told from one that had crashed its server.
const REUSE_WITHIN: Duration = Duration::from_secs(1);
/// How long to wait for an idle connection. One whose response has been read is ready within a few polls.
const READY_WITHIN: Duration = Duration::from_millis(20);
const PROBE_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Upstream {
    pub vm: Vm,
    /// The VM as the service started it. A user may roll the VM back, and it is then theirs.
    pub view: VmView,
    /// The servers of the process that the last connection went to. A sleep gives the VM another.
    pub servers: Mutex<GuestServers>,
    /// Where the server listens in the guest.
    port: u16,
    /// The address that the service listens on, which decides whether the guest takes the clients for
    /// local or remote. A service has one address, so each connection suits each of its clients.
    host_address: IpAddr,
    /// Each has the time at which it became idle. The newest comes last.
    idle: Mutex<Vec<(Instant, HttpConnection<Body>)>>,
}

impl Upstream {
    pub fn new(vm: Vm, servers: GuestServers, settings: &ServiceSettings) -> Arc<Self> {
        let (port, host_address) = (settings.port, settings.listen.ip());
        let (view, servers, idle) = (vm.view(), Mutex::new(servers), Mutex::default());
        let upstream = Arc::new(Self { vm, view, servers, port, host_address, idle });
        if settings.instance.sleep_after_ms.is_some() {
            tokio::spawn(close_stale_connections(Arc::downgrade(&upstream)));
        }
        upstream
    }

    /// Returns an idle connection or a new one, and says whether it has been used before.
    pub async fn connect(&self) -> Result<(HttpConnection<Body>, bool)> {
        while let Some(mut connection) = self.pop_idle() {
            if let Ok(Ok(())) = timeout(READY_WITHIN, connection.sender.ready()).await {
                return Ok((connection, true));
            }
        }
        let servers = self.vm.awake().await?.servers_since(&self.view)?;
        *self.servers.lock() = servers.clone();
        Ok((servers.connect_http(self.host_address, self.port).await?, false))
    }

    /// Keeps a connection whose response has been read, for the next request.
    pub fn keep(&self, connection: HttpConnection<Body>) {
        if !connection.sender.is_closed() {
            self.idle.lock().push((Instant::now(), connection));
        }
    }

    /// The stale connections are closed first, since a server may take only one connection at a time.
    fn pop_idle(&self) -> Option<HttpConnection<Body>> {
        let mut idle = self.idle.lock();
        idle.retain(|(since, _)| since.elapsed() < REUSE_WITHIN);
        idle.pop().map(|(_, connection)| connection)
    }
}

/// An open connection keeps a VM awake, so those that no request will use again are closed.
async fn close_stale_connections(upstream: Weak<Upstream>) {
    while let Some(upstream) = upstream.upgrade() {
        upstream.idle.lock().retain(|(since, _)| since.elapsed() < REUSE_WITHIN);
        drop(upstream);
        sleep(REUSE_WITHIN).await;
    }
}

/// Checks that the service's clients would reach a server in the guest, which is a clone of `snapshot`.
pub(super) async fn check_server(
    servers: &GuestServers,
    snapshot: &Name,
    settings: &ServiceSettings,
) -> Result<()> {
    let ServiceSettings { port, listen, .. } = *settings;
    let check = async {
        if servers.is_reachable(listen.ip(), port).await? {
            return Ok(());
        }
        let is_on_loopback = servers.is_reachable(Ipv4Addr::LOCALHOST.into(), port).await?;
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
    checked.unwrap_or_else(|_| Err(Error::NoAnswer("the guest is silent".to_owned())))
}
