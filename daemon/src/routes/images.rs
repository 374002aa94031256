//! The routes for images.

use std::time::Instant;

use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;
use mvm_api::{CommitImage, ImageImported, ImageInfo, ImageList, ImportImage, Removed, TagImage};
use mvm_runtime::{Lifecycle, StoreWrites};

use super::Use;
use super::body::Body;
use super::extract::{Caller, Force, Named, NamedVm};
use super::reply::{self, ProgressReply};
use crate::config::LiveConfig;
use crate::error::Result;
use crate::images;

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
    reply::detached(async move {
        Ok(Removed { name: caller.store.images().remove(&name, force).await? })
    })
    .await
}

pub(super) async fn tag(
    State(writes): Use<StoreWrites>,
    Named(name): Named,
    caller: Caller,
    Body(request): Body<TagImage>,
) -> Result<Json<ImageInfo>> {
    reply::detached(async move {
        let _writing = writes.begin().await;
        images::tag(&caller.store, &name, request).await
    })
    .await
}

pub(super) async fn import(
    State(config): Use<LiveConfig>,
    State(writes): Use<StoreWrites>,
    headers: HeaderMap,
    caller: Caller,
    Body(request): Body<ImportImage>,
) -> ProgressReply<ImageImported> {
    reply::with_progress(&headers, async move |progress| {
        let _writing = writes.begin().await;
        images::import(&config.home.scratch(), &caller.store, request, progress).await
    })
    .await
}

pub(super) async fn commit(
    State(lifecycle): Use<Lifecycle>,
    headers: HeaderMap,
    NamedVm(vm): NamedVm,
    caller: Caller,
    Body(request): Body<CommitImage>,
) -> ProgressReply<ImageImported> {
    reply::with_progress(&headers, async move |progress| {
        let started = Instant::now();
        let files = lifecycle.access_files(&vm, false, Some(&caller.store)).await?;
        let commit =
            lifecycle.capturer.commit((&files.vm, vm.name()), &caller.store, request, progress);
        Ok(images::imported(commit.await?, started))
    })
    .await
}
