//! The connection to one server of the shared cache. A server that fails is marked
//! as down, and gets no requests until it answers a probe.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, ErrorKind, FromRedisValue, Pipeline, RedisResult};
use tokio::sync::{Mutex, Semaphore};
use tokio::time::{sleep, timeout};

use super::stripes;
use crate::ChunkId;

/// The limit for one batch of commands. No read waits for the slowest of five servers, so this
/// matters only when two are silent.
const TIMEOUT: Duration = Duration::from_secs(2);
const PROBE_INTERVAL: Duration = Duration::from_millis(250);
/// The probe interval for a server that answers with an error. It will go on doing so until someone
/// changes its settings.
const PROBE_INTERVAL_AFTER_REFUSAL: Duration = Duration::from_secs(5);
/// Why a cluster's node is refused: mvm chooses each stripe's server itself, and a node takes only
/// the keys of its own slots.
const CLUSTER_MODE: &str = "cluster mode is not supported";
const WRONG_PASSWORD: &str = "its password was refused";
/// Bounds the stripes that pile up for a silent server. Each takes up to 16 KiB.
const MAX_STRIPES_IN_FLIGHT: usize = 16_384;
/// How long a server keeps a stripe, so that the pages of a removed snapshot do not stay for ever.
const EXPIRY_SECONDS: u64 = 7 * 24 * 3600;

/// One cache server, and whether it is up.
pub(super) struct Server {
    /// The server's address, without a password.
    pub name: String,
    client: Client,
    connection: Mutex<Option<MultiplexedConnection>>,
    is_down: AtomicBool,
    /// Why it is down, if waiting will not cure that.
    lasting_fault: parking_lot::Mutex<Option<&'static str>>,
    permits: Semaphore,
}

impl Server {
    /// Takes `HOST:PORT` or a `redis://` URL, and does not connect yet.
    pub fn new(address: &str) -> Option<Self> {
        let (scheme, rest) = address.split_once("://").unwrap_or(("redis", address));
        let is_known = ["redis", "valkey"].iter().any(|it| scheme.eq_ignore_ascii_case(it));
        let client = Client::open(format!("redis://{rest}")).ok().filter(|_| is_known)?;
        let name = client.get_connection_info().addr().to_string().to_ascii_lowercase();
        let permits = Semaphore::new(MAX_STRIPES_IN_FLIGHT);
        let (connection, is_down, lasting_fault) = Default::default();
        Some(Self { name, client, connection, is_down, lasting_fault, permits })
    }

    pub fn is_down(&self) -> bool {
        self.is_down.load(Relaxed)
    }

    /// The server's name for a report, with the reason why it is down if waiting will not cure
    /// that.
    pub fn describe(&self) -> String {
        match *self.lasting_fault.lock() {
            Some(fault) => format!("{} ({fault})", self.name),
            None => self.name.clone(),
        }
    }

    /// Reads this server's stripe of each chunk. A stripe that the server lacks is empty. Returns
    /// `None` if the server did not answer.
    pub async fn get(self: &Arc<Self>, ids: &[ChunkId]) -> Option<Vec<Vec<u8>>> {
        let mut batch = redis::pipe();
        for &id in ids {
            batch.cmd("GETRANGE").arg(key(id)).arg(0).arg(stripes::MAX_LEN - 1);
        }
        self.run(&batch).await.filter(|found: &Vec<Vec<u8>>| found.len() == ids.len())
    }

    pub async fn put(self: Arc<Self>, stripes: Vec<(ChunkId, Vec<u8>)>) {
        let mut batch = redis::pipe();
        for (id, stripe) in stripes {
            batch.cmd("SET").arg(key(id)).arg(stripe).arg("EX").arg(EXPIRY_SECONDS).ignore();
        }
        self.run::<()>(&batch).await;
    }

    /// Runs a batch, unless the server is down or too busy. A failure marks the server as down.
    async fn run<T: FromRedisValue>(self: &Arc<Self>, batch: &Pipeline) -> Option<T> {
        if self.is_down() || batch.is_empty() {
            return None;
        }
        let _permits = self.permits.try_acquire_many(batch.len().try_into().ok()?).ok()?;
        match timeout(TIMEOUT, self.query(batch)).await {
            Ok(Ok(value)) => return Some(value),
            Ok(Err(error)) if refuses_only_writes(&error) => {}
            Ok(Err(error)) => self.mark_down(&error.to_string()),
            Err(_) => self.mark_down("no reply in time"),
        }
        None
    }

    async fn query<T: FromRedisValue>(&self, batch: &Pipeline) -> RedisResult<T> {
        let mut slot = self.connection.lock().await;
        let mut connection = match &*slot {
            Some(connection) => connection.clone(),
            None => {
                let config = AsyncConnectionConfig::new().set_response_timeout(None);
                let config = config.set_connection_timeout(None);
                let new = self.client.get_multiplexed_async_connection_with_config(&config).await;
                let is_refused =
                    new.as_ref().is_err_and(|it| it.kind() == ErrorKind::AuthenticationFailed);
                *self.lasting_fault.lock() = is_refused.then_some(WRONG_PASSWORD);
                let mut new = new?;
                self.refuse_cluster_node(&mut new).await?;
                slot.insert(new).clone()
            }
        };
        drop(slot);
        batch.query_async(&mut connection).await
    }

    async fn refuse_cluster_node(&self, connection: &mut MultiplexedConnection) -> RedisResult<()> {
        // An ACL or a proxy may refuse INFO, and the server can still be used.
        let info = redis::cmd("INFO").arg("cluster").query_async::<String>(connection).await;
        let is_cluster_node = info.is_ok_and(|info| info.contains("cluster_enabled:1"));
        *self.lasting_fault.lock() = is_cluster_node.then_some(CLUSTER_MODE);
        if is_cluster_node {
            Err((ErrorKind::InvalidClientConfig, CLUSTER_MODE).into())
        } else {
            Ok(())
        }
    }

    /// Marks the server as down, and starts a task that probes it until it is back.
    fn mark_down(self: &Arc<Self>, cause: &str) {
        if self.is_down.swap(true, Relaxed) {
            return;
        }
        tracing::warn!("the cache server {} is down: {cause}", self.name);
        // The probe uses the real commands, since a server may answer PING and refuse these. With
        // XX, nothing is stored.
        let (server, mut probe) = (Arc::downgrade(self), redis::pipe());
        probe.cmd("GETRANGE").arg("mvm1:probe").arg(0).arg(0).ignore();
        probe.cmd("SET").arg("mvm1:probe").arg("").arg("XX").ignore();
        tokio::spawn(async move {
            while let Some(server) = server.upgrade() {
                *server.connection.lock().await = None;
                let pause = match timeout(TIMEOUT, server.query::<()>(&probe)).await {
                    Err(_) => PROBE_INTERVAL,
                    Ok(Err(error)) if error.is_io_error() => PROBE_INTERVAL,
                    Ok(Err(error)) if !refuses_only_writes(&error) => PROBE_INTERVAL_AFTER_REFUSAL,
                    Ok(_) => {
                        tracing::info!("the cache server {} is back", server.name);
                        return server.is_down.store(false, Relaxed);
                    }
                };
                sleep(pause).await;
            }
        });
    }
}

/// Whether the server is out of memory. A server that is full and does not evict can still be read.
fn refuses_only_writes(error: &redis::RedisError) -> bool {
    // The error of a pipeline has no code of its own, but one for each command that failed.
    let failures = error.clone().into_server_errors();
    failures.is_some_and(|failures| failures.iter().any(|(_, it)| it.code() == "OOM"))
}

fn key(id: ChunkId) -> String {
    format!("mvm1:{id}")
}
