//! The operations on snapshots that are more than one call of the store.

use std::time::Instant;

use mvm_snapshotter::{Contents, Lineage, Request, RestorePlan};
use mvm_store::{IfTaken, MapReader, MapRoot, Name, Progress, Snapshot, Store};

use crate::error::{Error, Result};
use crate::host::Host;
use crate::types::{self, CreateSnapshot, SnapshotCopied, SnapshotCreated};
use crate::types::{SnapshotDetails, SnapshotInfo};

pub(crate) async fn create(
    host: &Host,
    store: Store,
    request: CreateSnapshot,
    progress: &Progress,
) -> Result<SnapshotCreated> {
    let started = Instant::now();
    let vm = host.vms.get(&request.vm)?;
    let record = vm.record();
    let mut lineage = Lineage { base: None, parent: record.parent, family: record.family };
    if let Some(origin) = record.origin {
        let source = host.stores.open(&origin.source.store).await?;
        // In the same store the caller's credentials serve, and they may be the fresher.
        let source = if source.identity() == store.identity() { store.clone() } else { source };
        lineage.base = Some((origin.id, MapReader::new(source, origin.source.map)));
    }
    let CreateSnapshot { name, stop, force, labels, .. } = request;
    let request = Request { name, labels, if_taken: if_taken(force), hold: stop };
    let machine = (&vm.vmm()?, record.config);
    let captured = match mvm_snapshotter::capture(machine, lineage, &store, request, progress).await
    {
        Err(mvm_snapshotter::Error::Capture(cause)) => {
            return Err(vm.explain("capture", cause).await);
        }
        other => other?,
    };

    let Snapshot { name, manifest } = captured.published.snapshot;
    let id = manifest.id();
    if stop {
        host.vms.stop(&vm).await;
    } else {
        vm.note_snapshot(id);
    }
    drop(captured.hold);
    Ok(SnapshotCreated {
        name,
        id,
        pause_ms: types::millis(captured.pause),
        total_ms: types::millis(started.elapsed()),
        memory_bytes: record.config.memory_bytes(),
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
    let state = Contents::of(&snapshot)?.state;
    let plan = host.cpu().await.and_then(|cpu| Ok(RestorePlan::new(&snapshot, cpu)?));
    Ok(SnapshotDetails {
        cpus: state.config.cpus(),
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
        memory_bytes: mvm_snapshotter::memory(&manifest).map_or(0, MapRoot::bytes),
        labels: manifest.labels,
    }
}

fn if_taken(force: bool) -> IfTaken {
    if force { IfTaken::Replace } else { IfTaken::Refuse }
}
