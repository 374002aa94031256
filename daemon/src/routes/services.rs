//! The routes for services.

use axum::Json;
use axum::extract::State;
use mvm_api::{CreateService, Removed, ServiceInfo, UpdateService};
use mvm_pools::Services;

use super::body::Body;
use super::extract::{Caller, Named};
use super::{Use, reply};
use crate::error::Result;
use crate::shutdown::ShutdownState;

pub(super) async fn list(State(services): Use<Services>) -> Json<Vec<ServiceInfo>> {
    Json(services.list())
}

pub(super) async fn inspect(
    State(services): Use<Services>,
    Named(name): Named,
) -> Result<Json<ServiceInfo>> {
    Ok(Json(services.inspect(&name)?))
}

pub(super) async fn create(
    State(services): Use<Services>,
    caller: Caller,
    Body(request): Body<CreateService>,
) -> Result<Json<ServiceInfo>> {
    reply::detached(async move { Ok(services.create(&caller.store, request).await?) }).await
}

pub(super) async fn update(
    State(services): Use<Services>,
    Named(name): Named,
    caller: Caller,
    Body(request): Body<UpdateService>,
) -> Result<Json<ServiceInfo>> {
    reply::detached(async move { Ok(services.update(&caller.store, &name, request).await?) }).await
}

pub(super) async fn remove(
    State(services): Use<Services>,
    State(shutdown): Use<ShutdownState>,
    Named(name): Named,
) -> Result<Json<Removed>> {
    reply::detached(async move {
        services.remove(&name, shutdown.drain_timeout).await?;
        Ok(Removed { name })
    })
    .await
}
