//! The service's life: take the lock, adopt the VMs, serve, and leave.

use std::fs::{File, TryLockError};
use std::sync::Arc;
use std::time::Duration;

use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};

use crate::error::{Error, Result};
use crate::host::Host;
use crate::{Home, api};

/// How long requests may take to finish once the service is told to leave.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(500);

/// Serves until it is shut down, or gets SIGINT or SIGTERM. Those leave the VMs running.
pub async fn serve(home: Home) -> Result<()> {
    home.prepare()?;
    // The kernel drops the lock with the process, so a stale socket never blocks a new service.
    let lock = File::create(home.lock()).map_err(Error::file("create", &home.lock()))?;
    lock.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => Error::AlreadyRunning(home.run()),
        TryLockError::Error(cause) => Error::file("lock", &home.lock())(cause),
    })?;
    mvm_wire::raise_descriptor_limit().map_err(Error::system("raise the descriptor limit"))?;

    // Callers can connect from here on, and are answered once the VMs are adopted.
    let socket = home.socket();
    let listen = || {
        let listener = mvm_wire::bind(&socket)?;
        listener.set_nonblocking(true)?;
        UnixListener::from_std(listener)
    };
    let listener = listen().map_err(Error::file("listen on", &socket))?;
    let watch = |kind| signal(kind).map_err(Error::system("watch for signals"));
    let (mut interrupt, mut terminate) =
        (watch(SignalKind::interrupt())?, watch(SignalKind::terminate())?);

    let host = Arc::new(Host::new(home)?);
    // A mistake in the file is for the next request to report.
    let _ = host.config().await;
    let warm = host.clone();
    tokio::spawn(async move { warm.cpu().await.map(drop) });
    crate::vm::adopt_all(&host).await?;
    host.pools.adopt(&host).await?;
    let own = host.clone();
    tokio::spawn(async move { tokio::join!(own.pager.supervise(), own.spares.maintain(&own)) });
    tracing::info!("serving on {}", socket.display());

    let (drain, draining) = tokio::sync::oneshot::channel::<()>();
    let server = axum::serve(listener, api::router(host.clone()));
    let server =
        tokio::spawn(server.with_graceful_shutdown(async { drop(draining.await) }).into_future());
    tokio::select! {
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
        () = host.shutdown.notified() => {}
    }
    // A second signal does not wait.
    tokio::select! {
        _ = host.writes.write() => {}
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
    }
    host.spares.close(&host).await;
    drop(drain);
    let _ = tokio::time::timeout(DRAIN_TIMEOUT, server).await;
    tracing::info!("leaving, with {} VMs on record", host.vms.all().len());
    Ok(())
}
