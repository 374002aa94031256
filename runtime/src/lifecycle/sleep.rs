//! Puts a VM to sleep.
//!
//! The VM stays frozen from its capture until its process is killed. If anything fails before the
//! record says that it is asleep, it goes on running.

use std::future::pending;

use mvm_snapshotter::{Lineage, PreparedSleep, Slept};
use mvm_store::{Progress, Store};
use mvm_vmm::{CaptureRequest, DiskChanges};
use tokio::task::spawn_blocking;

use super::{Lifecycle, own_store};
use crate::capture::capture_machine;
use crate::error::{Error, Result};
use crate::network::{ports, waiting};
use crate::record::{Confinement, Record, Sleep};
use crate::stopwatch::Stopwatch;
use crate::vm::{FallAsleep, Readiness, Vm, VmView};

/// Why a VM is put to sleep.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Cause {
    Request,
    /// It had no client when its VMM had counted so many events. If one comes, it stays awake.
    Idle {
        events: u64,
    },
    Shutdown,
}

impl Lifecycle {
    /// Puts a VM to sleep, unless it is asleep, and saves its volumes. No wake interrupts that.
    pub async fn sleep(&self, vm: &Vm, caller: Store, progress: &Progress) -> Result<()> {
        let _transition = vm.lock_for_transition().await;
        self.put_to_sleep(vm, Some(&caller), Cause::Request, progress).await?;
        self.save_volumes_of_sleeper(&vm.view()).await
    }

    pub(super) async fn save_volumes_of_sleeper(&self, view: &VmView) -> Result<()> {
        let (Some(store), mut result) = (view.store(), Ok(())) else { return Ok(()) };
        for claim in view.record.source.claims() {
            result = result.and(self.launcher.volumes.save_while_asleep(claim, store).await);
        }
        result
    }

    /// A VM of an older daemon may have no store, and is then saved to `caller`. The transition lock
    /// must be held.
    pub(super) async fn put_to_sleep(
        &self,
        vm: &Vm,
        caller: Option<&Store>,
        cause: Cause,
        progress: &Progress,
    ) -> Result<()> {
        let view = &vm.view();
        if view.is_asleep() {
            return Ok(());
        }
        let (vmm, source) = (view.vmm()?, &view.record.source);
        if view.readiness != Readiness::Ready {
            return Err(Error::Booting(view.name.clone()));
        }
        let store = match own_store::choose(view, caller).await {
            Some(config) => self.launcher.stores.open(&config).await?,
            None => caller
                .cloned()
                .ok_or_else(|| Error::Invalid("it has no store to be saved to".to_owned()))?,
        };
        let (mut watch, _writing) = (Stopwatch::start(), self.capturer.writes.begin().await);
        let (links, listeners) = vmm.call("reach", |vmm| vmm.links()).await?;
        // A tap or a link to passt must close with the VMM.
        drop(links.uplink);
        let listeners = ports::still_listening(&view.record.instance.ports, &listeners);
        let lineage = Lineage {
            layout: source.layout.clone(),
            source: store.clone(),
            origin: None,
            parent: None,
            family: None,
        };
        let pin = self.pins.begin(view, &store).await?;
        let loaded = vmm.call("capture", |vmm| vmm.lazy_memory()).await?;
        let prepared = PreparedSleep::new(&lineage, loaded, pin, progress).await?;
        let disks = self.launcher.registry.disks(&view.dir, source)?;
        let overlays = disks.new_overlays().map_err(|error| vmm.ended_or(error))?;
        let request = CaptureRequest { since: None, hold: true, overlays, reads_frozen_base: true };
        let (mut captured, frozen) = capture_machine(vm, view, request, &mut watch).await?;

        // The frozen VMM accepts no connection, so a client that comes from now on waits.
        let client_came = async {
            let Cause::Idle { events } = cause else { return pending().await };
            if vmm.clients().await.is_ok_and(|now| now.open == 0 && now.events == events) {
                waiting::wait_for_client(&listeners).await;
            }
        };
        let changes: Vec<DiskChanges> = std::mem::take(&mut captured.disks);
        let save_disks = async {
            if source.has_disk_indexes {
                vmm.call("sync the disks of", |vmm| vmm.flush_disks()).await
            } else {
                spawn_blocking(move || disks.create_durable_indexes(changes)).await?
            }
        };
        let save_memory = async { Ok(prepared.store(captured, progress).await?) };
        let save = async { tokio::try_join!(save_memory, save_disks) };
        let (Slept { machine, new_base }, ()) = tokio::select! {
            biased;
            () = client_came => return Ok(()),
            saved = save => saved?,
        };

        let wakes_with_daemon = cause == Cause::Shutdown && view.record.restarts_by_policy();
        let sleep = Box::new(Sleep { machine, mac: links.mac, wakes_with_daemon });
        let config = store.config().clone();
        let edit = move |record: &mut Record| {
            let source = &mut record.source;
            (source.store, source.has_disk_indexes) =
                (Some(config), !source.layout.disks.is_empty());
            if let Some((map, id)) = new_base {
                (source.layout.memory, source.base_id) = (Some(map), Some(id));
            }
            (source.sleep_store, record.sleep) = (None, Some(sleep));
            record.confinement = Confinement::default();
        };
        let (vmm, edit, metadata) = (vmm.clone(), Box::new(edit), links.metadata);
        vm.fall_asleep(FallAsleep { vmm, edit, metadata, listeners }).await?;
        drop(frozen);
        Ok(())
    }
}
