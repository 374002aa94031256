//! The operations on stored snapshots that take more than one call of the store.

use std::collections::BTreeSet;
use std::time::Instant;

use mvm_api::{MapDiff, Name, PullSnapshot, SnapshotDetails, SnapshotDiff, SnapshotInfo};
use mvm_api::{SnapshotPulled, WorkingSetInfo};
use mvm_runtime::{HostCpuProbe, Launcher, disk_infos};
use mvm_snapshotter::{Contents, RestorePlan, firecracker};
use mvm_store::{Header, MapReader, PAGE_SIZE, Progress, Snapshot, Store, Stores};

use crate::error::{Error, Result};

/// Fetches a snapshot into this host's caches, and has spare VMMs made for it.
pub(crate) async fn pull(
    launcher: &Launcher,
    stores: &Stores,
    store: &Store,
    reference: &Name,
    request: PullSnapshot,
    progress: &Progress,
) -> Result<SnapshotPulled> {
    let (started, snapshot) = (Instant::now(), store.find(reference).await?);
    // A snapshot of Firecracker's has no contents that mvm can run.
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
    if let Some(contents) = own {
        launcher.expect_restore(contents)?;
    }
    let (fetched_bytes, total_ms) = (store.traffic().bytes(), mvm_api::millis(started.elapsed()));
    let down = stores.cache_stats().servers_down.into_iter().filter(|_| store.is_remote());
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

/// Counts the pages in which two snapshots differ, from their page maps alone.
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

/// Describes a snapshot, and says why this host cannot restore it if it cannot.
pub(crate) async fn details(
    cpu: &HostCpuProbe,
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
        async { Ok::<_, Error>(RestorePlan::new(&snapshot, contents?, cpu.get().await?)?) }.await;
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
        created: mvm_api::timestamp(created),
        parent,
        labels: labels.into(),
        memory_bytes,
        firecracker,
        encrypted: key.is_some(),
        key,
    }
}
