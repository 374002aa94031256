use axum::Json;
use axum::extract::State;

use super::body::Body;
use super::extract::{Caller, Named};
use super::{Shared, reply};
use crate::error::Result;
use crate::stopwatch::Stopwatch;
use crate::types::{CreatePool, PoolInfo, Removed, TakeVm, Taken, UpdatePool};

pub(super) async fn list(State(host): Shared) -> Json<Vec<PoolInfo>> {
    Json(host.pools.list())
}

pub(super) async fn inspect(State(host): Shared, Named(name): Named) -> Result<Json<PoolInfo>> {
    host.pools.inspect(&name).map(Json)
}

pub(super) async fn create(
    State(host): Shared,
    caller: Caller,
    Body(request): Body<CreatePool>,
) -> Result<Json<PoolInfo>> {
    reply::finish(async move { host.pools.create(&host, &caller.store, request).await }).await
}

pub(super) async fn update(
    State(host): Shared,
    Named(name): Named,
    caller: Caller,
    Body(request): Body<UpdatePool>,
) -> Result<Json<PoolInfo>> {
    reply::finish(async move { host.pools.update(&host, &caller.store, &name, request).await })
        .await
}

pub(super) async fn take(
    watch: Stopwatch,
    State(host): Shared,
    Named(name): Named,
    Body(request): Body<TakeVm>,
) -> Result<Json<Taken>> {
    reply::finish(async move { host.pools.take(&host, &name, request.instance, watch).await }).await
}

pub(super) async fn remove(State(host): Shared, Named(name): Named) -> Result<Json<Removed>> {
    reply::finish(async move { host.pools.remove(&name).await.map(|()| Removed { name }) }).await
}
