//! The operations on snapshots that are more than one call of the store.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use mvm_snapshotter::{Contents, Lineage, Prepared, Request, RestorePlan, firecracker};
use mvm_store::{Header, IfTaken, MapReader, Name, PAGE_SIZE, Progress, Snapshot, Store};
use mvm_vmm::Shell;
use tokio::task::spawn_blocking;

use crate::error::{Error, Result};
use crate::host::Host;
use crate::launch;
use crate::stopwatch::Stopwatch;
use crate::types::{self, CreateSnapshot, MapDiff, PullSnapshot, SnapshotCreated, SnapshotDiff};
use crate::types::{SnapshotDetails, SnapshotInfo, SnapshotPulled, WorkingSetInfo};
use crate::vm::{Descent, Vm, disk_infos};

/// On failure the VM goes on as it was, and the store has no new name.
pub(crate) async fn create(
    host: &Host,
    store: Store,
    request: CreateSnapshot,
    progress: &Progress,
) -> Result<SnapshotCreated> {
    let (mut watch, _writing) = (Stopwatch::start(), host.writes.read().await);
    let CreateSnapshot { vm, name, stop, force, labels } = request;
    let vm = host.vms.get(&vm)?;
    check_key(&vm, &store)?;
    let lineage = lineage(host, vm.record().descent, &store).await?;
    let (memory_bytes, overlays) =
        (lineage.layout.config.memory_bytes(), launch::overlays(&vm.dir, &lineage.layout)?);
    let request = Request { name, labels, if_taken: if_taken(force), is_last: stop };
    let loaded = vm.call("capture", |vmm| vmm.lazy_memory()).await?;
    let prepared = Prepared::new(lineage, loaded, &store, request, progress).await?;
    let order = prepared.order(overlays);
    watch.lap("prepare");

    let capture = async {
        let seal = vm.seal_for_snapshot().await?;
        watch.lap("seal");
        let captured = seal.capture(order).await?;
        watch.lap("capture");
        if !stop {
            seal.undo().await?;
        }
        Ok((captured, seal))
    };
    let ((captured, capture), _seal) = vm.awake(capture).await?;
    watch.lap("unseal");
    let (pause, captured_bytes, storing) = (captured.pause, captured.pages.bytes(), Instant::now());
    let published = prepared.store(captured, progress).await?;
    let pause = pause + if stop { storing.elapsed() } else { Duration::ZERO };
    watch.lap("store");

    let Snapshot { name, manifest } = published.snapshot;
    let id = manifest.id();
    if stop {
        vm.stop().await;
    } else if spawn_blocking(move || capture.keep(&id.to_string())).await?.is_ok()
        && let Err(error) = vm.update(|record| record.descent.parent = Some(id))
    {
        tracing::warn!("{error}");
    }
    watch.lap("finish");
    host.metrics.note_snapshot(pause, watch.total_ms());
    Ok(SnapshotCreated {
        name,
        id,
        pause_ms: types::millis(pause),
        total_ms: watch.total_ms(),
        memory_bytes,
        stored_bytes: published.stored_bytes,
        captured_bytes,
        phases: watch.phases,
    })
}

/// What came from a store encrypted goes back so, unless it is copied with that in mind.
pub(crate) fn check_key(vm: &Vm, store: &Store) -> Result<()> {
    if vm.record().descent.layout.is_encrypted() && !store.config().key.is_some() {
        return Err(mvm_store::Error::NeedsKey { what: format!("the VM {}", vm.name) }.into());
    }
    Ok(())
}

async fn lineage(host: &Host, descent: Descent, store: &Store) -> Result<Lineage> {
    let (origin, Descent { layout, store: own, parent, family, .. }) =
        (descent.snapshot_id(), descent);
    let source = match own {
        Some(config) => Some(host.stores.open(&config).await?),
        None => None,
    };
    // In the same store the caller's credentials serve, and they may be the fresher.
    let source = source.filter(|own| !own.is_same_as(store)).unwrap_or(store.clone());
    Ok(Lineage { layout, source, origin, parent, family })
}

pub(crate) async fn pull(
    host: &Host,
    store: &Store,
    reference: &Name,
    request: PullSnapshot,
    progress: &Progress,
) -> Result<SnapshotPulled> {
    let (started, snapshot) = (Instant::now(), store.find(reference).await?);
    let own =
        firecracker::memory(&snapshot).is_err().then(|| Contents::of(&snapshot)).transpose()?;
    let Snapshot { name, manifest } = snapshot;
    let has_working_set = match store.pull_working_set(&manifest).await {
        Err(error) if error.is_damage() && !request.only_working_set => false,
        other => other?,
    };
    if !request.only_working_set {
        store.pull_maps(&manifest, progress).await?;
    } else if !has_working_set {
        let command = if own.is_some() { "record" } else { "serve --record" };
        return Err(Error::Invalid(format!(
            "{name} has no working set; make one with `mvm snapshot {command}`"
        )));
    }
    if let Some(Contents { state, .. }) = own {
        let is_confined = host.config().await?.confine;
        host.spares.expect(&Shell { config: state.config, cpu: state.cpu, is_confined });
    }
    let (fetched_bytes, total_ms) = (store.traffic().bytes(), types::millis(started.elapsed()));
    let down = host.stores.cache_stats().servers_down.into_iter().filter(|_| store.is_remote());
    let warnings =
        down.map(|it| format!("the cache server {it} is down, so it was not warmed")).collect();
    Ok(SnapshotPulled {
        name,
        id: manifest.id(),
        has_working_set,
        fetched_bytes,
        total_ms,
        warnings,
    })
}

pub(crate) async fn diff(store: &Store, [from, to]: [&Name; 2]) -> Result<SnapshotDiff> {
    let (from, to) = tokio::try_join!(store.find(from), store.find(to))?;
    let names: BTreeSet<&String> =
        from.manifest.maps.keys().chain(to.manifest.maps.keys()).collect();
    let mut maps = Vec::new();
    for name in names {
        let [old, new] = [&from, &to].map(|it| it.manifest.maps.get(name).cloned());
        let [from_bytes, to_bytes] = [&old, &new].map(|root| root.as_ref().map(|it| it.bytes()));
        let reader = |root| MapReader::new(store.clone(), root);
        let changed_pages = match (old.map(reader), new.map(reader)) {
            (Some(old), Some(new)) => old.count_differences(&new).await?,
            _ => from_bytes.or(to_bytes).unwrap_or(0) / PAGE_SIZE as u64,
        };
        let changed_bytes = changed_pages * PAGE_SIZE as u64;
        maps.push(MapDiff {
            name: name.clone(),
            from_bytes,
            to_bytes,
            changed_pages,
            changed_bytes,
        });
    }
    Ok(SnapshotDiff {
        identical: from.manifest.id() == to.manifest.id(),
        state_differs: from.manifest.payload != to.manifest.payload,
        changed_bytes: maps.iter().map(|map| map.changed_bytes).sum(),
        from: from.name,
        to: to.name,
        maps,
    })
}

pub(crate) async fn details(
    host: &Host,
    store: &Store,
    reference: &Name,
) -> Result<SnapshotDetails> {
    let (header, snapshot) = store.find_with_header(reference).await?;
    let contents = match Contents::of(&snapshot) {
        Err(error) if !firecracker::is_firecrackers(&header) => return Err(error.into()),
        other => other,
    };
    let state = contents.as_ref().ok().map(|it| &it.state);
    let (cpus, cpu_vendor) = (state.map(|it| it.config.cpus()), state.map(|it| it.cpu.vendor()));
    let tsc_khz = state.map(|it| it.cpu.tsc_khz);
    let disks = contents.as_ref().map(|it| disk_infos(&it.layout)).unwrap_or_default();
    let plan =
        async { Ok::<_, Error>(RestorePlan::new(&snapshot, contents?, host.cpu().await?)?) }.await;
    let working_set = match store.working_set(snapshot.manifest.set_key()).await {
        Err(error) if error.is_damage() => None,
        other => other?,
    };
    Ok(SnapshotDetails {
        cpus,
        disks,
        cpu_vendor,
        tsc_khz,
        working_set: working_set.map(|set| WorkingSetInfo {
            pages: set.trace.touches.len(),
            written_pages: set.trace.touches.iter().filter(|touch| touch.is_written).count(),
            stored_bytes: set.stored_bytes(),
        }),
        incompatibility: plan
            .err()
            .and_then(|error| error.to_string().lines().next().map(str::to_owned)),
        info: info(header),
    })
}

pub(crate) fn info(header: Header) -> SnapshotInfo {
    let (memory_bytes, key) = (mvm_snapshotter::memory_bytes(&header), header.key_name());
    let firecracker = firecracker::is_firecrackers(&header);
    let Header { name, id, created, parent, labels, .. } = header;
    SnapshotInfo {
        name,
        id,
        created: types::timestamp(created),
        parent,
        labels,
        memory_bytes,
        firecracker,
        encrypted: key.is_some(),
        key,
    }
}

pub(crate) fn if_taken(force: bool) -> IfTaken {
    if force { IfTaken::Replace } else { IfTaken::Refuse }
}
