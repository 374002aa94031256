//! Pools of VMs that are restored and paused ahead of time, and are each handed out once.
//!
//! A pool is a file, and its VMs are unnamed VMs with the pool's name in their records. So the next
//! daemon finds both.

mod file;
mod handle;
mod members;
mod owner;

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use futures::future::join_all;
use mvm_api::{CreatePool, Instance, MAX_COUNT, Name, PoolInfo, Taken, UpdatePool};
use mvm_crypto::RecordKey;
use mvm_runtime::{Launcher, PinnedSnapshot, Registry, StandbySpec, Stopwatch, Vm};
use mvm_store::{Store, StoreConfig, Stores};
use parking_lot::Mutex;
use tokio::sync::mpsc;

use self::file::PoolFile;
pub(crate) use self::handle::Pool;
use self::owner::Owner;
use crate::error::{Error, Result};
use crate::spec::PoolSpec;

type ByName = BTreeMap<Name, Pool>;

/// The list of this host's pools. It includes the pools of services, which share one set of names with
/// the plain pools. The public methods see only the plain ones.
pub struct Pools {
    launcher: Arc<Launcher>,
    /// The folder with a file for each pool.
    folder: PathBuf,
    key: Arc<RecordKey>,
    pools: Arc<Mutex<ByName>>,
}

impl Pools {
    /// Starts a pool for each file in `folder`. The VMs must have been adopted. Each standby VM goes to
    /// its pool, or is stopped if it has none.
    pub async fn adopt(
        launcher: Arc<Launcher>,
        registry: &Registry,
        stores: &Stores,
        folder: PathBuf,
        key: Arc<RecordKey>,
    ) -> Result<Self> {
        let entries = fs::read_dir(&folder).map_err(mvm_runtime::Error::file("list", &folder))?;
        let mut standbys = registry.unnamed();
        let own = Self { launcher, folder, key, pools: Arc::default() };
        for entry in entries.flatten() {
            let file_name = entry.file_name().to_string_lossy().into_owned();
            let Ok(name) = file_name.parse::<Name>() else {
                if mvm_files::is_temporary(&file_name) {
                    let _ = fs::remove_file(entry.path());
                }
                continue;
            };
            match own.file(&name).load() {
                Ok(spec) => {
                    mvm_runtime::note_store_in_use(stores, spec.standby.snapshot.store()).await;
                    let members =
                        standbys.extract_if(.., |vm| vm.view().standby_group() == Some(&name));
                    own.spawn(&mut own.pools.lock(), name.clone(), spec, members.collect());
                }
                Err(error) => {
                    tracing::error!(
                        "leaving the pool {name} out, since its file cannot be read: {error}"
                    );
                }
            }
        }
        join_all(standbys.iter().map(Vm::stop)).await;
        Ok(own)
    }

    pub fn list(&self) -> Vec<PoolInfo> {
        self.all().iter().filter(|pool| pool.spec().service.is_none()).map(Pool::info).collect()
    }

    pub fn inspect(&self, name: &Name) -> Result<PoolInfo> {
        Ok(self.get(name)?.info())
    }

    /// The store of each pool and service, with a description of its user such as "the pool ci".
    pub fn stores_in_use(&self) -> Vec<(String, StoreConfig)> {
        let describe = |pool: Pool| {
            let spec = pool.spec();
            let kind = if spec.service.is_some() { "service" } else { "pool" };
            (format!("the {kind} {}", pool.name), spec.standby.snapshot.store().clone())
        };
        self.all().into_iter().map(describe).collect()
    }

    pub async fn create(&self, store: &Store, request: CreatePool) -> Result<PoolInfo> {
        let CreatePool { name, snapshot, size, warm, timeout_ms, fault_timeout_ms, prefetch, wait } =
            request;
        let (size, snapshot) = (check_size(size)?, PinnedSnapshot::find(store, &snapshot).await?);
        let standby = StandbySpec { snapshot, prefetch, warm, timeout_ms, fault_timeout_ms };
        self.launcher.check_standby(&standby).await?;
        let pool =
            self.insert(name, PoolSpec { standby: Arc::new(standby), size, service: None })?;
        if wait && let Err(error) = pool.wait_until_full().await {
            pool.remove().await?;
            return Err(error);
        }
        Ok(pool.info())
    }

    pub async fn update(
        &self,
        store: &Store,
        name: &Name,
        request: UpdatePool,
    ) -> Result<PoolInfo> {
        let (pool, size) = (self.get(name)?, request.size.map(check_size).transpose()?);
        let mut standby = None;
        if let Some(reference) = &request.snapshot {
            let snapshot = PinnedSnapshot::find(store, reference).await?;
            let new = StandbySpec { snapshot, ..StandbySpec::clone(&pool.spec().standby) };
            self.launcher.check_standby(&new).await?;
            standby = Some(Arc::new(new));
        }
        let apply = move |now: &PoolSpec| PoolSpec {
            standby: standby.unwrap_or(now.standby.clone()),
            size: size.unwrap_or(now.size),
            service: None,
        };
        let (old, new) = pool.edit(apply).await?;
        if request.wait
            && let Err(error) = pool.wait_until_full().await
        {
            // The update is undone, but what another caller has changed since stays.
            let undo = move |now: &PoolSpec| PoolSpec {
                standby: if Arc::ptr_eq(&now.standby, &new.standby) {
                    old.standby
                } else {
                    now.standby.clone()
                },
                size: if now.size == new.size { old.size } else { now.size },
                service: None,
            };
            pool.edit(undo).await?;
            return Err(error);
        }
        Ok(pool.info())
    }

    pub async fn take(&self, name: &Name, instance: Instance, watch: Stopwatch) -> Result<Taken> {
        let pool = self.get(name)?;
        let (started, from_pool) = pool.take(&pool.spec(), &instance, watch).await?;
        Ok(Taken { vm: started.reply, from_pool })
    }

    /// Returns when the pool's VMs are gone. The VMs that were taken from it go on.
    pub async fn remove(&self, name: &Name) -> Result<()> {
        self.get(name)?.remove().await
    }

    pub(crate) fn all(&self) -> Vec<Pool> {
        self.pools.lock().values().cloned().collect()
    }

    /// Fails if a pool or a service has this name.
    pub(crate) fn check_free(&self, name: &Name) -> Result<()> {
        check_free(&self.pools.lock(), name)
    }

    /// Writes a new pool's file, and starts to fill the pool.
    pub(crate) fn insert(&self, name: Name, spec: PoolSpec) -> Result<Pool> {
        let mut pools = self.pools.lock();
        check_free(&pools, &name)?;
        self.file(&name).write(&spec)?;
        Ok(self.spawn(&mut pools, name, spec, Vec::new()))
    }

    /// Lists a pool, and starts its owner task.
    fn spawn(&self, pools: &mut ByName, name: Name, spec: PoolSpec, members: Vec<Vm>) -> Pool {
        let ((commands, receiver), launcher) = (mpsc::unbounded_channel(), self.launcher.clone());
        let owner = Owner::new(name.clone(), self.file(&name), spec, members, launcher.clone());
        let pool = Pool { name: name.clone(), commands, views: owner.views(), launcher };
        pools.insert(name.clone(), pool.clone());
        let pools = self.pools.clone();
        tokio::spawn(owner.run(receiver, move || drop(pools.lock().remove(&name))));
        pool
    }

    fn get(&self, name: &Name) -> Result<Pool> {
        let pool = self.pools.lock().get(name).cloned();
        pool.filter(|pool| pool.spec().service.is_none())
            .ok_or_else(|| Error::UnknownPool(name.clone()))
    }

    fn file(&self, name: &Name) -> PoolFile {
        PoolFile { path: self.folder.join(name.as_str()), key: self.key.clone() }
    }
}

fn check_free(pools: &ByName, name: &Name) -> Result<()> {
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
