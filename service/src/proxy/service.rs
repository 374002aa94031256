//! One service: its listener, and the changes to it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::serve::Listener;
use hyper::body::Incoming;
use mvm_store::{Name, Store};
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::settings::{Rules, ServiceSettings};
use super::workers::Workers;
use super::{headers, relay};
use crate::error::{Error, Result};
use crate::host::Host;
use crate::http::{self, Server};
use crate::launch::{Claim, Pinned, Recipe};
use crate::pool::{Pool, Spec};
use crate::stopwatch::Stopwatch;
use crate::types::{GuestRequest, ServiceInfo, UpdateService};
use crate::vm::Question;

const LISTEN_RETRY: Duration = Duration::from_secs(1);
/// For VMs that are still starting when their service ends. They stop themselves, or the next
/// `mvm serve` does it.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Service {
    pub workers: Arc<Workers>,
    door: Mutex<Door>,
    /// Locked during an update.
    updating: tokio::sync::Mutex<()>,
}

enum Door {
    /// With the reason, once there is one.
    Waiting(Option<String>),
    Open(Server),
    Closed,
}

impl Service {
    pub fn new(host: &Arc<Host>, pool: Arc<Pool>, rules: Rules) -> Arc<Self> {
        let workers = Workers::new(host.clone(), pool, rules);
        Arc::new(Self {
            workers,
            door: Mutex::new(Door::Waiting(None)),
            updating: Default::default(),
        })
    }

    pub fn open(&self, listener: impl Listener<Io = TcpStream, Addr = SocketAddr>) {
        let (mut door, workers) = (self.door.lock(), self.workers.clone());
        if matches!(*door, Door::Waiting(_)) {
            let answer = move |mut request: hyper::Request<Incoming>, client: SocketAddr| {
                let settings = workers.pool.spec().service;
                let trusted = settings.as_ref().map_or(&[][..], |it| &it.trusted_proxies);
                headers::drop_untrusted(request.headers_mut(), client.ip(), trusted);
                relay::answer(workers.clone(), request, client)
            };
            *door = Door::Open(Server::start(listener, None, answer));
        }
    }

    /// Another program may have the port for now, so this keeps trying.
    pub fn reopen(self: Arc<Self>, address: SocketAddr) {
        let is_settled = move || {
            let error = match http::listen(address) {
                Ok((listener, _)) => {
                    self.open(listener);
                    return true;
                }
                Err(Error::Port { cause, .. }) => format!("cannot listen on {address}: {cause}"),
                Err(other) => other.to_string(),
            };
            let Door::Waiting(reason) = &mut *self.door.lock() else { return true };
            if reason.replace(error.clone()).is_none() {
                tracing::error!(service = %self.workers.pool.name, "{error}");
            }
            false
        };
        if !is_settled() {
            tokio::spawn(async move {
                while !is_settled() {
                    sleep(LISTEN_RETRY).await;
                }
            });
        }
    }

    pub fn info(&self) -> Result<ServiceInfo> {
        let (pool, settings) = (self.workers.pool.info(), self.settings()?);
        let deaf =
            if let Door::Waiting(reason) = &*self.door.lock() { reason.clone() } else { None };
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
            error: deaf.or_else(|| self.workers.error.lock().clone()).or(pool.error),
        })
    }

    /// Changes nothing unless a VM of the new kind has been seen to work.
    pub async fn update(&self, store: &Store, request: UpdateService) -> Result<()> {
        let (_updating, Workers { host, pool, .. }) = (self.updating.lock().await, &*self.workers);
        let UpdateService { snapshot, port, metadata_base64, trusted_proxies, scaling } = request;
        let is_switch = snapshot.is_some() || port.is_some() || metadata_base64.is_some();
        let (mut settings, mut recipe) =
            (ServiceSettings::clone(&*self.settings()?), pool.spec().recipe);
        settings.scaling = scaling.over(settings.scaling);
        settings.trusted_proxies = trusted_proxies.unwrap_or(settings.trusted_proxies);
        let rules = Rules::new(&settings.scaling)?;
        if is_switch {
            settings.port = port.unwrap_or(settings.port);
            settings.instance.metadata_base64 =
                metadata_base64.or(settings.instance.metadata_base64);
            let new = Arc::make_mut(&mut recipe);
            if let Some(reference) = &snapshot {
                new.snapshot = Pinned::find(store, reference).await?;
            }
            if let Some(GuestRequest::Http { port, .. }) = &mut new.warm {
                *port = settings.port;
            }
            try_out(host, &pool.name, &recipe, &settings).await?;
        }
        let set = pool.set(Spec {
            recipe,
            size: settings.scaling.pool,
            service: Some(Arc::new(settings)),
        });
        set.map_err(|error| {
            if let Error::UnknownPool(name) = error { Error::UnknownService(name) } else { error }
        })?;
        self.workers.update(rules, is_switch);
        Ok(())
    }

    /// Stops listening, gives the requests that have begun until `deadline`, and stops its VMs.
    pub async fn close(&self, deadline: Instant) {
        let door = std::mem::replace(&mut *self.door.lock(), Door::Closed);
        let server = if let Door::Open(server) = door { Some(server) } else { None };
        let drained = async {
            if let Some(server) = &server {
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
            server.cut().await;
        }
    }

    fn settings(&self) -> Result<Arc<ServiceSettings>> {
        let pool = &self.workers.pool;
        pool.spec().service.ok_or_else(|| Error::UnknownService(pool.name.clone()))
    }
}

/// Starts one VM as the service would, and sees that it listens. That also warms this host for it.
pub(super) async fn try_out(
    host: &Arc<Host>,
    name: &Name,
    recipe: &Recipe,
    settings: &ServiceSettings,
) -> Result<()> {
    let (snapshot, port) = (&recipe.snapshot.name, settings.port);
    if port == 0 {
        return Err(Error::Invalid("a guest has no port 0".to_owned()));
    } else if !recipe.snapshot.has_agent {
        return Err(Error::Invalid(format!(
            "a service needs the snapshot of a VM that runs an image, and {snapshot} is none"
        )));
    }
    let warm = recipe
        .warm
        .as_ref()
        .map(|warm| Question::new(warm, recipe.timeout_ms, true))
        .transpose()?;
    let claim = Claim::new(host, name, settings.instance.clone(), recipe)?.for_service(name);
    let vm = host.vms.get(&claim.restore(host, recipe, Stopwatch::start()).await?.name)?;
    let check = async {
        super::upstream::check_server(&vm, snapshot, settings).await?;
        match &warm {
            Some(question) => vm.ask(question).await.map(drop),
            None => Ok(()),
        }
    };
    let checked = check.await;
    vm.stop().await;
    checked
}
