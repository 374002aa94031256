//! Starts VMs from a snapshot.

use std::sync::Arc;

use futures::FutureExt;
use mvm_api::{Name, Origin, RestoreSnapshot, Restored};
use mvm_snapshotter::{Contents, RestorePlan};
use mvm_store::{Progress, Snapshot, Store};
use mvm_uffd_handler::Prefetch;
use mvm_vmm::{Backing, MachineShape, Source};
use mvm_wire::FailureKind;
use parking_lot::Mutex;

use super::instance::InstanceSettings;
use super::load::MachineTemplate;
use super::start::{MachineSource, Start};
use super::{Launcher, replace};
use crate::disks;
use crate::error::{Error, Result};
use crate::observer::StartKind;
use crate::record::{BootSettings, VmSource};
use crate::settings::HostSettings;
use crate::stopwatch::Stopwatch;

/// A snapshot that this host's CPU can run, and the store that it is in.
pub(super) struct Restorable {
    pub store: Store,
    pub origin: Origin,
    pub plan: RestorePlan,
}

impl Launcher {
    /// Restores all the VMs that were asked for, or none. `progress` follows an eager load.
    pub async fn restore(
        &self,
        store: Store,
        reference: &Name,
        request: RestoreSnapshot,
        mut watch: Stopwatch,
        progress: Arc<Progress>,
    ) -> Result<Vec<Restored>> {
        let RestoreSnapshot { instance, count, eager, prefetch, replace } = request;
        if replace.is_some() && (count.is_some() || instance.name.is_some()) {
            return Err(Error::Invalid(
                "--replace takes the place of --name and --count".to_owned(),
            ));
        }
        let host = self.settings.load()?;
        let snapshot = self.find_restorable(store, reference, &host).await?;
        let (layout, eager) = (&snapshot.plan.layout, eager.then_some(progress));
        watch.lap("find");

        if let Some(name) = replace {
            let old = self.registry.get(&name)?;
            let _no_transition = old.exclude_transitions().await;
            let settings = replace::settings(
                &old.view(),
                instance,
                layout.has_agent,
                host,
                self.registry.record_key(),
            )
            .await?;
            let template =
                self.template(snapshot, handler_prefetch(prefetch), eager, &settings.host).await?;
            watch.lap("bases");
            let place = self.registry.reserve_unnamed("replacement")?;
            let start = Start {
                replaces: Some(old),
                ..Start::new(MachineSource::Template(&template), place)
            };
            return Ok(vec![
                self.start_one(StartKind::Restore, start, &settings, watch).await?.reply,
            ]);
        }
        let settings = InstanceSettings::new(instance, count.unwrap_or(1), layout.has_agent, host)?;
        self.check_room(count.unwrap_or(1), layout.config, &settings.host)?;
        let stem = snapshot.origin.snapshot.as_str();
        let places = self.reserve_names(settings.instance.name.as_ref(), count, stem)?;
        let template =
            self.template(snapshot, handler_prefetch(prefetch), eager, &settings.host).await?;
        watch.lap("bases");
        self.start_clones(StartKind::Restore, &template, places, &settings, watch).await
    }

    /// Has spare VMMs made for a snapshot that is likely to be restored soon.
    pub fn expect_restore(&self, Contents { state, .. }: Contents) -> Result<()> {
        let is_confined = self.settings.load()?.confine;
        self.spares.expect(&MachineShape {
            config: state.config,
            cpu: state.cpu,
            is_confined,
            options: Default::default(),
        });
        Ok(())
    }

    pub(super) async fn find_restorable(
        &self,
        store: Store,
        reference: &Name,
        host: &HostSettings,
    ) -> Result<Restorable> {
        // A check that is due again takes one round trip, which fits beside the manifest's. A first
        // check takes two, and is left to `open_bases`. If both fail, the snapshot's error says more.
        let check = self.lease_checks.renew(&store, host);
        let (snapshot, checked) = tokio::try_join!(store.find(reference), check.map(Ok))?;
        checked?;
        self.restorable(store, &snapshot).await
    }

    pub(super) async fn restorable(&self, store: Store, snapshot: &Snapshot) -> Result<Restorable> {
        let (snapshot_id, plan) = self.plans.get(snapshot, self.cpu.get().await?)?;
        let origin = Origin { snapshot: snapshot.name.clone(), snapshot_id };
        Ok(Restorable { store, origin, plan })
    }

    /// Opens the snapshot's bases, and makes the template for its clones.
    pub(super) async fn template(
        &self,
        snapshot: Restorable,
        prefetch: Prefetch,
        eager: Option<Arc<Progress>>,
        host: &HostSettings,
    ) -> Result<MachineTemplate> {
        let Restorable { store, origin, plan: RestorePlan { layout, cpu, limits, state, holes } } =
            snapshot;
        let to_prefetch = prefetch.is_on().then_some(origin.snapshot_id);
        let (bases, store_reads) =
            self.open_bases(&store, &layout, eager, to_prefetch, host).await?;
        // The memory's base comes first, and the disks' follow.
        let mut bases = bases.into_iter();
        let no_base = || Error::start(FailureKind::Host, "the page handler gave no base");
        let memory = Backing::stored(bases.next().ok_or_else(no_base)?, holes);
        Ok(MachineTemplate {
            cpu,
            guest: Source::Restore { state: state.to_vec(), memory },
            disks: disks::plan(&layout, bases, Vec::new()),
            source: VmSource {
                prefetch,
                parent: Some(origin.snapshot_id),
                origin: Some(origin),
                boot: BootSettings { limits, ..BootSettings::default() },
                ..VmSource::new(layout, Some(store.config().clone()))
            },
            predecessor: None,
            store_reads: Mutex::new(store_reads),
        })
    }
}

/// The page handler's form of the API's choice.
pub(super) fn handler_prefetch(prefetch: mvm_api::Prefetch) -> Prefetch {
    match prefetch {
        mvm_api::Prefetch::Map => Prefetch::Map,
        mvm_api::Prefetch::Copy => Prefetch::Copy,
        mvm_api::Prefetch::None => Prefetch::None,
    }
}
