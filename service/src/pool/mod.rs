//! Pools of VMs that are restored and paused, and are each handed out once.
//!
//! A pool is a file, and its VMs lie backstage with its name in their records. So the next service
//! finds both.

mod members;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs;
use std::sync::Arc;

use mvm_store::{Name, Store};
use parking_lot::Mutex;

use self::members::{Pool, Spec};
use crate::error::{Error, Result};
use crate::host::Host;
use crate::launch::{Claim, Pinned, Recipe};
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
            match Spec::read(&entry.path()) {
                Ok(spec) => drop(self.0.lock().insert(name.clone(), Pool::new(host, name, spec))),
                Err(error) => tracing::error!(
                    "leaving the pool {name} out, since its file cannot be read: {error}"
                ),
            }
        }
        for vm in host.backstage.all() {
            match vm.record().pool.and_then(|name| self.get(&name).ok()) {
                Some(pool) => pool.add(vm).await,
                None => vm.stop().await,
            }
        }
        self.0.lock().values().for_each(|pool| pool.keep_full(host));
        Ok(())
    }

    pub fn list(&self) -> Vec<PoolInfo> {
        self.0.lock().values().map(|pool| pool.info()).collect()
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
        let spec = Spec { recipe: Arc::new(recipe), size };
        let pool = Pool::new(host, name.clone(), spec.clone());
        match self.0.lock().entry(name.clone()) {
            Entry::Occupied(_) => return Err(Error::PoolExists(name)),
            Entry::Vacant(free) => pool.set(spec).map(|()| free.insert(pool.clone()))?,
        };
        pool.keep_full(host);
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
        let new =
            Spec { recipe: recipe.unwrap_or(old.recipe.clone()), size: size.unwrap_or(old.size) };
        pool.set(new.clone())?;
        if request.wait
            && let Err(error) = pool.filled().await
        {
            // What another caller has changed since stays.
            let now = pool.spec();
            pool.set(Spec {
                recipe: if Arc::ptr_eq(&now.recipe, &new.recipe) { old.recipe } else { now.recipe },
                size: if now.size == new.size { old.size } else { now.size },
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
        let recipe = pool.spec().recipe;
        loop {
            let claim = Claim::new(host, name, instance.clone(), &recipe)?;
            let Some(member) = pool.pop() else {
                return Ok(Taken {
                    vm: claim.restore(host, &recipe, watch).await?,
                    from_pool: false,
                });
            };
            if !claim.accepts(&member) {
                member.stop().await;
                continue;
            }
            match claim.fill(host, member, |unused| pool.put_back(unused), watch.clone()).await {
                // It had died in the pool, just now.
                Err(Error::VmEnded { .. }) => {}
                other => return other.map(|vm| Taken { vm, from_pool: true }),
            }
        }
    }

    /// The VMs that were taken go on.
    pub async fn remove(&self, name: &Name) -> Result<()> {
        self.discard(&self.get(name)?).await
    }

    async fn discard(&self, pool: &Arc<Pool>) -> Result<()> {
        {
            let mut pools = self.0.lock();
            if pools.get(&pool.name).is_some_and(|own| Arc::ptr_eq(own, pool)) {
                pool.erase()?;
                pools.remove(&pool.name);
            }
        }
        pool.drain().await;
        Ok(())
    }

    fn get(&self, name: &Name) -> Result<Arc<Pool>> {
        self.0.lock().get(name).cloned().ok_or_else(|| Error::UnknownPool(name.clone()))
    }
}

fn check_size(size: u32) -> Result<u32> {
    let problem = || Error::Invalid(format!("a pool holds at most {MAX_COUNT} VMs"));
    Some(size).filter(|&size| size <= MAX_COUNT).ok_or_else(problem)
}
