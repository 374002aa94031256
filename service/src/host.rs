//! All that the service's requests share.

use std::path::PathBuf;
use std::sync::Arc;

use mvm_snapshotter::HostCpu;
use mvm_store::Stores;
use tokio::sync::{Notify, OnceCell};
use tokio::task::spawn_blocking;

use crate::Home;
use crate::error::{Error, Result};
use crate::pager::Pager;
use crate::vm::Registry;

pub(crate) struct Host {
    pub home: Home,
    pub vmm_program: PathBuf,
    pub stores: Stores,
    pub vms: Arc<Registry>,
    pub pager: Pager,
    pub shutdown: Notify,
    cpu: OnceCell<HostCpu>,
}

impl Host {
    pub fn new(home: Home) -> Result<Self> {
        // Looked up now, because the path changes once an upgrade has replaced this program.
        let own = std::env::current_exe().map_err(Error::system("find mvm's programs"))?;
        Ok(Self {
            vmm_program: own.with_file_name("mvm-vmm"),
            stores: Stores::new(home.chunk_cache()),
            vms: Arc::new(Registry::new(home.vms())),
            pager: Pager::new(own.with_file_name("mvm-uffd-handler"), home.clone()),
            shutdown: Notify::new(),
            cpu: OnceCell::new(),
            home,
        })
    }

    /// A failure is not remembered, so granting access to KVM needs no restart.
    pub async fn cpu(&self) -> Result<&HostCpu> {
        self.cpu.get_or_try_init(async || Ok(spawn_blocking(HostCpu::probe).await??)).await
    }
}
