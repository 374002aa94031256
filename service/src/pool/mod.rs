//! Pools of VMs that are restored and paused, and are each handed out once.
//!
//! A pool is a file, and its VMs lie backstage with its name in their records. So the next service
//! finds both.

mod members;
mod spec;

use std::collections::BTreeMap;
use std::fs;
use std::sync::Arc;

use mvm_store::{Name, Store};
use parking_lot::Mutex;

pub(crate) use self::members::Pool;
pub(crate) use self::spec::Spec;
use self::spec::SpecFile;
use crate::error::{Error, Result};
use crate::host::Host;
use crate::launch::{Pinned, Recipe};
use crate::proxy::ServiceSettings;
use crate::stopwatch::Stopwatch;
use crate::types::{CreatePool, Instance, MAX_COUNT, PoolInfo, Taken, UpdatePool};

#[derive(Default)]
pub(crate) struct Pools(Mutex<BTreeMap<Name, Arc<Pool>>>);

impl Pools {
    /// The VMs must have been adopted. Those that no pool has a use for are stopped.
    pub async fn adopt(&self, host: &Arc<Host>) -> Result<()> {
        let folder = host.home.pools();
        for entry in fs::read_dir(&folder).map_err(Error::file("list", &folder))?.flatten() {
            let Some(name) = entry.file_name().to_str().and_then(|it| it.parse::<Name>().ok())
            else {
                continue;
            };
            match SpecFile::new(host, &name).load() {
                Ok(spec) => drop(self.0.lock().insert(name.clone(), Pool::new(host, name, spec))),
                Err(error) => tracing::error!(
                    "leaving the pool {name} out, since its file cannot be read: {error}"
                ),
            }
        }
        for pool in self.all() {
            let store = pool.spec().recipe.snapshot.store().clone();
            crate::store_users::note_adopted(host, &store).await;
        }
        for vm in host.backstage.all() {
            let pool = vm.record().pool.and_then(|name| self.0.lock().get(&name).cloned());
            match pool {
                Some(pool) => pool.add(vm).await,
                None => vm.stop().await,
            }
        }
        self.0.lock().values().for_each(|pool| pool.keep_full(host));
        Ok(())
    }

    /// Those of services too.
    pub fn all(&self) -> Vec<Arc<Pool>> {
        self.0.lock().values().cloned().collect()
    }

    pub fn list(&self) -> Vec<PoolInfo> {
        let pools = self.0.lock();
        pools
            .values()
            .filter(|pool| pool.spec().service.is_none())
            .map(|pool| pool.info())
            .collect()
    }

    pub fn of_services(&self) -> Vec<(Arc<Pool>, Arc<ServiceSettings>)> {
        self.0
            .lock()
            .values()
            .filter_map(|pool| Some((pool.clone(), pool.spec().service?)))
            .collect()
    }

    /// Pools and services have one set of names.
    pub fn check_free(&self, name: &Name) -> Result<()> {
        check_free(&self.0.lock(), name)
    }

    pub fn insert(&self, host: &Arc<Host>, name: Name, spec: Spec) -> Result<Arc<Pool>> {
        let (mut pools, pool) = (self.0.lock(), Pool::new(host, name.clone(), spec.clone()));
        check_free(&pools, &name)?;
        pool.set(spec)?;
        pools.insert(name, pool.clone());
        pool.keep_full(host);
        Ok(pool)
    }

    pub fn inspect(&self, name: &Name) -> Result<PoolInfo> {
        Ok(self.get(name)?.info())
    }

    pub async fn create(
        &self,
        host: &Arc<Host>,
        store: &Store,
        request: CreatePool,
    ) -> Result<PoolInfo> {
        let CreatePool { name, snapshot, size, warm, timeout_ms, fault_timeout_ms, prefetch, wait } =
            request;
        let (size, snapshot) = (check_size(size)?, Pinned::find(store, &snapshot).await?);
        let recipe = Recipe { snapshot, prefetch, warm, timeout_ms, fault_timeout_ms };
        recipe.check(host).await?;
        let pool =
            self.insert(host, name, Spec { recipe: Arc::new(recipe), size, service: None })?;
        if wait && let Err(error) = pool.filled().await {
            self.discard(&pool).await?;
            return Err(error);
        }
        Ok(pool.info())
    }

    pub async fn update(
        &self,
        host: &Host,
        store: &Store,
        name: &Name,
        request: UpdatePool,
    ) -> Result<PoolInfo> {
        let (pool, size) = (self.get(name)?, request.size.map(check_size).transpose()?);
        let mut recipe = None;
        if let Some(reference) = &request.snapshot {
            let snapshot = Pinned::find(store, reference).await?;
            let new = Recipe { snapshot, ..Recipe::clone(&pool.spec().recipe) };
            recipe = Some(new.check(host).await.map(|()| Arc::new(new))?);
        }
        let old = pool.spec();
        let new = Spec {
            recipe: recipe.unwrap_or(old.recipe.clone()),
            size: size.unwrap_or(old.size),
            service: None,
        };
        pool.set(new.clone())?;
        if request.wait
            && let Err(error) = pool.filled().await
        {
            // What another caller has changed since stays.
            let now = pool.spec();
            pool.set(Spec {
                recipe: if Arc::ptr_eq(&now.recipe, &new.recipe) { old.recipe } else { now.recipe },
                size: if now.size == new.size { old.size } else { now.size },
                service: None,
            })?;
            return Err(error);
        }
        Ok(pool.info())
    }

    pub async fn take(
        &self,
        host: &Arc<Host>,
        name: &Name,
        instance: Instance,
        watch: Stopwatch,
    ) -> Result<Taken> {
        let pool = self.get(name)?;
        pool.take(host, &pool.spec(), &instance, watch).await
    }

    /// The VMs that were taken go on.
    pub async fn remove(&self, name: &Name) -> Result<()> {
        self.discard(&self.get(name)?).await
    }

    async fn discard(&self, pool: &Arc<Pool>) -> Result<()> {
        self.forget(pool)?;
        pool.drain().await;
        Ok(())
    }

    /// Frees its name. Its VMs go when it is drained.
    pub fn forget(&self, pool: &Arc<Pool>) -> Result<()> {
        let mut pools = self.0.lock();
        if pools.get(&pool.name).is_some_and(|own| Arc::ptr_eq(own, pool)) {
            pool.erase()?;
            pools.remove(&pool.name);
        }
        Ok(())
    }

    fn get(&self, name: &Name) -> Result<Arc<Pool>> {
        let pool = self.0.lock().get(name).cloned().filter(|pool| pool.spec().service.is_none());
        pool.ok_or_else(|| Error::UnknownPool(name.clone()))
    }
}

fn check_free(pools: &BTreeMap<Name, Arc<Pool>>, name: &Name) -> Result<()> {
    match pools.get(name).map(|pool| pool.spec().service) {
        Some(Some(_)) => Err(Error::ServiceExists(name.clone())),
        Some(None) => Err(Error::PoolExists(name.clone())),
        None => Ok(()),
    }
}

fn check_size(size: u32) -> Result<u32> {
    let problem = || Error::Invalid(format!("a pool holds at most {MAX_COUNT} VMs"));
    Some(size).filter(|&size| size <= MAX_COUNT).ok_or_else(problem)
}
