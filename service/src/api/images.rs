use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;

use super::extract::{Body, Caller, Force, Named, NamedVm};
use super::{Shared, reply};
use crate::error::Result;
use crate::images;
use crate::types::{CommitImage, ImageInfo, ImageList, ImportImage, Removed};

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
) -> Response {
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
) -> Response {
    reply::with_progress(&headers, async move |progress| {
        images::commit(&host, &caller.store, &vm, request, progress).await
    })
    .await
}
