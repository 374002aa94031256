//! Services: HTTP proxies that start VMs of a snapshot as requests come, and stop them again.
//!
//! A service is a pool of the same name, with its settings in the pool's file. So one rename changes
//! both, and the next `mvm serve` finds them together.

mod headers;
mod refusal;
mod relay;
mod roster;
mod service;
mod settings;
mod upstream;
mod workers;

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::join_all;
use mvm_store::{Name, Store};
use parking_lot::Mutex;
use tokio::time::Instant;

use self::service::{Service, try_out};
use self::settings::Rules;
pub(crate) use self::settings::ServiceSettings;
use crate::error::{Error, Result};
use crate::host::Host;
use crate::http;
use crate::launch::{Pinned, Recipe};
use crate::pool::Spec;
use crate::types::{CreateService, GuestRequest, Instance, Scaling, ServiceInfo, UpdateService};
use crate::vm::Vm;

#[derive(Default)]
pub(crate) struct Services(Mutex<BTreeMap<Name, Arc<Service>>>);

impl Services {
    /// The pools must have been adopted. The VMs that had requests are stopped: nobody knows what
    /// they have seen, or for how long.
    pub async fn adopt(&self, host: &Arc<Host>) {
        let pools = host.pools.of_services();
        let is_left_over = |vm: &Arc<Vm>| {
            let record = vm.record();
            record.service.is_some()
                || pools.iter().any(|(pool, _)| Some(&pool.name) == record.pool.as_ref())
        };
        let left_over: Vec<_> = host.vms.all().into_iter().filter(is_left_over).collect();
        join_all(left_over.iter().map(Vm::stop)).await;
        for (pool, settings) in pools {
            let name = pool.name.clone();
            let complain =
                |error: &Error| tracing::error!(service = %name, "leaving it out: {error}");
            let Ok(rules) = Rules::new(&settings.scaling).inspect_err(complain) else { continue };
            let service = Service::new(host, pool, rules);
            self.0.lock().insert(name, service.clone());
            service.reopen(settings.listen);
        }
    }

    pub fn list(&self) -> Vec<ServiceInfo> {
        self.0.lock().values().flat_map(|service| service.info()).collect()
    }

    pub fn inspect(&self, name: &Name) -> Result<ServiceInfo> {
        self.get(name)?.info()
    }

    pub async fn create(
        &self,
        host: &Arc<Host>,
        store: &Store,
        request: CreateService,
    ) -> Result<ServiceInfo> {
        let CreateService { name, port, prefetch, ready_timeout_ms, fault_timeout_ms, .. } =
            request;
        let scaling = request.scaling.over(Scaling::default());
        let rules = Rules::new(&scaling)?;
        host.pools.check_free(&name)?;
        let recipe = Recipe {
            snapshot: Pinned::find(store, &request.snapshot).await?,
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
            ..Instance::default()
        };
        let (listener, listen) = http::listen(request.listen)?;
        let trusted_proxies = request.trusted_proxies;
        let settings = ServiceSettings { port, listen, scaling, trusted_proxies, instance };
        try_out(host, &name, &recipe, &settings).await?;

        let spec = Spec {
            recipe: Arc::new(recipe),
            size: scaling.pool,
            service: Some(Arc::new(settings)),
        };
        let mut services = self.0.lock();
        if host.is_draining() {
            return Err(Error::ShuttingDown);
        }
        let service = Service::new(host, host.pools.insert(host, name.clone(), spec)?, rules);
        service.open(listener);
        tracing::info!(service = %name, %listen, "created a service");
        services.insert(name, service.clone());
        service.info()
    }

    pub async fn update(
        &self,
        store: &Store,
        name: &Name,
        request: UpdateService,
    ) -> Result<ServiceInfo> {
        let service = self.get(name)?;
        service.update(store, request).await?;
        let info = service.info()?;
        tracing::info!(service = %name, snapshot_id = %info.snapshot_id, "updated a service");
        Ok(info)
    }

    pub async fn remove(&self, host: &Host, name: &Name) -> Result<()> {
        let service = {
            let mut services = self.0.lock();
            let service =
                services.get(name).ok_or_else(|| Error::UnknownService(name.clone()))?.clone();
            host.pools.forget(&service.workers.pool)?;
            services.remove(name);
            service
        };
        tokio::join!(
            service.close(Instant::now() + host.drain_timeout),
            service.workers.pool.drain()
        );
        host.metrics.forget_service(name);
        tracing::info!(service = %name, "removed a service");
        Ok(())
    }

    /// Their files stay, for the next `mvm serve`.
    pub async fn close(&self, deadline: Instant) {
        let services: Vec<_> = self.0.lock().values().cloned().collect();
        join_all(services.iter().map(|service| service.close(deadline))).await;
    }

    fn get(&self, name: &Name) -> Result<Arc<Service>> {
        self.0.lock().get(name).cloned().ok_or_else(|| Error::UnknownService(name.clone()))
    }
}
