//! Services: HTTP proxies that start VMs of a snapshot as requests come, and stop them again.
//!
//! A service is a pool of the same name, with its settings in the pool's file. So one rename changes
//! both, and the next daemon finds them together.

mod probes;
mod proxy;
mod relay;
mod rules;
mod scheduler;
mod upstream;
mod workers;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use mvm_api::{CreateService, ErrorCode, GuestRequest, Instance, Name, Scaling};
use mvm_api::{ServiceInfo, UpdateService};
use mvm_runtime::{Launcher, ListenError, PinnedSnapshot, Registry, StandbySpec, Vm};
use mvm_store::Store;
use parking_lot::Mutex;
use tokio::time::Instant;

use self::proxy::{Proxy, as_service_error, start_trial_vm};
use self::rules::Rules;
use crate::error::{Error, Result};
use crate::pool::{Pool, Pools};
use crate::spec::{PoolSpec, ServiceSettings};

/// Receives the services' events, for metrics. Its methods must not block.
pub trait ServiceObserver: Send + Sync {
    /// `refusal` is the code of the proxy's own answer, if the guest gave none.
    fn request_answered(&self, service: &Name, refusal: Option<ErrorCode>, took: Duration);
    fn worker_started(&self, service: &Name, from_pool: bool);
    fn service_removed(&self, service: &Name);
}

/// The list of this host's services.
pub struct Services {
    pools: Arc<Pools>,
    launcher: Arc<Launcher>,
    observer: Arc<dyn ServiceObserver>,
    entries: Mutex<Entries>,
}

#[derive(Default)]
struct Entries {
    proxies: BTreeMap<Name, Arc<Proxy>>,
    is_closed: bool,
}

impl Services {
    /// Starts a proxy for each pool that belongs to a service. The VMs that an earlier daemon gave
    /// requests to are stopped, since nobody knows what they have seen, or for how long.
    pub async fn adopt(
        pools: Arc<Pools>,
        launcher: Arc<Launcher>,
        registry: &Registry,
        observer: Arc<dyn ServiceObserver>,
    ) -> Self {
        let with_settings = |pool: Pool| Some((pool.spec().service?, pool));
        let own_pools: Vec<_> = pools.all().into_iter().filter_map(with_settings).collect();
        let mut left_over = registry.named();
        left_over.retain(|vm| {
            // One that still has its pool's label was in the middle of being taken.
            let view = vm.view();
            view.managed_by().is_some()
                || own_pools.iter().any(|(_, pool)| Some(&pool.name) == view.standby_group())
        });
        join_all(left_over.iter().map(Vm::stop)).await;

        let mut entries = Entries::default();
        for (settings, pool) in own_pools {
            let name = pool.name.clone();
            let log = |error: &Error| tracing::error!(service = %name, "leaving it out: {error}");
            let Ok(rules) = Rules::new(&settings.scaling).inspect_err(log) else { continue };
            let proxy = Proxy::new(pool, rules, observer.clone());
            entries.proxies.insert(name, proxy.clone());
            proxy.listen_when_possible(settings.listen);
        }
        Self { pools, launcher, observer, entries: Mutex::new(entries) }
    }

    pub fn list(&self) -> Vec<ServiceInfo> {
        self.entries.lock().proxies.values().flat_map(|proxy| proxy.info()).collect()
    }

    pub fn inspect(&self, name: &Name) -> Result<ServiceInfo> {
        self.get(name)?.info()
    }

    /// Creates a service, once a VM of it has been seen to work.
    pub async fn create(&self, store: &Store, request: CreateService) -> Result<ServiceInfo> {
        let CreateService { name, port, prefetch, ready_timeout_ms, fault_timeout_ms, .. } =
            request;
        let scaling = request.scaling.apply_to(Scaling::default());
        let rules = Rules::new(&scaling)?;
        if request.sleep_after_ms >= Some(scaling.idle_timeout_ms) {
            return Err(Error::Invalid(
                "its VMs would be stopped before they sleep; give an --idle-timeout that is longer than --sleep-after".to_owned(),
            ));
        }
        self.pools.check_free(&name)?;
        let standby = StandbySpec {
            snapshot: PinnedSnapshot::find(store, &request.snapshot).await?,
            prefetch,
            warm: request.warm.map(|path| GuestRequest::Http { port, path }),
            timeout_ms: ready_timeout_ms,
            fault_timeout_ms,
        };
        let instance = Instance {
            net: request.net,
            allow: request.allow,
            metadata_base64: request.metadata_base64,
            ready_timeout_ms,
            hook_timeout_ms: request.hook_timeout_ms,
            sleep_after_ms: request.sleep_after_ms,
            ..Instance::default()
        };
        let (address, trusted_proxies) = (request.listen, request.trusted_proxies);
        let (listener, listen) = mvm_http::listen(address)
            .map_err(|cause| mvm_runtime::Error::from(ListenError { address, cause }))?;
        let settings = ServiceSettings { port, listen, scaling, trusted_proxies, instance };
        start_trial_vm(&self.launcher, &name, &standby, &settings).await?;

        let (standby, service) = (Arc::new(standby), Some(Arc::new(settings)));
        let mut entries = self.entries.lock();
        if entries.is_closed {
            return Err(mvm_runtime::Error::ShuttingDown.into());
        }
        let pool =
            self.pools.insert(name.clone(), PoolSpec { standby, size: scaling.pool, service })?;
        let proxy = Proxy::new(pool, rules, self.observer.clone());
        proxy.serve(listener);
        tracing::info!(service = %name, %listen, "created a service");
        entries.proxies.insert(name, proxy.clone());
        proxy.info()
    }

    pub async fn update(
        &self,
        store: &Store,
        name: &Name,
        request: UpdateService,
    ) -> Result<ServiceInfo> {
        let proxy = self.get(name)?;
        proxy.update(&self.launcher, store, request).await?;
        let info = proxy.info()?;
        tracing::info!(service = %name, snapshot_id = %info.snapshot_id, "updated a service");
        Ok(info)
    }

    /// Removes a service. The requests that it has begun get `drain_timeout` to finish.
    pub async fn remove(&self, name: &Name, drain_timeout: Duration) -> Result<()> {
        let (proxy, deadline) = (self.get(name)?, Instant::now() + drain_timeout);
        proxy.pool().remove().await.map_err(as_service_error)?;
        // Not by its name, which has been free since the pool's removal.
        self.entries.lock().proxies.retain(|_, listed| !Arc::ptr_eq(listed, &proxy));
        proxy.close(deadline).await;
        self.observer.service_removed(name);
        tracing::info!(service = %name, "removed a service");
        Ok(())
    }

    /// Drains all services until `deadline`, and lets no more be created. Their files stay, for the
    /// next daemon.
    pub async fn close(&self, deadline: Instant) {
        let proxies: Vec<_> = {
            let mut entries = self.entries.lock();
            entries.is_closed = true;
            entries.proxies.values().cloned().collect()
        };
        join_all(proxies.iter().map(|proxy| proxy.close(deadline))).await;
    }

    fn get(&self, name: &Name) -> Result<Arc<Proxy>> {
        let proxy = self.entries.lock().proxies.get(name).cloned();
        proxy.ok_or_else(|| Error::UnknownService(name.clone()))
    }
}
