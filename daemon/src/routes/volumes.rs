//! The routes for volumes.

use axum::Json;
use axum::extract::State;
use mvm_api::{CreateVolume, Removed, VolumeInfo, VolumeList};
use mvm_runtime::Volumes;

use super::body::Body;
use super::extract::{Caller, Force, Named};
use super::{Use, reply};
use crate::error::Result;

pub(super) async fn list(State(volumes): Use<Volumes>, caller: Caller) -> Result<Json<VolumeList>> {
    Ok(Json(volumes.list(&caller.store).await?))
}

pub(super) async fn create(
    State(volumes): Use<Volumes>,
    caller: Caller,
    Body(request): Body<CreateVolume>,
) -> Result<Json<VolumeInfo>> {
    reply::detached(async move { Ok(volumes.create(&caller.store, request).await?) }).await
}

pub(super) async fn inspect(
    State(volumes): Use<Volumes>,
    Named(name): Named,
    caller: Caller,
) -> Result<Json<VolumeInfo>> {
    reply::detached(async move { Ok(volumes.inspect(&caller.store, &name).await?) }).await
}

pub(super) async fn remove(
    State(volumes): Use<Volumes>,
    Named(name): Named,
    Force(force): Force,
    caller: Caller,
) -> Result<Json<Removed>> {
    reply::detached(async move {
        volumes.remove(&caller.store, &name, force).await?;
        Ok(Removed { name })
    })
    .await
}

pub(super) async fn unlock(
    State(volumes): Use<Volumes>,
    Named(name): Named,
    caller: Caller,
) -> Result<Json<VolumeInfo>> {
    reply::detached(async move { Ok(volumes.unlock(&caller.store, &name).await?) }).await
}
