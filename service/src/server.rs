//! The service's life: take the lock, adopt the VMs, serve, and drain.

use std::fs::{File, TryLockError};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use futures::future::join_all;
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, timeout_at};

use crate::Home;
use crate::api::{self, Tokens};
use crate::error::{Error, Result};
use crate::host::{Host, Stage};
use crate::http::{self, Server, Tls};

/// Calls get this long even if the drain's time is over, for the replies that are due.
const LAST_REPLIES: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct Options {
    /// Where the API listens besides its Unix socket.
    pub remote: Option<Remote>,
    /// How long requests may take to finish once the service is told to leave.
    pub drain_timeout: Duration,
    /// Whether a command started it, for want of any other.
    pub is_on_demand: bool,
    /// Variables to start the page handler with.
    pub handler_environment: Vec<(&'static str, String)>,
}

#[derive(Clone)]
pub struct Remote {
    pub address: SocketAddr,
    pub token_file: PathBuf,
    /// The files of a certificate chain and of its key.
    pub tls: Option<(PathBuf, PathBuf)>,
}

impl Remote {
    fn check(&self) -> Result<(Tokens, Option<Arc<Tls>>)> {
        if self.tls.is_none() && !self.address.ip().to_canonical().is_loopback() {
            let address = self.address;
            return Err(Error::Invalid(format!(
                "{address} is not on loopback, so it needs --tls-cert and --tls-key"
            )));
        }
        let tls = self.tls.clone().map(|(chain, key)| Tls::open(chain, key)).transpose()?;
        Ok((Tokens::open(self.token_file.clone())?, tls.map(Arc::new)))
    }
}

/// Serves until it is shut down, or gets SIGINT or SIGTERM. Those leave the VMs running.
pub async fn serve(home: Home, options: Options) -> Result<()> {
    let guards = options.remote.as_ref().map(Remote::check).transpose()?;
    home.prepare()?;
    // The kernel drops the lock with the process, so a stale socket never blocks a new service.
    let lock = File::create(home.lock()).map_err(Error::file("create", &home.lock()))?;
    lock.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => Error::AlreadyRunning(home.run()),
        TryLockError::Error(cause) => Error::file("lock", &home.lock())(cause),
    })?;
    mvm_wire::raise_descriptor_limit().map_err(Error::system("raise the descriptor limit"))?;

    // Callers can connect from here on, and are answered once the VMs are adopted.
    let remote = options.remote.as_ref().map(|remote| http::listen(remote.address)).transpose()?;
    let socket = home.socket();
    let listen = || {
        let listener = mvm_wire::bind(&socket)?;
        listener.set_nonblocking(true)?;
        UnixListener::from_std(listener)
    };
    let local = listen().map_err(Error::file("listen on", &socket))?;
    let watch = |kind| signal(kind).map_err(Error::system("watch for signals"));
    let (mut interrupt, mut terminate) =
        (watch(SignalKind::interrupt())?, watch(SignalKind::terminate())?);
    let mut signalled = async || {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    };

    let host = Arc::new(Host::new(home, options)?);
    adopt(&host).await?;
    let mut servers = vec![start(local, None, api::router(&host, None))];
    tracing::info!(socket = %socket.display(), "serving");
    if let Some(((listener, address), (tokens, tls))) = remote.zip(guards) {
        tracing::info!(%address, tls = tls.is_some(), "serving");
        servers.push(start(listener, tls, api::router(&host, Some(tokens))));
    }

    tokio::select! {
        () = signalled() => {}
        () = host.shutdown.notified() => {}
    }
    // A second signal does not wait.
    tokio::select! {
        () = drain(&host, &servers) => {}
        () = signalled() => {}
    }
    host.spares.close(&host).await;
    tracing::info!(vms = host.vms.all().len(), "leaving");
    Ok(())
}

async fn adopt(host: &Arc<Host>) -> Result<()> {
    // A mistake in the file is for the next request to report.
    let _ = host.config().await;
    let warm = host.clone();
    tokio::spawn(async move { warm.cpu().await.map(drop) });
    crate::vm::adopt_all(host).await?;
    host.pools.adopt(host).await?;
    host.services.adopt(host).await;
    let own = host.clone();
    tokio::spawn(async move { tokio::join!(own.pager.supervise(), own.spares.maintain(&own)) });
    Ok(())
}

fn start<L: Listener<Io: AsFd, Addr: Clone + Sync + 'static>>(
    listener: L,
    tls: Option<Arc<Tls>>,
    router: Router,
) -> Server {
    let api = TowerToHyperService::new(router);
    Server::start(listener, tls, move |request, _| {
        let call = api.call(request);
        async { call.await.unwrap_or_else(|never| match never {}) }
    })
}

/// The API goes last, so that it shows the drain. A write to a store has all the time that it needs.
async fn drain(host: &Host, servers: &[Server]) {
    let deadline = host.begin_drain();
    host.services.close(deadline).await;
    drop(host.writes.write().await);
    host.enter(Stage::Leaving);
    let deadline = deadline.max(Instant::now() + LAST_REPLIES);
    if timeout_at(deadline, join_all(servers.iter().map(Server::close))).await.is_err() {
        tracing::warn!("cutting off the calls that are still under way");
    }
    drop(host.writes.write().await);
    host.stores.flush_cache().await;
}
