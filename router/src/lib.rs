//! `mvm router`: an HTTP proxy in front of services on many hosts.
//!
//! It keeps each service's requests on as few hosts as its load allows. Routers share no state, and know
//! a host only by its service's port. This crate knows nothing of VMs or of the daemon's API.

#![forbid(unsafe_code)]

mod balance;
mod discovery;
mod forward;
mod held_body;
mod host;
mod metrics;
mod nomad;
mod route;

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use mvm_api::AddressRange;
use mvm_http::{Server, Tls, TlsError};
use tokio::sync::watch;
use tokio::time::timeout;

use self::discovery::Discovery;
use self::metrics::Metrics;
use self::route::Route;
pub use self::route::RouteSpec;

pub struct Options {
    pub listen: SocketAddr,
    /// The files of a certificate and its key.
    pub tls: Option<(PathBuf, PathBuf)>,
    pub routes: Vec<RouteSpec>,
    /// The load balancers whose forwarding headers are passed on.
    pub trusted_proxies: Vec<AddressRange>,
    /// Where `/metrics` and `/health` are served.
    pub metrics_listen: Option<SocketAddr>,
    pub drain_timeout: Duration,
}

/// Why a router cannot start.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot listen on {address}: {cause}")]
    Listen { address: SocketAddr, cause: io::Error },
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error("the route {0} is given twice")]
    RepeatedRoute(String),
    #[error("cannot use Nomad: {0}")]
    Nomad(String),
}

/// What all requests share.
struct Router {
    routes: Vec<Arc<Route>>,
    trusted_proxies: Vec<AddressRange>,
    /// What the guests are told that their clients speak.
    scheme: &'static str,
    metrics: Metrics,
    /// Each upgraded connection holds a receiver, since it has left the server.
    upgrades: watch::Sender<()>,
}

/// Serves until `stop` is ready, and then gives the requests that have begun time to finish.
pub async fn serve(options: Options, stop: impl Future) -> Result<(), Error> {
    let tls = options.tls.map(|(certificate, key)| Tls::open_with_http2(certificate, key));
    let tls = tls.transpose()?.map(Arc::new);
    let listen =
        |address| mvm_http::listen(address).map_err(|cause| Error::Listen { address, cause });
    let ((listener, address), for_metrics) =
        (listen(options.listen)?, options.metrics_listen.map(listen).transpose()?);
    let discovery = Arc::new(Discovery::new(&options.routes)?);
    let router = Arc::new(Router {
        routes: Route::from_specs(options.routes)?,
        trusted_proxies: options.trusted_proxies,
        scheme: if tls.is_some() { "https" } else { "http" },
        metrics: Metrics::default(),
        upgrades: watch::Sender::new(()),
    });
    // Clients wait in the listener until each route knows its hosts.
    join_all(router.routes.iter().map(|route| discovery.clone().follow(route.clone()))).await;

    let _metrics = for_metrics.map(|(listener, address)| {
        tracing::info!(%address, "serving metrics");
        let router = router.clone();
        Server::start(listener, None, move |request, _| {
            std::future::ready(metrics::answer(&router, &request))
        })
    });
    tracing::info!(%address, tls = tls.is_some(), "routing");
    let shared = router.clone();
    let server = Server::start(listener, tls, move |request, client| {
        forward::answer(shared.clone(), request, client)
    });
    stop.await;
    tracing::info!("draining");
    let drained = async {
        server.close().await;
        router.upgrades.closed().await;
    };
    if timeout(options.drain_timeout, drained).await.is_err() {
        tracing::warn!("cutting off requests");
    }
    Ok(())
}
