//! The operations on snapshots that are more than one call of the store.

use std::sync::atomic::Ordering;
use std::time::Instant;

use futures::future::OptionFuture;
use mvm_snapshotter::{Contents, Lineage, Request, RestorePlan};
use mvm_store::{IfTaken, MapRoot, Name, Progress, Snapshot, Store};
use mvm_vmm::Activity;

use crate::error::{Error, Result};
use crate::host::Host;
use crate::types::{self, CreateSnapshot, SnapshotCopied, SnapshotCreated};
use crate::types::{SnapshotDetails, SnapshotInfo};
use crate::vm::{Record, disk_infos};

pub(crate) async fn create(
    host: &Host,
    store: Store,
    request: CreateSnapshot,
    progress: &Progress,
) -> Result<SnapshotCreated> {
    let (started, _writing) = (Instant::now(), host.writes.read().await);
    let vm = host.vms.get(&request.vm)?;
    let Record { layout, store: source, origin, parent, family, .. } = vm.record();
    let source = match source {
        Some(config) => Some(host.stores.open(&config).await?),
        None => None,
    };
    // In the same store the caller's credentials serve, and they may be the fresher.
    let source = source.filter(|own| own.identity() != store.identity()).unwrap_or(store.clone());
    let (memory_bytes, has_agent) = (layout.config.memory_bytes(), layout.has_agent);
    let lineage =
        Lineage { layout, source, origin: origin.map(|origin| origin.snapshot_id), parent, family };
    let CreateSnapshot { name, stop, force, labels, .. } = request;
    let request = Request { name, labels, if_taken: if_taken(force), hold: stop };

    // The agent can only do its part while the guest runs.
    let is_woken = has_agent && vm.call("reach", |vmm| vmm.activity()).await? == Activity::Paused;
    let before = async {
        if vm.is_booting.load(Ordering::Relaxed) {
            return Err(Error::Booting(vm.name.clone()));
        }
        if is_woken {
            vm.call("resume", |vmm| vmm.resume()).await?;
        }
        let unseal = if has_agent { Some(vm.seal().await?) } else { None };
        Ok(async { OptionFuture::from(unseal).await.unwrap_or(Ok(())) })
    };
    let captured =
        mvm_snapshotter::capture(&vm.vmm()?, lineage, &store, request, progress, before).await;
    if is_woken && let Err(error) = vm.call("pause", |vmm| vmm.pause()).await {
        tracing::warn!("{error}");
    }
    let captured = match captured {
        Err(Error::Snapshot(mvm_snapshotter::Error::Capture(cause))) => {
            return Err(vm.explain("capture", cause).await);
        }
        other => other?,
    };

    let Snapshot { name, manifest } = captured.published.snapshot;
    let id = manifest.id();
    if stop {
        host.vms.stop(&vm).await;
    } else if let Err(error) = vm.update(|record| record.parent = Some(id)) {
        tracing::warn!("{error}");
    }
    drop(captured.hold);
    Ok(SnapshotCreated {
        name,
        id,
        pause_ms: types::millis(captured.pause),
        total_ms: types::millis(started.elapsed()),
        memory_bytes,
        stored_bytes: captured.published.stored_bytes,
    })
}

pub(crate) async fn copy(
    source: &Store,
    target: &Store,
    reference: &Name,
    force: bool,
    progress: &Progress,
) -> Result<SnapshotCopied> {
    let started = Instant::now();
    let store = target.config().url.clone();
    if source.identity() == target.identity() {
        return Err(Error::Invalid(format!("{store} is the store that is being copied from")));
    }
    let snapshot = source.find(reference).await?;
    let copy = target.copy_from(source, snapshot, if_taken(force), progress).await?;
    Ok(SnapshotCopied {
        id: copy.snapshot.manifest.id(),
        name: copy.snapshot.name,
        store,
        total_ms: types::millis(started.elapsed()),
        stored_bytes: copy.stored_bytes,
    })
}

pub(crate) async fn details(host: &Host, snapshot: Snapshot) -> Result<SnapshotDetails> {
    let Contents { state, layout } = Contents::of(&snapshot)?;
    let plan = host.cpu().await.and_then(|cpu| Ok(RestorePlan::new(&snapshot, cpu)?));
    Ok(SnapshotDetails {
        cpus: state.config.cpus(),
        disks: disk_infos(&layout),
        cpu_vendor: state.cpu.vendor(),
        tsc_khz: state.cpu.tsc_khz,
        incompatibility: plan
            .err()
            .and_then(|error| error.to_string().lines().next().map(str::to_owned)),
        info: info(snapshot),
    })
}

pub(crate) fn info(Snapshot { name, manifest }: Snapshot) -> SnapshotInfo {
    SnapshotInfo {
        name,
        id: manifest.id(),
        created: types::timestamp(manifest.created),
        parent: manifest.parent,
        memory_bytes: mvm_snapshotter::memory(&manifest.maps).map_or(0, MapRoot::bytes),
        labels: manifest.labels,
    }
}

pub(crate) fn if_taken(force: bool) -> IfTaken {
    if force { IfTaken::Replace } else { IfTaken::Refuse }
}
