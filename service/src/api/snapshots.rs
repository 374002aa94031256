use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use mvm_store::Depth;

use super::extract::{Body, Caller, Named};
use super::{Shared, reply};
use crate::error::Result;
use crate::stopwatch::Stopwatch;
use crate::types::{
    CopySnapshot, CreateSnapshot, PullSnapshot, RecordSnapshot, Removed, RestoreSnapshot,
};
use crate::types::{SnapshotDetails, SnapshotList, StoreStats, VerifyStore};
use crate::{launch, snapshots};

pub(super) async fn list(caller: Caller) -> Result<Json<SnapshotList>> {
    let listing = caller.store.list().await?;
    Ok(Json(SnapshotList {
        snapshots: listing.snapshots.into_iter().map(snapshots::info).collect(),
        unreadable: listing.unreadable.iter().map(|(_, error)| error.to_string()).collect(),
    }))
}

pub(super) async fn create(
    State(host): Shared,
    headers: HeaderMap,
    caller: Caller,
    Body(request): Body<CreateSnapshot>,
) -> Response {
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
    snapshots::details(&host, &caller.store, caller.store.find(&name).await?).await.map(Json)
}

pub(super) async fn remove(Named(name): Named, caller: Caller) -> Result<Json<Removed>> {
    reply::finish(async move { Ok(Removed { name: caller.store.remove(&name).await? }) }).await
}

pub(super) async fn restore(
    watch: Stopwatch,
    State(host): Shared,
    headers: HeaderMap,
    Named(name): Named,
    caller: Caller,
    Body(request): Body<RestoreSnapshot>,
) -> Response {
    reply::with_progress(&headers, async move |progress| {
        launch::restore(&host, caller.store, &name, request, watch, progress).await
    })
    .await
}

pub(super) async fn copy(
    State(host): Shared,
    headers: HeaderMap,
    Named(name): Named,
    caller: Caller,
    Body(request): Body<CopySnapshot>,
) -> Response {
    reply::with_progress(&headers, async move |progress| {
        let target = caller.open(&host, request.to).await?;
        snapshots::copy(&host, &caller.store, &target, &name, request.force, &progress).await
    })
    .await
}

pub(super) async fn record(
    State(host): Shared,
    headers: HeaderMap,
    Named(name): Named,
    caller: Caller,
    Body(request): Body<RecordSnapshot>,
) -> Response {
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
) -> Response {
    reply::with_progress(&headers, async move |progress| {
        snapshots::pull(&host, &caller.store, &name, request, &progress).await
    })
    .await
}

pub(super) async fn store_stats(Caller { store, .. }: Caller) -> Result<Json<StoreStats>> {
    Ok(Json(StoreStats { store: store.config().url.clone(), stats: store.stats().await? }))
}

pub(super) async fn verify_store(
    headers: HeaderMap,
    caller: Caller,
    Body(request): Body<VerifyStore>,
) -> Response {
    let depth = if request.deep { Depth::Deep } else { Depth::Structure };
    reply::with_progress(&headers, async move |progress| {
        Ok(caller.store.verify(depth, &progress).await?)
    })
    .await
}
