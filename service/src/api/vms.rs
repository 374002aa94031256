use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::{BytesRejection, QueryRejection};
use axum::extract::{Query, State};
use bytes::Bytes;
use futures::future::join_all;
use mvm_vmm::MAX_CONSOLE_INPUT;

use super::extract::{Body, NamedVm};
use super::{Shared, reply};
use crate::error::{Error, Result};
use crate::host::Host;
use crate::launch;
use crate::types::{InputSent, LogQuery, Removed, RunVm, VmInfo};
use crate::vm::Vm;

pub(super) async fn list(State(host): Shared) -> Json<Vec<VmInfo>> {
    Json(describe(&host, &host.vms.all()).await)
}

pub(super) async fn run(State(host): Shared, Body(request): Body<RunVm>) -> Result<Json<VmInfo>> {
    reply::finish(async move { Ok(launch::run(&host, request).await?.info(None).await) }).await
}

pub(super) async fn inspect(State(host): Shared, NamedVm(vm): NamedVm) -> Json<VmInfo> {
    Json(describe(&host, &[vm]).await.remove(0))
}

pub(super) async fn stop(State(host): Shared, NamedVm(vm): NamedVm) -> Result<Json<Removed>> {
    reply::finish(async move {
        host.vms.stop(&vm).await;
        Ok(Removed { name: vm.name.clone() })
    })
    .await
}

pub(super) async fn pause(host: Shared, vm: NamedVm) -> Result<Json<VmInfo>> {
    vm.0.call("pause", |vmm| vmm.pause()).await?;
    Ok(inspect(host, vm).await)
}

pub(super) async fn resume(host: Shared, vm: NamedVm) -> Result<Json<VmInfo>> {
    vm.0.call("resume", |vmm| vmm.resume()).await?;
    Ok(inspect(host, vm).await)
}

pub(super) async fn log(
    NamedVm(vm): NamedVm,
    query: Result<Query<LogQuery>, QueryRejection>,
) -> Result<axum::body::Body> {
    let Query(query) = query.map_err(|refusal| Error::Invalid(refusal.body_text()))?;
    Ok(axum::body::Body::from_stream(vm.log(query.offset, query.follow).await?))
}

pub(super) async fn input(
    NamedVm(vm): NamedVm,
    body: Result<Bytes, BytesRejection>,
) -> Result<Json<InputSent>> {
    let Some(bytes) = body.ok().filter(|bytes| bytes.len() <= MAX_CONSOLE_INPUT) else {
        let limit = MAX_CONSOLE_INPUT >> 10;
        return Err(Error::Invalid(format!("console input is limited to {limit} KiB at a time")));
    };
    Ok(Json(InputSent { log_offset: vm.send_input(bytes.into()).await? }))
}

async fn describe(host: &Host, vms: &[Arc<Vm>]) -> Vec<VmInfo> {
    let report =
        if vms.iter().any(|vm| vm.is_restored()) { Some(host.pager.report().await) } else { None };
    join_all(vms.iter().map(|vm| vm.info(report.as_ref()))).await
}
