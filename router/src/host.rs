//! One service on one host: its health, its load, and the connections to it.

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};
use std::time::Duration;

use axum::body::Body;
use axum::http::{Request, StatusCode};
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use mvm_http::router_protocol::{HEADER, PROBE, PROBE_INTERVAL};
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::balance::Load;

/// It allows for one lost SYN, which Linux sends again after a second.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);
/// After so many probes in a row whose SYN got no answer, the host's requests are given up.
const SILENT_PROBES: u32 = 3;
/// How long an idle connection may be reused. A service closes one after 75 s, and a request that met
/// that close could not be sent again.
const REUSE_WITHIN: Duration = Duration::from_secs(30);
/// How long to wait for an idle connection. One whose response has been read is ready within a few polls.
const READY_WITHIN: Duration = Duration::from_millis(20);
/// How long a host's word that it is full holds, unless its requests end first. Other routers' requests
/// end unseen.
const FULL_FOR: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Health {
    Up,
    Draining,
    /// It gets no new requests, and may still answer those that it has.
    Down,
    /// It has lost its power or its network, and no connection to it will ever close by itself.
    Silent,
}

pub(crate) struct Host {
    pub address: SocketAddr,
    /// How many requests it has answered.
    pub requests: AtomicU64,
    route: String,
    health: watch::Sender<Health>,
    in_flight: AtomicUsize,
    /// When it last said that it was full, and how many other requests of this router it had then.
    full: Mutex<Option<(Instant, usize)>>,
    /// Each has the time at which it became idle. The newest comes last.
    idle: Mutex<Vec<(Instant, SendRequest<Body>)>>,
}

/// One request's share of a host, with its connection. Dropping it keeps the connection for the next
/// request, if that is still open.
pub(crate) struct Slot {
    host: Arc<Host>,
    connection: Option<SendRequest<Body>>,
}

impl Host {
    /// Probes the host now, and from then on for as long as it is in use.
    pub async fn start(route: String, address: SocketAddr) -> Arc<Self> {
        let (requests, in_flight, full, idle) = Default::default();
        let health = watch::Sender::new(Health::Up);
        let host = Arc::new(Self { address, requests, route, health, in_flight, full, idle });
        host.set_health(host.probe().await.unwrap_or(Health::Down));
        tokio::spawn(keep_probing(Arc::downgrade(&host)));
        host
    }

    pub fn is_up(&self) -> bool {
        *self.health.borrow() == Health::Up
    }

    pub fn load(&self) -> Load {
        let in_flight = self.in_flight.load(Relaxed);
        let is_full = self
            .full
            .lock()
            .is_some_and(|(since, then)| since.elapsed() < FULL_FOR && in_flight >= then);
        Load { in_flight, is_full }
    }

    /// Counts one more request.
    pub fn take_slot(self: &Arc<Self>) -> Slot {
        self.in_flight.fetch_add(1, Relaxed);
        Slot { host: self.clone(), connection: None }
    }

    /// Notes that the host has refused a request, which still has its slot, for lack of room.
    pub fn note_full(&self) {
        *self.full.lock() = Some((Instant::now(), self.in_flight.load(Relaxed).saturating_sub(1)));
    }

    /// Gives the host no requests until it passes a probe.
    pub fn note_down(&self) {
        if self.is_up() {
            self.set_health(Health::Down);
        }
    }

    /// Ends when the host has gone silent.
    pub fn silence(&self) -> impl Future<Output = ()> + use<> {
        let mut health = self.health.subscribe();
        async move { drop(health.wait_for(|&health| health == Health::Silent).await) }
    }

    fn set_health(&self, new: Health) {
        if self.health.send_replace(new) != new {
            let (route, host) = (&self.route, self.address);
            match new {
                Health::Up => tracing::info!(route, %host, "a host is up"),
                Health::Draining => tracing::info!(route, %host, "a host is draining"),
                Health::Down => tracing::warn!(route, %host, "a host is down"),
                Health::Silent => {
                    tracing::warn!(route, %host, "a host is silent, so its requests fail")
                }
            }
            self.idle.lock().clear();
        }
    }

    /// A probe has a connection of its own, which shows that the service still listens. It has no `Host`
    /// header, so a service that does not know probes refuses it, and starts no VM.
    async fn probe(&self) -> io::Result<Health> {
        let (mut sender, driver) = http1::handshake(TokioIo::new(self.connect().await?))
            .await
            .map_err(io::Error::other)?;
        let request = Request::get("/")
            .header(HEADER, PROBE)
            .body(Body::empty())
            .map_err(io::Error::other)?;
        let exchange = async {
            tokio::join!(
                async move { sender.send_request(request).await.map(|it| it.status()) },
                driver
            )
            .0
        };
        Ok(match timeout(PROBE_TIMEOUT, exchange).await {
            Ok(Ok(StatusCode::SERVICE_UNAVAILABLE)) => Health::Draining,
            Ok(Ok(_)) => Health::Up,
            _ => Health::Down,
        })
    }

    async fn connect(&self) -> io::Result<TcpStream> {
        let stream = timeout(CONNECT_TIMEOUT, TcpStream::connect(self.address)).await??;
        mvm_http::set_socket_options(&stream).map(|()| stream)
    }

    fn pop_idle(&self) -> Option<SendRequest<Body>> {
        self.idle.lock().pop().filter(|(since, _)| since.elapsed() < REUSE_WITHIN).map(|(_, it)| it)
    }
}

impl Slot {
    pub fn host(&self) -> &Host {
        &self.host
    }

    /// Returns an idle connection or a new one, and says whether it has been used before.
    pub async fn connect(&mut self) -> io::Result<(&mut SendRequest<Body>, bool)> {
        while let Some(mut connection) = self.host.pop_idle() {
            if let Ok(Ok(())) = timeout(READY_WITHIN, connection.ready()).await {
                return Ok((self.connection.insert(connection), true));
            }
        }
        let stream = TokioIo::new(self.host.connect().await?);
        let (connection, driver) = http1::handshake(stream).await.map_err(io::Error::other)?;
        let silence = self.host.silence();
        tokio::spawn(async move {
            tokio::select! {
                _ = driver.with_upgrades() => {}
                () = silence => {}
            }
        });
        Ok((self.connection.insert(connection), false))
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.host.in_flight.fetch_sub(1, Relaxed);
        if let Some(connection) =
            self.connection.take().filter(|it| !it.is_closed() && self.host.is_up())
        {
            self.host.idle.lock().push((Instant::now(), connection));
        }
    }
}

async fn keep_probing(host: Weak<Host>) {
    let mut unanswered = 0;
    loop {
        sleep(PROBE_INTERVAL).await;
        let Some(host) = host.upgrade() else { return };
        let probed = host.probe().await;
        // A refusal shows that the host's kernel runs, and so will close the connections that have ended.
        let is_unanswered = probed.as_ref().is_err_and(|error| {
            use io::ErrorKind::{HostUnreachable, NetworkUnreachable, TimedOut};
            matches!(error.kind(), TimedOut | HostUnreachable | NetworkUnreachable)
        });
        unanswered = if is_unanswered { SILENT_PROBES.min(unanswered + 1) } else { 0 };
        host.set_health(probed.unwrap_or(if unanswered == SILENT_PROBES {
            Health::Silent
        } else {
            Health::Down
        }));
        host.idle.lock().retain(|(since, _)| since.elapsed() < REUSE_WITHIN);
    }
}
