//! The two ends of a pooled VM's start: up to its pause, and from its take.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use mvm_snapshotter::Contents;
use mvm_store::{Hold, Labels, Manifest, MapRoot, Name, Snapshot, SnapshotId, Store, StoreConfig};
use serde::{Deserialize, Serialize};

use super::instance::Settings;
use super::restore::Restorable;
use super::{clones, vmm};
use crate::error::{Error, Result};
use crate::host::Host;
use crate::lease_check::Start;
use crate::stopwatch::Stopwatch;
use crate::types::{GuestRequest, Instance, Prefetch, Restored};
use crate::vm::{Question, Record, Reservation, Vm};

/// How a pool's VMs are made.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Recipe {
    pub snapshot: Pinned,
    pub prefetch: Prefetch,
    pub warm: Option<GuestRequest>,
    pub timeout_ms: Option<u64>,
    pub fault_timeout_ms: Option<u64>,
}

/// A snapshot's content, which stays whatever becomes of its name.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Pinned {
    pub name: Name,
    pub id: SnapshotId,
    pub has_agent: bool,
    store: StoreConfig,
    maps: BTreeMap<String, MapRoot>,
    payload: Vec<u8>,
}

impl Pinned {
    pub async fn find(store: &Store, reference: &Name) -> Result<Self> {
        let snapshot = store.find(reference).await?;
        let (has_agent, Snapshot { name, manifest }) =
            (Contents::of(&snapshot)?.layout.has_agent, snapshot);
        let (id, store) = (manifest.id(), store.config().clone());
        Ok(Self {
            name,
            id,
            has_agent,
            store,
            maps: manifest.maps,
            payload: manifest.payload.into(),
        })
    }

    pub fn store(&self) -> &StoreConfig {
        &self.store
    }

    /// Whether `vm` is of this snapshot, and reads it from this store with these credentials.
    pub fn is_source_of(&self, vm: &Vm) -> bool {
        vm.descends_from(self.id, &self.store)
    }

    /// Keeps its data in the store, even while no VM of it runs.
    pub async fn hold(&self, host: &Host) -> Result<Hold> {
        Ok(host.stores.open(&self.store).await?.hold(self.maps.values()))
    }

    async fn restorable(&self, host: &Host) -> Result<Restorable> {
        let (maps, payload) = (self.maps.clone(), self.payload.clone().into());
        let manifest = Manifest {
            created: SystemTime::now(),
            parent: None,
            labels: Labels::default(),
            maps,
            payload,
        };
        let store = host.stores.open(&self.store).await?;
        Restorable::new(host, store, &Snapshot { name: self.name.clone(), manifest }).await
    }
}

impl Recipe {
    /// Refuses what no refill could make.
    pub async fn check(&self, host: &Host) -> Result<()> {
        self.prepare(host).await?;
        host.lease_checks.require(host, &self.snapshot.store, Start::FromStore).await
    }

    async fn prepare(&self, host: &Host) -> Result<(Restorable, Settings, Option<Question>)> {
        let restorable = self.snapshot.restorable(host).await?;
        let has_agent = restorable.plan.layout.has_agent;
        let warm =
            self.warm.as_ref().map(|request| Question::new(request, self.timeout_ms, has_agent));
        let (ready_timeout_ms, fault_timeout_ms) = (self.timeout_ms, self.fault_timeout_ms);
        let instance = Instance { ready_timeout_ms, fault_timeout_ms, ..Instance::default() };
        Ok((restorable, Settings::new(instance, 1, has_agent, &host.home)?, warm.transpose()?))
    }
}

/// Makes a paused VM for a pool.
pub(crate) async fn stand_by(host: &Host, pool: &Name, recipe: &Recipe) -> Result<Arc<Vm>> {
    let (restorable, settings, warm) = recipe.prepare(host).await?;
    let mut blueprint = restorable.open(host, recipe.prefetch.into(), None).await?;
    blueprint.starts_paused = warm.is_none();
    let (place, mut watch) = (host.backstage.reserve_like(pool.as_str())?, Stopwatch::start());
    let (vm, pending) = vmm::start(host, place, &blueprint, &settings, &mut watch).await?;
    let prepared = async {
        if let Some(question) = &warm {
            clones::finish(&vm, &settings, pending, watch, None).await?;
            vm.ask(question).await?;
            // It waits as it would in a snapshot, so its take is like a restore.
            let _seal = vm.seal().await?;
            vm.call("pause", |vmm| vmm.pause()).await?;
        }
        vm.update(|record| (record.pool, record.is_starting) = (Some(pool.clone()), false))
    };
    match prepared.await {
        Ok(()) => Ok(vm),
        Err(error) => {
            vm.stop().await;
            Err(error)
        }
    }
}

/// A request to take a VM, which has been checked and has its name.
pub(crate) struct Claim {
    settings: Settings,
    place: Reservation,
}

impl Claim {
    pub fn new(host: &Host, pool: &Name, mut instance: Instance, recipe: &Recipe) -> Result<Self> {
        if instance.fault_timeout_ms.is_some_and(|given| Some(given) != recipe.fault_timeout_ms) {
            return Err(Error::Invalid(
                "a pooled VM keeps the --fault-timeout of `mvm pool create`".to_owned(),
            ));
        }
        instance.fault_timeout_ms = recipe.fault_timeout_ms;
        let settings = Settings::new(instance, 1, recipe.snapshot.has_agent, &host.home)?;
        let place = clones::reserve(host, &settings, None, pool)?.remove(0);
        Ok(Self { settings, place })
    }

    pub fn for_service(mut self, name: &Name) -> Self {
        self.settings.service = Some(name.clone());
        self
    }

    /// One that was made while confinement was off will not do once that is on.
    pub fn accepts(&self, member: &Vm) -> bool {
        !(self.settings.config.confine && member.record().confinement.protections.is_empty())
    }

    /// Gives a pooled VM its name and identity, and runs it. If the request is at fault, the VM goes
    /// to `unused` as it was.
    pub async fn fill(
        self,
        host: &Arc<Host>,
        member: Arc<Vm>,
        unused: impl FnOnce(Arc<Vm>),
        mut watch: Stopwatch,
    ) -> Result<Restored> {
        let Self { settings, place } = self;
        let (links, pending) = match settings.connect(&member.dir).await {
            Ok(connected) => connected,
            Err(error) => {
                unused(member);
                return Err(error);
            }
        };
        // From this rename on, no service would put it back in the pool.
        let vm = place.receive(member).await?;
        watch.lap("prepare");
        let resumed = async {
            vm.call("resume", |vmm| vmm.relink(links)).await?;
            watch.lap("start");
            vm.update(|record| {
                let new = settings.record(
                    (record.pid, record.confinement.clone()),
                    record.descent.clone(),
                    &pending,
                );
                *record = Record { fault_timeout: record.fault_timeout, ..new };
            })
        };
        if let Err(error) = resumed.await {
            vm.stop().await;
            return Err(error);
        }
        vm.watch_expiry();
        let restored = clones::finish(&vm, &settings, pending, watch, None).await?;
        crate::wishes::listen(host, &vm);
        host.metrics.note_start("take", &restored);
        Ok(restored)
    }

    /// Restores a VM, for want of a pooled one.
    pub async fn restore(
        self,
        host: &Arc<Host>,
        recipe: &Recipe,
        mut watch: Stopwatch,
    ) -> Result<Restored> {
        let blueprint = recipe
            .snapshot
            .restorable(host)
            .await?
            .open(host, recipe.prefetch.into(), None)
            .await?;
        watch.lap("bases");
        Ok(clones::start_all(host, vec![self.place], &blueprint, &self.settings, watch)
            .await?
            .remove(0))
    }
}
