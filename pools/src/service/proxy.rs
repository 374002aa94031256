//! The proxy of one service: its listener, and the changes to its settings.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::serve::Listener;
use futures::future::Either;
use hyper::body::Incoming;
use mvm_api::{GuestRequest, Name, ServiceInfo, UpdateService};
use mvm_http::{Server, forwarding, router_protocol};
use mvm_runtime::{CheckedRequest, Launcher, PinnedSnapshot, StandbySpec, Stopwatch};
use mvm_store::Store;
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::probes::Probes;
use super::rules::Rules;
use super::upstream::check_server;
use super::workers::Workers;
use super::{ServiceObserver, relay};
use crate::error::{Error, Result};
use crate::pool::Pool;
use crate::spec::{PoolSpec, ServiceSettings};

const LISTEN_RETRY: Duration = Duration::from_secs(1);
/// How long a service that is closing waits for the VMs that are still starting. After that they stop
/// by themselves, or the next daemon stops them.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Proxy {
    workers: Arc<Workers>,
    probes: Arc<Probes>,
    state: Mutex<ListenerState>,
    /// Locked during an update, which reads the settings and tries a VM before it writes them.
    updating: tokio::sync::Mutex<()>,
}

enum ListenerState {
    /// It does not listen yet. The text is why the last try failed.
    Waiting(Option<String>),
    Open(Server),
    Closed,
}

impl Proxy {
    pub fn new(pool: Pool, rules: Rules, observer: Arc<dyn ServiceObserver>) -> Arc<Self> {
        let workers = Workers::new(pool, rules, observer);
        Arc::new(Self {
            workers,
            probes: Arc::default(),
            state: Mutex::new(ListenerState::Waiting(None)),
            updating: Default::default(),
        })
    }

    pub fn pool(&self) -> &Pool {
        &self.workers.pool
    }

    /// Begins to answer requests on `listener`, unless the proxy has been closed.
    pub fn serve(&self, listener: impl Listener<Io = TcpStream, Addr = SocketAddr>) {
        let (mut state, workers) = (self.state.lock(), self.workers.clone());
        if matches!(*state, ListenerState::Waiting(_)) {
            let probes = self.probes.clone();
            let answer = move |mut request: hyper::Request<Incoming>, client: SocketAddr| {
                if request
                    .headers()
                    .get(router_protocol::HEADER)
                    .is_some_and(|it| it == router_protocol::PROBE)
                {
                    return Either::Left(std::future::ready(probes.answer()));
                }
                let settings = workers.pool.spec().service;
                let trusted = settings.as_ref().map_or(&[][..], |it| &it.trusted_proxies);
                forwarding::drop_untrusted(request.headers_mut(), client.ip(), trusted);
                Either::Right(relay::answer(workers.clone(), request, client))
            };
            *state = ListenerState::Open(Server::start(listener, None, answer));
        }
    }

    /// Listens on `address`, and keeps trying in the background while another program has the port.
    pub fn listen_when_possible(self: Arc<Self>, address: SocketAddr) {
        let try_listen = move || {
            let error = match mvm_http::listen(address) {
                Ok((listener, _)) => {
                    self.serve(listener);
                    return true;
                }
                Err(cause) => format!("cannot listen on {address}: {cause}"),
            };
            let ListenerState::Waiting(reason) = &mut *self.state.lock() else { return true };
            if reason.replace(error.clone()).is_none() {
                tracing::error!(service = %self.workers.pool.name, "{error}");
            }
            false
        };
        if !try_listen() {
            tokio::spawn(async move {
                while !try_listen() {
                    sleep(LISTEN_RETRY).await;
                }
            });
        }
    }

    pub fn info(&self) -> Result<ServiceInfo> {
        let (pool, settings) = (self.workers.pool.info(), self.settings()?);
        let listen_error = if let ListenerState::Waiting(reason) = &*self.state.lock() {
            reason.clone()
        } else {
            None
        };
        Ok(ServiceInfo {
            name: pool.name,
            snapshot: pool.snapshot,
            snapshot_id: pool.snapshot_id,
            port: settings.port,
            listen: settings.listen,
            trusted_proxies: settings.trusted_proxies.clone(),
            scaling: settings.scaling,
            load: self.workers.load(),
            pooled: pool.ready - pool.outdated,
            error: listen_error.or_else(|| self.workers.error.lock().clone()).or(pool.error),
        })
    }

    /// If the update changes what the VMs run, it has no effect unless such a VM has been seen to work.
    pub async fn update(
        &self,
        launcher: &Launcher,
        store: &Store,
        request: UpdateService,
    ) -> Result<()> {
        let (_updating, pool) = (self.updating.lock().await, self.pool());
        let UpdateService { snapshot, port, metadata_base64, trusted_proxies, scaling } = request;
        let is_switch = snapshot.is_some() || port.is_some() || metadata_base64.is_some();
        let (mut settings, mut standby) =
            (ServiceSettings::clone(&*self.settings()?), pool.spec().standby);
        settings.scaling = scaling.apply_to(settings.scaling);
        settings.trusted_proxies = trusted_proxies.unwrap_or(settings.trusted_proxies);
        let rules = Rules::new(&settings.scaling)?;
        if is_switch {
            settings.port = port.unwrap_or(settings.port);
            settings.instance.metadata_base64 =
                metadata_base64.or(settings.instance.metadata_base64);
            let new = Arc::make_mut(&mut standby);
            if let Some(reference) = &snapshot {
                new.snapshot = PinnedSnapshot::find(store, reference).await?;
            }
            if let Some(GuestRequest::Http { port, .. }) = &mut new.warm {
                *port = settings.port;
            }
            start_trial_vm(launcher, &pool.name, &standby, &settings).await?;
        }
        let spec =
            PoolSpec { standby, size: settings.scaling.pool, service: Some(Arc::new(settings)) };
        pool.edit(|_| spec).await.map_err(as_service_error)?;
        self.workers.update(rules, is_switch);
        Ok(())
    }

    /// Tells the routers, stops listening, gives the requests that have begun until `deadline`, and stops its VMs.
    pub async fn close(&self, deadline: Instant) {
        let state = std::mem::replace(&mut *self.state.lock(), ListenerState::Closed);
        let server = if let ListenerState::Open(server) = state { Some(server) } else { None };
        let drained = async {
            if let Some(server) = &server {
                self.probes.announce_drain().await;
                server.close().await;
            }
            self.workers.wait_for(|load| load.active + load.waiting == 0).await;
        };
        let _ = timeout_at(deadline, drained).await;
        let load = self.workers.load();
        if load.active + load.waiting > 0 {
            let requests = load.active + load.waiting;
            tracing::warn!(service = %self.workers.pool.name, requests, "cutting off requests");
        }
        self.workers.close();
        let _ = timeout(STOP_TIMEOUT, self.workers.wait_for(|load| load.vms == 0)).await;
        if let Some(server) = server {
            server.abort().await;
        }
    }

    fn settings(&self) -> Result<Arc<ServiceSettings>> {
        let pool = &self.workers.pool;
        pool.spec().service.ok_or_else(|| Error::UnknownService(pool.name.clone()))
    }
}

/// A service's pool is removed with it, so a pool that is gone means that the service is.
pub(super) fn as_service_error(error: Error) -> Error {
    if let Error::UnknownPool(name) = error { Error::UnknownService(name) } else { error }
}

/// Starts one VM as the service would, checks that its server listens, and stops it. That also warms
/// this host's caches for the service.
pub(super) async fn start_trial_vm(
    launcher: &Launcher,
    name: &Name,
    standby: &StandbySpec,
    settings: &ServiceSettings,
) -> Result<()> {
    let snapshot = &standby.snapshot.name;
    if settings.port == 0 {
        return Err(Error::Invalid("a guest has no port 0".to_owned()));
    }
    let warm = standby
        .warm
        .as_ref()
        .map(|it| CheckedRequest::new(it, standby.timeout_ms, standby.snapshot.has_agent));
    let warm = warm.transpose()?;
    let claim = launcher.claim(name, standby, settings.instance.clone(), Some(name.clone()))?;
    let vm = launcher.restore_claim(claim, standby, Stopwatch::start()).await?.vm;
    let check = async {
        check_server(&vm.servers().await?, snapshot, settings).await?;
        match &warm {
            Some(request) => vm.ask(request).await.map(drop),
            None => Ok(()),
        }
    };
    let checked = check.await;
    vm.stop().await;
    Ok(checked?)
}
