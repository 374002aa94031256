//! The daemon's life: take the lock, adopt the VMs, serve, and drain.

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
use mvm_http::{Server, Tls, Tokens};
use mvm_runtime::{Error as RuntimeError, ListenError};
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, timeout_at};

use crate::Home;
use crate::error::{Error, Result};
use crate::routes;
use crate::wiring::{self, Components};

/// How long API calls get to send their replies, even if the drain's time is over.
const LAST_REPLIES: Duration = Duration::from_millis(500);

/// The flags of `mvm serve`.
#[derive(Clone)]
pub struct Options {
    /// Where the API listens besides its Unix socket.
    pub remote: Option<Remote>,
    /// How long requests may take to finish once the daemon is told to exit.
    pub drain_timeout: Duration,
    /// Whether a command started it because no daemon was running.
    pub is_on_demand: bool,
    /// Variables to start the page handler with.
    pub handler_environment: Vec<(&'static str, String)>,
}

/// The API's TCP listener.
#[derive(Clone)]
pub struct Remote {
    pub address: SocketAddr,
    pub token_file: PathBuf,
    /// The files of a certificate chain and of its key.
    pub tls: Option<(PathBuf, PathBuf)>,
}

impl Remote {
    /// Reads the token file and the certificate.
    fn open(&self) -> Result<(Tokens, Option<Arc<Tls>>)> {
        if self.tls.is_none() && !self.address.ip().to_canonical().is_loopback() {
            let address = self.address;
            return Err(Error::Invalid(format!(
                "{address} is not on loopback, so it needs --tls-cert and --tls-key"
            )));
        }
        let tls = self.tls.clone().map(|(chain, key)| Tls::open(chain, key)).transpose()?;
        Ok((
            Tokens::open(self.token_file.clone())
                .map_err(|error| Error::Invalid(error.to_string()))?,
            tls.map(Arc::new),
        ))
    }
}

/// Serves until it is shut down, or gets SIGINT or SIGTERM. Those leave the VMs running.
pub async fn serve(home: Home, options: Options) -> Result<()> {
    let credentials = options.remote.as_ref().map(Remote::open).transpose()?;
    home.prepare()?;
    // The kernel drops the lock with the process, so a stale socket never blocks a new daemon.
    let lock = File::create(home.lock()).map_err(RuntimeError::file("create", &home.lock()))?;
    lock.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => Error::AlreadyRunning(home.run()),
        TryLockError::Error(cause) => RuntimeError::file("lock", &home.lock())(cause).into(),
    })?;
    mvm_wire::raise_descriptor_limit()
        .map_err(RuntimeError::system("raise the descriptor limit"))?;

    // Callers can connect from here on, and are answered once the VMs are adopted.
    let listen = |&Remote { address, .. }: &Remote| {
        mvm_http::listen(address)
            .map_err(|cause| RuntimeError::from(ListenError { address, cause }))
    };
    let remote = options.remote.as_ref().map(listen).transpose()?;
    let socket = home.socket();
    let listen = || {
        let listener = mvm_wire::bind(&socket)?;
        listener.set_nonblocking(true)?;
        UnixListener::from_std(listener)
    };
    let local = listen().map_err(RuntimeError::file("listen on", &socket))?;
    let watch = |kind| signal(kind).map_err(RuntimeError::system("watch for signals"));
    let (mut interrupt, mut terminate) =
        (watch(SignalKind::interrupt())?, watch(SignalKind::terminate())?);
    let mut signalled = async || {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    };

    let components = wiring::start(home, options).await?;
    let mut servers = vec![start(local, None, routes::router(&components, None))];
    tracing::info!(socket = %socket.display(), "serving");
    if let Some(((listener, address), (tokens, tls))) = remote.zip(credentials) {
        tracing::info!(%address, tls = tls.is_some(), "serving");
        servers.push(start(listener, tls, routes::router(&components, Some(tokens))));
    }

    tokio::select! {
        () = signalled() => {}
        () = components.shutdown.requested() => {}
    }
    // A second signal does not wait.
    tokio::select! {
        () = drain(&components, &servers) => {}
        () = signalled() => {}
    }
    components.launcher.preloaded.close().await;
    components.spares.close().await;
    tracing::info!(vms = components.registry.named().len(), "leaving");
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

/// Lets requests finish. The API closes last, so that its health check shows the drain. Writes to a store
/// are awaited however long they take.
async fn drain(
    Components { shutdown, services, writes, stores, .. }: &Components,
    servers: &[Server],
) {
    let deadline = shutdown.begin_drain();
    services.close(deadline).await;
    writes.wait_until_idle().await;
    shutdown.begin_exit();
    let deadline = deadline.max(Instant::now() + LAST_REPLIES);
    if timeout_at(deadline, join_all(servers.iter().map(Server::close))).await.is_err() {
        tracing::warn!("cutting off the calls that are still under way");
    }
    writes.wait_until_idle().await;
    stores.flush_cache().await;
}
