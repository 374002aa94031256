//! The HTTP server in one VM, and the connections to it that are open.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use crate::error::Result;
use crate::vm::{HttpConnection, Vm};

/// Servers close an idle connection after 2 s or more. A request that met such a close could not be
/// told from one that had crashed its server.
const REUSE_WITHIN: Duration = Duration::from_secs(1);
/// A connection whose response has been read is ready within a few polls.
const READY_WITHIN: Duration = Duration::from_millis(20);

pub(super) struct Upstream {
    pub vm: Arc<Vm>,
    port: u16,
    idle: Mutex<Vec<(Instant, HttpConnection)>>,
}

impl Upstream {
    pub fn new(vm: Arc<Vm>, port: u16) -> Self {
        Self { vm, port, idle: Mutex::default() }
    }

    /// Also says whether the connection has been used before.
    pub async fn connect(&self) -> Result<(HttpConnection, bool)> {
        while let Some(mut connection) = self.recent() {
            if let Ok(Ok(())) = timeout(READY_WITHIN, connection.sender.ready()).await {
                return Ok((connection, true));
            }
        }
        Ok((self.vm.connect_http(self.port).await?, false))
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
