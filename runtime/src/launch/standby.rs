//! Standby VMs: clones that are restored and paused ahead of time, and get a name when they are taken.

use std::collections::BTreeMap;
use std::time::SystemTime;

use mvm_api::{GuestRequest, Instance, Name, Prefetch, SnapshotId};
use mvm_snapshotter::Contents;
use mvm_store::{Hold, Labels, Manifest, MapRoot, Snapshot, Store, StoreConfig};
use serde::{Deserialize, Serialize};

use super::Launcher;
use super::instance::InstanceSettings;
use super::restore::{Restorable, handler_prefetch};
use super::start::{Cancelled, MachineSource, Start, Started, cancellation};
use crate::error::{Error, Result};
use crate::guest::{CheckedRequest, QuiesceGuard};
use crate::lease_check::History;
use crate::observer::StartKind;
use crate::stopwatch::Stopwatch;
use crate::vm::{Reservation, Vm};

/// How standby VMs are made. It is stored, so new fields need defaults.
#[derive(Clone, Serialize, Deserialize)]
pub struct StandbySpec {
    pub snapshot: PinnedSnapshot,
    pub prefetch: Prefetch,
    /// A request that each VM answers before it is paused, so that its pages are mapped.
    pub warm: Option<GuestRequest>,
    /// The time for getting ready, and for answering `warm`.
    pub timeout_ms: Option<u64>,
    pub fault_timeout_ms: Option<u64>,
}

/// A copy of a snapshot's manifest. It can be restored even after its name is removed or reused.
#[derive(Clone, Serialize, Deserialize)]
pub struct PinnedSnapshot {
    pub name: Name,
    pub id: SnapshotId,
    pub has_agent: bool,
    store: StoreConfig,
    maps: BTreeMap<String, MapRoot>,
    payload: Vec<u8>,
}

/// A request for one VM of a [`StandbySpec`]. It has been checked, and holds the VM's name.
pub struct StandbyRequest {
    settings: InstanceSettings,
    place: Reservation,
}

impl PinnedSnapshot {
    pub async fn find(store: &Store, reference: &Name) -> Result<Self> {
        let snapshot = store.find(reference).await?;
        let has_agent = Contents::of(&snapshot)?.layout.has_agent;
        let (Snapshot { name, manifest }, store) = (snapshot, store.config().clone());
        let (id, Manifest { maps, payload, .. }) = (manifest.id(), manifest);
        Ok(Self { name, id, has_agent, store, maps, payload: payload.into() })
    }

    pub fn store(&self) -> &StoreConfig {
        &self.store
    }

    /// Whether `vm` is a clone of this snapshot, and reads it from this store with these credentials.
    pub fn is_source_of(&self, vm: &Vm) -> bool {
        let source = &vm.view().record.source;
        source.snapshot_id() == Some(self.id) && source.store.as_ref() == Some(&self.store)
    }
}

impl StandbyRequest {
    /// Whether `standby` can serve this request. One that was made while confinement was off cannot
    /// once confinement is on.
    pub fn accepts(&self, standby: &Vm) -> bool {
        !(self.settings.host.confine && standby.view().record.confinement.protections.is_empty())
    }
}

impl Launcher {
    /// Keeps a snapshot's data in its store while the result lives, even if no VM of it runs.
    pub async fn hold(&self, snapshot: &PinnedSnapshot) -> Result<Hold> {
        Ok(self.stores.open(&snapshot.store).await?.hold(snapshot.maps.values()))
    }

    /// Fails if `make_standby` could never succeed with `spec` on this host.
    pub async fn check_standby(&self, spec: &StandbySpec) -> Result<()> {
        let (snapshot, settings, _) = self.plan_standby(spec).await?;
        self.lease_checks.require(&snapshot.store, History::Unknown, &settings.host).await
    }

    /// Makes an unnamed, paused VM. It carries the label `group`, by which the next daemon finds it.
    pub async fn make_standby(
        &self,
        group: &Name,
        spec: &StandbySpec,
        mut cancelled: Cancelled<'_>,
    ) -> Result<Vm> {
        let prepare = async {
            let (snapshot, settings, warm) = self.plan_standby(spec).await?;
            let prefetch = handler_prefetch(spec.prefetch);
            let template = self.template(snapshot, prefetch, None, &settings.host).await?;
            Ok::<_, Error>((template, settings, warm))
        };
        let (template, settings, warm) = tokio::select! {
            prepared = prepare => prepared?,
            () = &mut cancelled => return Err(cancellation()),
        };
        let source = match warm {
            Some(_) => MachineSource::Template(&template),
            None => MachineSource::PausedTemplate(&template),
        };
        let place = self.registry.reserve_unnamed(group.as_str())?;
        let start = Start { cancelled: Box::pin(&mut cancelled), ..Start::new(source, place) };
        let vm = self.start(start, &settings, Stopwatch::start()).await?.vm;
        let result = tokio::select! {
            result = warm_and_label(&vm, warm, group.clone()) => result,
            () = cancelled => Err(cancellation()),
        };
        if result.is_err() {
            vm.stop().await;
        }
        result.map(|()| vm)
    }

    /// Checks a request for a VM of `spec`, and reserves its name. Without a name, it gets one that
    /// starts with `group`. `managed_by` becomes the VM's label of that name.
    pub fn claim(
        &self,
        group: &Name,
        spec: &StandbySpec,
        mut instance: Instance,
        managed_by: Option<Name>,
    ) -> Result<StandbyRequest> {
        if instance.fault_timeout_ms.is_some_and(|given| Some(given) != spec.fault_timeout_ms) {
            return Err(Error::Invalid(
                "a pooled VM keeps the --fault-timeout of `mvm pool create`".to_owned(),
            ));
        }
        instance.fault_timeout_ms = spec.fault_timeout_ms;
        let host = self.settings.load()?;
        let settings = InstanceSettings::new(instance, 1, spec.snapshot.has_agent, host)?;
        let place =
            self.reserve_names(settings.instance.name.as_ref(), None, group.as_str())?.remove(0);
        Ok(StandbyRequest { settings: InstanceSettings { managed_by, ..settings }, place })
    }

    /// Gives a standby VM the claim's name and identity, and runs it. If the claim's ports or network
    /// cannot be opened, the standby VM is unchanged, and goes to `give_back`. After any other failure
    /// it is gone. The error is `Error::VmEnded` only if it had died before it could be resumed.
    pub async fn take(
        &self,
        StandbyRequest { settings, place }: StandbyRequest,
        standby: Vm,
        give_back: impl FnOnce(Vm),
        watch: Stopwatch,
    ) -> Result<Started> {
        let connections = match settings.connect(&standby.view().dir).await {
            Ok(connections) => connections,
            Err(error) => {
                give_back(standby);
                return Err(error);
            }
        };
        let start = Start::new(MachineSource::Standby(standby, Box::new(connections)), place);
        self.start_one(StartKind::Take, start, &settings, watch).await
    }

    /// Serves a claim by an ordinary restore, for when there is no standby VM.
    pub async fn restore_claim(
        &self,
        StandbyRequest { settings, place }: StandbyRequest,
        spec: &StandbySpec,
        mut watch: Stopwatch,
    ) -> Result<Started> {
        let (snapshot, prefetch) =
            (self.unpin(&spec.snapshot).await?, handler_prefetch(spec.prefetch));
        let template = self.template(snapshot, prefetch, None, &settings.host).await?;
        watch.lap("bases");
        let start = Start::new(MachineSource::Template(&template), place);
        self.start_one(StartKind::Restore, start, &settings, watch).await
    }

    async fn plan_standby(
        &self,
        spec: &StandbySpec,
    ) -> Result<(Restorable, InstanceSettings, Option<CheckedRequest>)> {
        let (snapshot, has_agent) = (self.unpin(&spec.snapshot).await?, spec.snapshot.has_agent);
        let warm = spec.warm.as_ref().map(|it| CheckedRequest::new(it, spec.timeout_ms, has_agent));
        let (ready_timeout_ms, fault_timeout_ms) = (spec.timeout_ms, spec.fault_timeout_ms);
        let instance = Instance { ready_timeout_ms, fault_timeout_ms, ..Instance::default() };
        let settings = InstanceSettings::new(instance, 1, has_agent, self.settings.load()?)?;
        Ok((snapshot, settings, warm.transpose()?))
    }

    /// Rebuilds the snapshot from its pinned copy.
    async fn unpin(&self, pinned: &PinnedSnapshot) -> Result<Restorable> {
        let manifest = Manifest {
            created: SystemTime::now(),
            parent: None,
            labels: Labels::default(),
            maps: pinned.maps.clone(),
            payload: pinned.payload.clone().into(),
        };
        let store = self.stores.open(&pinned.store).await?;
        self.restorable(store, &Snapshot { name: pinned.name.clone(), manifest }).await
    }
}

/// Has a running VM answer `warm` and pauses it, if there is such a request. Then it labels the VM.
async fn warm_and_label(vm: &Vm, warm: Option<CheckedRequest>, group: Name) -> Result<()> {
    let view = vm.view();
    if let Some(request) = warm {
        vm.ask(&request).await?;
        // The guest is paused as it would be in a snapshot, so that its take is like a restore.
        let _quiesced = QuiesceGuard::new(view.vmm()?, &view.record).await?;
        vm.pause().await?;
    }
    vm.edit_record(view.vmm()?, |record| {
        (record.standby_group, record.is_starting) = (Some(group), false);
    })
    .await
}
