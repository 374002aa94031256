//! Builds the daemon's components, connects them, and has them adopt what an earlier daemon left.

use std::path::PathBuf;
use std::sync::Arc;

use axum::extract::FromRef;
use mvm_crypto::RecordKey;
use mvm_pools::{Pools, Services};
use mvm_runtime::{
    Authority, BootPaths, Capturer, HandlerProgram, HostCpuProbe, Launcher, MemoryPressureMonitor,
    Pager,
};
use mvm_runtime::{Lifecycle, Pins, Volumes};
use mvm_runtime::{MemoryLedger, Registry, SettingsSource, Spares, StoreWrites, VmFolders};
use mvm_store::Stores;
use tokio::sync::mpsc;

use crate::config::{Config, LiveConfig};
use crate::error::Result;
use crate::metrics::Metrics;
use crate::shutdown::ShutdownState;
use crate::{Home, Options};

/// The facts about this process that the API reports.
pub(crate) struct DaemonFacts {
    /// Whether a command started the daemon because none was running.
    pub is_on_demand: bool,
    pub vmm_program: PathBuf,
}

/// Defines `Components`, from which a route extracts just those that it uses, as `State<Arc<T>>`.
macro_rules! components {
    ($($field:ident: $type:ty,)*) => {
        /// The router's state. No handler takes it whole.
        #[derive(Clone)]
        pub(crate) struct Components {
            $(pub $field: Arc<$type>,)*
        }

        $(impl FromRef<Components> for Arc<$type> {
            fn from_ref(components: &Components) -> Self {
                components.$field.clone()
            }
        })*
    };
}

components! {
    facts: DaemonFacts,
    config: LiveConfig,
    shutdown: ShutdownState,
    metrics: Metrics,
    stores: Stores,
    writes: StoreWrites,
    cpu: HostCpuProbe,
    pager: Pager,
    spares: Spares,
    registry: Registry,
    launcher: Launcher,
    capturer: Capturer,
    lifecycle: Lifecycle,
    volumes: Volumes,
    pools: Pools,
    services: Services,
}

/// Returns once the VMs, pools and services have been adopted, and their background tasks run.
pub(crate) async fn start(home: Home, options: Options) -> Result<Components> {
    // mvm's other programs lie beside this one. Its path is looked up now, since an upgrade
    // replaces the file.
    let exe = std::env::current_exe().map_err(mvm_runtime::Error::system("find mvm's programs"))?;
    let facts = DaemonFacts {
        is_on_demand: options.is_on_demand,
        vmm_program: exe.with_file_name("mvm-vmm"),
    };
    let settings = {
        let home = home.clone();
        SettingsSource::new(move || Ok(Config::load(&home)?.host))
    };
    let stores = Stores::new(home.chunk_cache()).remembering_in(home.known_stores());
    let stores = Arc::new(stores.waiting_out_throttling());
    let pager = Arc::new(Pager::new(HandlerProgram {
        path: exe.with_file_name("mvm-uffd-handler"),
        environment: options.handler_environment,
        socket: home.handler_socket(),
        log: home.log(),
        chunk_cache: home.chunk_cache(),
        learned_cache: home.learned_cache(),
        known_stores: home.known_stores(),
    }));
    let record_key = Arc::new(RecordKey::new(home.record_key()));
    let folders =
        VmFolders { named: home.vms(), unnamed: home.unnamed_vms(), volumes: home.claims() };
    let (registry, notices) =
        Registry::new(folders, record_key.clone(), Authority::new(home.authority_key()));
    let registry = Arc::new(registry);
    let (metrics, writes, cpu): (Arc<Metrics>, Arc<StoreWrites>, Arc<HostCpuProbe>) =
        Default::default();
    let spares =
        Arc::new(Spares::new(facts.vmm_program.clone(), home.unnamed_vms(), settings.clone()));
    let volumes =
        Arc::new(Volumes::adopt(registry.clone(), stores.clone(), writes.clone(), home.scratch())?);
    let ledger = Arc::new(MemoryLedger::default());
    // Passes each VM whose guest has become ready to the task that serves guests' own snapshot and
    // fork requests.
    let (ready_vms, ready_vm_receiver) = mpsc::unbounded_channel();
    let launcher = Arc::new(Launcher {
        registry: registry.clone(),
        spares: spares.clone(),
        preloaded: Default::default(),
        pager: pager.clone(),
        ledger: ledger.clone(),
        stores: stores.clone(),
        volumes: volumes.clone(),
        cpu: cpu.clone(),
        plans: Default::default(),
        lease_checks: Default::default(),
        settings: settings.clone(),
        boot_paths: BootPaths {
            agent: exe.with_file_name("mvm-agent"),
            kernel_cache: home.kernel_cache(),
            scratch: home.scratch(),
        },
        observer: metrics.clone(),
        ready_vms,
    });
    let capturer = Arc::new(Capturer {
        stores: stores.clone(),
        writes: writes.clone(),
        observer: metrics.clone(),
        registry: registry.clone(),
        scratch: home.scratch(),
    });
    let pins = Pins::new(home.pins(), registry.clone(), stores.clone());
    let lifecycle =
        Arc::new(Lifecycle { launcher: launcher.clone(), capturer: capturer.clone(), pins });
    let config =
        Arc::new(LiveConfig { home: home.clone(), stores: stores.clone(), pager: pager.clone() });

    // A mistake in the config file does not stop the daemon here. The next request reports it.
    let _ = config.reload().await;
    // Asks KVM about the CPU in advance, so that the first start does not wait for the answer.
    let probe = cpu.clone();
    tokio::spawn(async move { probe.get().await.map(drop) });
    home.migrate()?;
    mvm_runtime::adopt_all(&launcher).await?;
    // The monitor also resumes the VMs that an earlier daemon paused for lack of memory.
    tokio::spawn(
        MemoryPressureMonitor {
            registry: registry.clone(),
            ledger,
            pager: pager.clone(),
            settings,
        }
        .run(),
    );
    let pools = Arc::new(
        Pools::adopt(launcher.clone(), &registry, &stores, home.pools(), record_key).await?,
    );
    let services = Arc::new(
        Services::adopt(pools.clone(), launcher.clone(), &registry, metrics.clone()).await,
    );
    tokio::spawn(mvm_runtime::serve_guest_actions(
        ready_vm_receiver,
        launcher.clone(),
        capturer.clone(),
    ));
    tokio::spawn(lifecycle.clone().supervise(notices));
    let (supervisor, maintainer) = (pager.clone(), spares.clone());
    tokio::spawn(async move { tokio::join!(supervisor.supervise(), maintainer.maintain()) });
    let preloader = launcher.clone();
    tokio::spawn(async move { preloader.maintain_preloaded().await });

    let (facts, shutdown) = (Arc::new(facts), Arc::new(ShutdownState::new(options.drain_timeout)));
    Ok(Components {
        facts,
        config,
        shutdown,
        metrics,
        stores,
        writes,
        cpu,
        pager,
        spares,
        registry,
        launcher,
        capturer,
        lifecycle,
        volumes,
        pools,
        services,
    })
}
