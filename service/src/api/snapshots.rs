use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;

use super::Shared;
use super::body::Body;
use super::extract::{Caller, Force, Named};
use super::reply::{self, Long};
use crate::error::Result;
use crate::stopwatch::Stopwatch;
use crate::types::{
    CreateSnapshot, DiffSnapshots, PullSnapshot, RecordSnapshot, Removed, RestoreSnapshot,
};
use crate::types::{Restored, SnapshotCreated, SnapshotPulled, SnapshotRecorded};
use crate::types::{SnapshotDetails, SnapshotDiff, SnapshotList, SnapshotTagged, TagSnapshot};
use crate::{launch, snapshots};

pub(super) async fn list(caller: Caller) -> Result<Json<SnapshotList>> {
    let listing = caller.store.list().await?;
    Ok(Json(SnapshotList {
        snapshots: listing.headers.into_iter().map(snapshots::info).collect(),
        unreadable: listing.unreadable.iter().map(|(_, error)| error.to_string()).collect(),
    }))
}

pub(super) async fn create(
    State(host): Shared,
    headers: HeaderMap,
    caller: Caller,
    Body(request): Body<CreateSnapshot>,
) -> Long<SnapshotCreated> {
    reply::with_progress(&headers, async move |progress| {
        snapshots::create(&host, caller.store, request, &progress).await
    })
    .await
}

pub(super) async fn inspect(
    State(host): Shared,
    Named(name): Named,
    caller: Caller,
) -> Result<Json<SnapshotDetails>> {
    snapshots::details(&host, &caller.store, &name).await.map(Json)
}

pub(super) async fn remove(
    Named(name): Named,
    Force(force): Force,
    caller: Caller,
) -> Result<Json<Removed>> {
    reply::finish(async move { Ok(Removed { name: caller.store.remove(&name, force).await? }) })
        .await
}

pub(super) async fn restore(
    watch: Stopwatch,
    State(host): Shared,
    headers: HeaderMap,
    Named(name): Named,
    caller: Caller,
    Body(request): Body<RestoreSnapshot>,
) -> Long<Vec<Restored>> {
    reply::with_progress(&headers, async move |progress| {
        launch::restore(&host, caller.store, &name, request, watch, progress).await
    })
    .await
}

pub(super) async fn tag(
    State(host): Shared,
    Named(name): Named,
    Caller { store, .. }: Caller,
    Body(TagSnapshot { name: new, labels, force }): Body<TagSnapshot>,
) -> Result<Json<SnapshotTagged>> {
    reply::finish(async move {
        let _writing = host.writes.read().await;
        let tagged =
            store.tag(store.find(&name).await?, new, labels, snapshots::if_taken(force)).await?;
        Ok(SnapshotTagged {
            name: tagged.name,
            id: tagged.manifest.id(),
            labels: tagged.manifest.labels,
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
    State(host): Shared,
    headers: HeaderMap,
    Named(name): Named,
    caller: Caller,
    Body(request): Body<RecordSnapshot>,
) -> Long<SnapshotRecorded> {
    reply::with_progress(&headers, async move |progress| {
        launch::record(&host, caller.store, &name, request, progress).await
    })
    .await
}

pub(super) async fn pull(
    State(host): Shared,
    headers: HeaderMap,
    Named(name): Named,
    caller: Caller,
    Body(request): Body<PullSnapshot>,
) -> Long<SnapshotPulled> {
    reply::with_progress(&headers, async move |progress| {
        snapshots::pull(&host, &caller.store, &name, request, &progress).await
    })
    .await
}
