//! The routes that take, show and restore snapshots.

use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;
use mvm_api::{CreateSnapshot, DiffSnapshots, PullSnapshot, RecordSnapshot, Removed};
use mvm_api::{RestoreSnapshot, Restored, SnapshotCreated, SnapshotDetails, SnapshotDiff};
use mvm_api::{SnapshotList, SnapshotPulled, SnapshotRecorded, SnapshotTagged, TagSnapshot};
use mvm_runtime::{Capturer, HostCpuProbe, Launcher, Registry, Stopwatch, StoreWrites, if_taken};
use mvm_store::{Labels, Stores};

use super::Use;
use super::body::Body;
use super::extract::{Caller, Force, Named};
use super::reply::{self, ProgressReply};
use crate::error::Result;
use crate::snapshots;

pub(super) async fn list(caller: Caller) -> Result<Json<SnapshotList>> {
    let listing = caller.store.list().await?;
    Ok(Json(SnapshotList {
        snapshots: listing.headers.into_iter().map(snapshots::info).collect(),
        unreadable: listing.unreadable.iter().map(|(_, error)| error.to_string()).collect(),
    }))
}

pub(super) async fn create(
    State(registry): Use<Registry>,
    State(capturer): Use<Capturer>,
    headers: HeaderMap,
    caller: Caller,
    Body(request): Body<CreateSnapshot>,
) -> Result<ProgressReply<SnapshotCreated>> {
    // A malformed request gets its 400 before a stream of events can begin with a 200.
    Labels::try_from(request.labels.0.clone())?;
    let reply = reply::with_progress(&headers, async move |progress| {
        let vm = registry.get(&request.vm)?;
        Ok(capturer.snapshot(&vm, caller.store, request, &progress).await?)
    });
    Ok(reply.await)
}

pub(super) async fn inspect(
    State(cpu): Use<HostCpuProbe>,
    Named(name): Named,
    caller: Caller,
) -> Result<Json<SnapshotDetails>> {
    snapshots::details(&cpu, &caller.store, &name).await.map(Json)
}

pub(super) async fn remove(
    Named(name): Named,
    Force(force): Force,
    caller: Caller,
) -> Result<Json<Removed>> {
    reply::detached(async move { Ok(Removed { name: caller.store.remove(&name, force).await? }) })
        .await
}

pub(super) async fn restore(
    watch: Stopwatch,
    State(launcher): Use<Launcher>,
    headers: HeaderMap,
    Named(name): Named,
    caller: Caller,
    Body(request): Body<RestoreSnapshot>,
) -> ProgressReply<Vec<Restored>> {
    reply::with_progress(&headers, async move |progress| {
        Ok(launcher.restore(caller.store, &name, request, watch, progress).await?)
    })
    .await
}

pub(super) async fn tag(
    State(writes): Use<StoreWrites>,
    Named(name): Named,
    Caller { store, .. }: Caller,
    Body(TagSnapshot { name: new, labels, force }): Body<TagSnapshot>,
) -> Result<Json<SnapshotTagged>> {
    reply::detached(async move {
        let _writing = writes.begin().await;
        let tagged =
            store.tag(store.find(&name).await?, new, labels.0.try_into()?, if_taken(force)).await?;
        Ok(SnapshotTagged {
            name: tagged.name,
            id: tagged.manifest.id(),
            labels: tagged.manifest.labels.into(),
        })
    })
    .await
}

pub(super) async fn diff(
    Named(name): Named,
    caller: Caller,
    Body(request): Body<DiffSnapshots>,
) -> Result<Json<SnapshotDiff>> {
    snapshots::diff(&caller.store, [&name, &request.other]).await.map(Json)
}

pub(super) async fn record(
    State(launcher): Use<Launcher>,
    State(writes): Use<StoreWrites>,
    headers: HeaderMap,
    Named(name): Named,
    caller: Caller,
    Body(request): Body<RecordSnapshot>,
) -> ProgressReply<SnapshotRecorded> {
    reply::with_progress(&headers, async move |progress| {
        let _writing = writes.begin().await;
        Ok(launcher.record_working_set(caller.store, &name, request, progress).await?)
    })
    .await
}

pub(super) async fn pull(
    State(launcher): Use<Launcher>,
    State(stores): Use<Stores>,
    headers: HeaderMap,
    Named(name): Named,
    caller: Caller,
    Body(request): Body<PullSnapshot>,
) -> ProgressReply<SnapshotPulled> {
    reply::with_progress(&headers, async move |progress| {
        snapshots::pull(&launcher, &stores, &caller.store, &name, request, &progress).await
    })
    .await
}
