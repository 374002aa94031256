use axum::Json;
use axum::extract::State;

use super::body::Body;
use super::extract::{Caller, Named};
use super::{Shared, reply};
use crate::error::Result;
use crate::types::{CreateService, Removed, ServiceInfo, UpdateService};

pub(super) async fn list(State(host): Shared) -> Json<Vec<ServiceInfo>> {
    Json(host.services.list())
}

pub(super) async fn inspect(State(host): Shared, Named(name): Named) -> Result<Json<ServiceInfo>> {
    host.services.inspect(&name).map(Json)
}

pub(super) async fn create(
    State(host): Shared,
    caller: Caller,
    Body(request): Body<CreateService>,
) -> Result<Json<ServiceInfo>> {
    reply::finish(async move { host.services.create(&host, &caller.store, request).await }).await
}

pub(super) async fn update(
    State(host): Shared,
    Named(name): Named,
    caller: Caller,
    Body(request): Body<UpdateService>,
) -> Result<Json<ServiceInfo>> {
    reply::finish(async move { host.services.update(&caller.store, &name, request).await }).await
}

pub(super) async fn remove(State(host): Shared, Named(name): Named) -> Result<Json<Removed>> {
    reply::finish(
        async move { host.services.remove(&host, &name).await.map(|()| Removed { name }) },
    )
    .await
}
