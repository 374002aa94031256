use std::sync::Arc;

use futures::FutureExt;
use mvm_snapshotter::{Contents, RestorePlan};
use mvm_store::{Name, Progress, Snapshot, Store};
use mvm_uffd_handler::Prefetch;
use mvm_vmm::{Backing, Source};
use parking_lot::Mutex;

use super::instance::Settings;
use super::vmm::{self, Blueprint};
use super::{clones, disks, replace};
use crate::error::{Error, Result};
use crate::host::Host;
use crate::lease_check::Start;
use crate::stopwatch::Stopwatch;
use crate::types::{Origin, RestoreSnapshot, Restored};
use crate::vm::Descent;

/// A snapshot that this host can run.
pub(super) struct Restorable {
    pub store: Store,
    pub origin: Origin,
    pub plan: RestorePlan,
}

/// Restores all the VMs that were asked for, or none.
pub(crate) async fn restore(
    host: &Arc<Host>,
    store: Store,
    reference: &Name,
    request: RestoreSnapshot,
    mut watch: Stopwatch,
    progress: Arc<Progress>,
) -> Result<Vec<Restored>> {
    let RestoreSnapshot { instance, count, eager, prefetch, replace } = request;
    if replace.is_some() && (count.is_some() || instance.name.is_some()) {
        return Err(Error::Invalid("--replace takes the place of --name and --count".to_owned()));
    }
    let restorable = Restorable::find(host, store, reference).await?;
    let (has_agent, eager) = (restorable.plan.layout.has_agent, eager.then_some(progress));
    watch.lap("find");
    if let Some(name) = replace {
        let old = host.vms.get(&name)?;
        let settings = replace::settings(host, &old, instance, has_agent).await?;
        let blueprint = restorable.open(host, prefetch.into(), eager).await?;
        watch.lap("bases");
        return Ok(vec![replace::replace(host, &old, &blueprint, &settings, watch).await?]);
    }
    let settings = Settings::new(instance, count.unwrap_or(1), has_agent, &host.home)?;
    settings.check_room(host, count.unwrap_or(1), restorable.plan.layout.config)?;
    let reservations = clones::reserve(host, &settings, count, &restorable.origin.snapshot)?;
    let blueprint = restorable.open(host, prefetch.into(), eager).await?;
    watch.lap("bases");
    clones::start_all(host, reservations, &blueprint, &settings, watch).await
}

impl Restorable {
    pub async fn find(host: &Host, store: Store, reference: &Name) -> Result<Self> {
        // Both requests run at once, so that the check adds no round trip to a restore. If both
        // fail, the snapshot's error says more.
        let check = host.lease_checks.require(host, store.config(), Start::FromStore);
        let (snapshot, leased) = tokio::try_join!(store.find(reference), check.map(Ok))?;
        leased?;
        Self::new(host, store, &snapshot).await
    }

    pub async fn new(host: &Host, store: Store, snapshot: &Snapshot) -> Result<Self> {
        let plan = RestorePlan::new(snapshot, Contents::of(snapshot)?, host.cpu().await?)?;
        let origin =
            Origin { snapshot: snapshot.name.clone(), snapshot_id: snapshot.manifest.id() };
        Ok(Self { store, origin, plan })
    }

    pub async fn open(
        self,
        host: &Host,
        prefetch: Prefetch,
        eager: Option<Arc<Progress>>,
    ) -> Result<Blueprint> {
        let Self { store, origin, plan: RestorePlan { layout, cpu, state, holes } } = self;
        let (bases, spent) = vmm::open_bases(host, &store, &layout, eager).await?;
        let mut bases = bases.into_iter();
        let base = bases
            .next()
            .ok_or_else(|| Error::Handler("the page handler gave no base".to_owned()))?;
        Ok(Blueprint {
            cpu,
            source: Source::Restore { state: state.to_vec(), memory: Backing::stored(base, holes) },
            disks: disks::plan(&layout, bases, Vec::new()),
            descent: Descent {
                layout,
                store: Some(store.config().clone()),
                prefetch,
                image: None,
                family: None,
                parent: Some(origin.snapshot_id),
                origin: Some(origin),
                forked_from: None,
            },
            spent: Mutex::new(spent),
            starts_paused: false,
        })
    }
}
