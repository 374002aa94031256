//! All that the service's requests share.

use std::path::PathBuf;
use std::sync::Arc;

use mvm_snapshotter::HostCpu;
use mvm_store::Stores;
use tokio::sync::{Notify, OnceCell, RwLock};
use tokio::task::spawn_blocking;

use crate::error::{Error, Result};
use crate::launch::Spares;
use crate::ledger::Ledger;
use crate::pager::Pager;
use crate::pool::Pools;
use crate::vm::Registry;
use crate::{Config, Home};

pub(crate) struct Host {
    pub home: Home,
    /// This program. It is looked up at the start, since the path changes with an upgrade.
    own: PathBuf,
    pub stores: Stores,
    pub vms: Arc<Registry>,
    /// The VMs of pools, and those that are being recorded or are about to replace another.
    pub backstage: Arc<Registry>,
    pub spares: Spares,
    pub ledger: Ledger,
    pub pools: Pools,
    pub pager: Pager,
    pub shutdown: Notify,
    /// Shared by all who write to a store. The service leaves only when they are done.
    pub writes: RwLock<()>,
    cpu: OnceCell<HostCpu>,
}

impl Host {
    pub fn new(home: Home) -> Result<Self> {
        let own = std::env::current_exe().map_err(Error::system("find mvm's programs"))?;
        Ok(Self {
            stores: Stores::new(home.chunk_cache()),
            vms: Arc::new(Registry::new(home.vms())),
            backstage: Arc::new(Registry::new(home.backstage())),
            spares: Spares::default(),
            ledger: Ledger::default(),
            pools: Pools::default(),
            pager: Pager::new(own.with_file_name("mvm-uffd-handler"), home.clone()),
            shutdown: Notify::new(),
            cpu: OnceCell::new(),
            writes: RwLock::new(()),
            home,
            own,
        })
    }

    /// One of the programs that are installed beside this one.
    pub fn program(&self, name: &str) -> PathBuf {
        self.own.with_file_name(name)
    }

    /// Reads `config.toml`, and applies what has changed of the host's own settings.
    pub async fn config(&self) -> Result<Config> {
        let config = Config::load(&self.home)?;
        self.stores.tune(&config.limits.tuning);
        self.pager.tune(&config.limits).await;
        Ok(config)
    }

    /// A failure is not remembered, so granting access to KVM needs no restart.
    pub async fn cpu(&self) -> Result<&HostCpu> {
        self.cpu.get_or_try_init(async || Ok(spawn_blocking(HostCpu::probe).await??)).await
    }
}
