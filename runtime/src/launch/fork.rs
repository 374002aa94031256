//! Clones a running VM from its own memory and disks. Nothing goes through the store.

use mvm_api::{ForkVm, Restored};
use mvm_vmm::{Forked, MachineState, Source};

use super::Launcher;
use super::instance::InstanceSettings;
use super::load::MachineTemplate;
use crate::disks;
use crate::error::Result;
use crate::guest::QuiesceGuard;
use crate::lease_check::History;
use crate::observer::StartKind;
use crate::record::VmSource;
use crate::stopwatch::Stopwatch;
use crate::vm::Vm;

impl Launcher {
    /// Starts all the children that were asked for, or none. The parent goes on either way.
    pub async fn fork(
        &self,
        parent: &Vm,
        request: ForkVm,
        mut watch: Stopwatch,
    ) -> Result<Vec<Restored>> {
        let _in_use = parent.keep_in_use();
        let (ForkVm { instance, count }, view) = (request, parent.awake().await?);
        let (record, layout) = (&view.record, &view.record.source.layout);
        let host = self.settings.load()?;
        let settings = InstanceSettings::new(instance, count.unwrap_or(1), layout.has_agent, host)?;
        self.check_room(count.unwrap_or(1), layout.config, &settings.host)?;
        if let Some(store) = &record.source.store {
            let store = self.stores.open(store).await?;
            self.lease_checks.require(&store, History::HasPassed, &settings.host).await?;
        }
        let places =
            self.reserve_names(settings.instance.name.as_ref(), count, view.name.as_str())?;

        let vmm = view.vmm()?;
        let mut lock = parent.lock_for_capture(vmm).await?;
        // The capture would wait for this too, but with the guest's processes frozen. An older VMM has
        // all its pages from the start.
        if layout.has_agent
            && record.source.forked_from.is_some()
            && vmm.call("fork", |vmm| vmm.status()).await?.fills_lazily()
        {
            vmm.call("fork", |vmm| vmm.wait_until_filled()).await?;
        }
        let mut disk_bases = Vec::new();
        if !layout.disks.is_empty() {
            let lazy = vmm.call("fork", |vmm| vmm.lazy_memory()).await?;
            let regions = lazy.into_iter().flat_map(|lazy| lazy.regions);
            disk_bases.extend(regions.skip(layout.memory.iter().len()).map(|region| region.base));
        }
        disks::raise_memory_limit(&record.confinement, &view.dir, layout)
            .map_err(|e| vmm.ended_or(e))?;
        let folders =
            self.registry.disks(&view.dir, &record.source).map_err(|e| vmm.ended_or(e))?;
        let overlays = folders.new_overlays().map_err(|e| vmm.ended_or(e))?;
        let capture = async {
            let quiesced = QuiesceGuard::new(vmm, record).await?;
            watch.lap("seal");
            let forked = vmm.call("fork", |vmm| vmm.fork(overlays)).await?;
            watch.lap("capture");
            quiesced.resume_guest().await.map(|()| forked)
        };
        let Forked { state, memory, disks: inherited } =
            lock.run(layout.has_agent, capture).await?;
        drop(lock);
        let template = MachineTemplate {
            cpu: MachineState::decode(&state)?.cpu,
            guest: Source::Restore { state, memory },
            disks: disks::plan(layout, disk_bases, inherited),
            source: VmSource {
                forked_from: Some(view.name.clone()),
                volumes: Vec::new(),
                ..record.source.clone()
            },
            predecessor: None,
            store_reads: Default::default(),
        };
        watch.lap("unseal");
        let children =
            self.start_clones(StartKind::Fork, &template, places, &settings, watch).await;
        drop(template);
        folders.prune_later();
        children
    }
}
