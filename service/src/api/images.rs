use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;

use super::Shared;
use super::body::Body;
use super::extract::{Caller, Force, Named, NamedVm};
use super::reply::{self, Long};
use crate::error::Result;
use crate::images;
use crate::types::{CommitImage, ImageImported, ImageInfo, ImageList, ImportImage, Removed};

pub(super) async fn list(caller: Caller) -> Result<Json<ImageList>> {
    images::list(&caller.store).await.map(Json)
}

pub(super) async fn inspect(Named(name): Named, caller: Caller) -> Result<Json<ImageInfo>> {
    images::find(&caller.store, &name).await.map(images::info).map(Json)
}

pub(super) async fn remove(
    Named(name): Named,
    Force(force): Force,
    caller: Caller,
) -> Result<Json<Removed>> {
    reply::finish(
        async move { Ok(Removed { name: caller.store.images().remove(&name, force).await? }) },
    )
    .await
}

pub(super) async fn import(
    State(host): Shared,
    headers: HeaderMap,
    caller: Caller,
    Body(request): Body<ImportImage>,
) -> Long<ImageImported> {
    reply::with_progress(&headers, async move |progress| {
        images::import(&host, &caller.store, request, progress).await
    })
    .await
}

pub(super) async fn commit(
    State(host): Shared,
    headers: HeaderMap,
    NamedVm(vm): NamedVm,
    caller: Caller,
    Body(request): Body<CommitImage>,
) -> Long<ImageImported> {
    reply::with_progress(&headers, async move |progress| {
        images::commit(&host, &caller.store, &vm, request, progress).await
    })
    .await
}
