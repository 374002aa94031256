//! All that the service's requests share.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use mvm_snapshotter::HostCpu;
use mvm_store::Stores;
use tokio::sync::{Notify, OnceCell, RwLock, watch};
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use crate::error::{Error, Result};
use crate::launch::Spares;
use crate::lease_check::LeaseChecks;
use crate::ledger::Ledger;
use crate::metrics::Metrics;
use crate::pager::{Pager, Program};
use crate::pool::Pools;
use crate::proxy::Services;
use crate::record_key::RecordKey;
use crate::vm::Registry;
use crate::{Config, Home, Options};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    Serving,
    /// Its health check fails, and its services finish their requests.
    Draining,
    /// The API takes no more connections, and calls that only wait are ended.
    Leaving,
}

pub(crate) struct Host {
    pub home: Home,
    /// This program. It is looked up at the start, since the path changes with an upgrade.
    own: PathBuf,
    pub stores: Stores,
    pub record_key: Arc<RecordKey>,
    pub vms: Arc<Registry>,
    /// Spares, the VMs of pools, and those that are being recorded or are about to replace another.
    pub backstage: Arc<Registry>,
    pub spares: Spares,
    pub ledger: Ledger,
    pub lease_checks: LeaseChecks,
    pub pools: Pools,
    pub services: Services,
    pub pager: Pager,
    pub metrics: Metrics,
    pub shutdown: Notify,
    pub is_on_demand: bool,
    pub drain_timeout: Duration,
    drain_deadline: OnceLock<Instant>,
    stage: watch::Sender<Stage>,
    /// Shared by all who write to a store. The service leaves only when they are done.
    pub writes: RwLock<()>,
    cpu: OnceCell<HostCpu>,
}

impl Host {
    pub fn new(home: Home, options: Options) -> Result<Self> {
        let own = std::env::current_exe().map_err(Error::system("find mvm's programs"))?;
        let handler = Program {
            path: own.with_file_name("mvm-uffd-handler"),
            environment: options.handler_environment,
        };
        let record_key = Arc::new(RecordKey::new(home.record_key()));
        Ok(Self {
            stores: Stores::new(home.chunk_cache())
                .remembering_in(home.known_stores())
                .waiting_out_throttling(),
            vms: Arc::new(Registry::new(home.vms(), record_key.clone())),
            backstage: Arc::new(Registry::new(home.backstage(), record_key.clone())),
            record_key,
            spares: Spares::default(),
            ledger: Ledger::default(),
            lease_checks: LeaseChecks::default(),
            pools: Pools::default(),
            services: Services::default(),
            pager: Pager::new(handler, home.clone()),
            metrics: Metrics::default(),
            is_on_demand: options.is_on_demand,
            drain_timeout: options.drain_timeout,
            drain_deadline: OnceLock::new(),
            stage: watch::Sender::new(Stage::Serving),
            shutdown: Notify::new(),
            cpu: OnceCell::new(),
            writes: RwLock::new(()),
            home,
            own,
        })
    }

    /// Returns when the drain must be over, which a second call does not put off.
    pub fn begin_drain(&self) -> Instant {
        *self.drain_deadline.get_or_init(|| {
            tracing::info!("draining");
            self.enter(Stage::Draining);
            Instant::now() + self.drain_timeout
        })
    }

    pub fn enter(&self, stage: Stage) {
        self.stage.send_modify(|now| *now = stage.max(*now));
    }

    pub fn is_draining(&self) -> bool {
        *self.stage.borrow() >= Stage::Draining
    }

    pub async fn leaving(&self) {
        let _ = self.stage.subscribe().wait_for(|&stage| stage == Stage::Leaving).await;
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
