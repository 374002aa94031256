//! Clones a running VM from its own memory and disks. Nothing goes through the store.

use std::sync::Arc;

use mvm_vmm::{Forked, MachineState, Source};

use super::instance::Settings;
use super::vmm::{self, Blueprint};
use super::{clones, disks};
use crate::error::Result;
use crate::host::Host;
use crate::lease_check::Start;
use crate::stopwatch::Stopwatch;
use crate::types::{ForkVm, Restored};
use crate::vm::{Descent, Record, Vm};

/// Starts all the children that were asked for, or none. The parent goes on either way.
pub(crate) async fn fork(
    host: &Arc<Host>,
    parent: &Vm,
    request: ForkVm,
    mut watch: Stopwatch,
) -> Result<Vec<Restored>> {
    let (ForkVm { instance, count }, Record { descent, confinement, .. }) =
        (request, parent.record());
    let layout = &descent.layout;
    let settings = Settings::new(instance, count.unwrap_or(1), layout.has_agent, &host.home)?;
    settings.check_room(host, count.unwrap_or(1), layout.config)?;
    if let Some(store) = &descent.store {
        host.lease_checks.require(host, store, Start::Fork).await?;
    }
    let reservations = clones::reserve(host, &settings, count, &parent.name)?;
    let mut disk_bases = Vec::new();
    if !layout.disks.is_empty() {
        let lazy = parent.call("fork", |vmm| vmm.lazy_memory()).await?;
        let regions = lazy.into_iter().flat_map(|lazy| lazy.regions);
        disk_bases.extend(regions.skip(layout.memory.iter().len()).map(|region| region.base));
    }

    vmm::make_room(&confinement, &parent.dir, layout)?;
    let overlays = disks::overlays(&parent.dir, layout)?;
    let capture = async {
        let seal = parent.seal().await?;
        watch.lap("seal");
        let finish = parent.call("fork", |vmm| vmm.begin_fork(overlays)).await?;
        watch.lap("capture");
        seal.undo().await?;
        parent.call("fork", |_| finish()).await
    };
    let Forked { state, memory, disks: inherited } = parent.awake(capture).await?;
    let blueprint = Blueprint {
        cpu: MachineState::decode(&state)?.cpu,
        source: Source::Restore { state, memory },
        disks: disks::plan(layout, disk_bases, inherited),
        descent: Descent { forked_from: Some(parent.name.clone()), ..descent },
        spent: Default::default(),
        starts_paused: false,
    };
    watch.lap("unseal");
    clones::start_all(host, reservations, &blueprint, &settings, watch).await
}
