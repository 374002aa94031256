//! The routes for pools.

use axum::Json;
use axum::extract::State;
use mvm_api::{CreatePool, PoolInfo, Removed, TakeVm, Taken, UpdatePool};
use mvm_pools::Pools;
use mvm_runtime::Stopwatch;

use super::body::Body;
use super::extract::{Caller, Named};
use super::{Use, reply};
use crate::error::Result;

pub(super) async fn list(State(pools): Use<Pools>) -> Json<Vec<PoolInfo>> {
    Json(pools.list())
}

pub(super) async fn inspect(
    State(pools): Use<Pools>,
    Named(name): Named,
) -> Result<Json<PoolInfo>> {
    Ok(Json(pools.inspect(&name)?))
}

pub(super) async fn create(
    State(pools): Use<Pools>,
    caller: Caller,
    Body(request): Body<CreatePool>,
) -> Result<Json<PoolInfo>> {
    reply::detached(async move { Ok(pools.create(&caller.store, request).await?) }).await
}

pub(super) async fn update(
    State(pools): Use<Pools>,
    Named(name): Named,
    caller: Caller,
    Body(request): Body<UpdatePool>,
) -> Result<Json<PoolInfo>> {
    reply::detached(async move { Ok(pools.update(&caller.store, &name, request).await?) }).await
}

pub(super) async fn take(
    watch: Stopwatch,
    State(pools): Use<Pools>,
    Named(name): Named,
    Body(request): Body<TakeVm>,
) -> Result<Json<Taken>> {
    reply::detached(async move { Ok(pools.take(&name, request.instance, watch).await?) }).await
}

pub(super) async fn remove(State(pools): Use<Pools>, Named(name): Named) -> Result<Json<Removed>> {
    reply::detached(async move {
        pools.remove(&name).await?;
        Ok(Removed { name })
    })
    .await
}
