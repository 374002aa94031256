use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::{BytesRejection, QueryRejection};
use axum::extract::{Query, State};
use axum::http::HeaderMap;
use bytes::Bytes;
use futures::future::join_all;
use mvm_vmm::MAX_CONSOLE_INPUT;
use tokio::sync::oneshot;

use super::extract::{Body, Caller, NamedVm};
use super::{Shared, reply};
use crate::error::{Error, Result};
use crate::host::Host;
use crate::launch;
use crate::stopwatch::Stopwatch;
use crate::types::{Answer, Ask, ForkVm, InputSent, LogQuery, Removed, Restored};
use crate::types::{RunVm, UpdateVm, VmInfo};
use crate::vm::{Question, Vm};

pub(super) async fn list(State(host): Shared) -> Json<Vec<VmInfo>> {
    Json(describe(&host, &host.vms.all()).await)
}

pub(super) async fn run(
    State(host): Shared,
    headers: HeaderMap,
    Body(request): Body<RunVm>,
) -> Result<Json<VmInfo>> {
    // This future is dropped when the caller goes away, who would never learn of the VM.
    let (_present, gone) = oneshot::channel::<()>();
    reply::finish(async move {
        let store = async { Ok(Caller::of(&headers, &host).await?.store) };
        let vm = launch::run(&host, store, request, async { drop(gone.await) }).await?;
        Ok(describe(&host, &[vm]).await.remove(0))
    })
    .await
}

pub(super) async fn fork(
    watch: Stopwatch,
    State(host): Shared,
    NamedVm(vm): NamedVm,
    Body(request): Body<ForkVm>,
) -> Result<Json<Vec<Restored>>> {
    reply::finish(async move { launch::fork(&host, &vm, request, watch).await }).await
}

pub(super) async fn ask(NamedVm(vm): NamedVm, Body(ask): Body<Ask>) -> Result<Json<Answer>> {
    let question = Question::new(&ask.request, ask.timeout_ms, vm.has_agent())?;
    Ok(Json(Answer { output: vm.ask(&question).await? }))
}

pub(super) async fn wait(host: Shared, vm: NamedVm) -> Json<VmInfo> {
    vm.0.ended().await;
    inspect(host, vm).await
}

pub(super) async fn update(
    host: Shared,
    vm: NamedVm,
    Body(request): Body<UpdateVm>,
) -> Result<Json<VmInfo>> {
    vm.0.adjust(request).await?;
    Ok(inspect(host, vm).await)
}

pub(super) async fn inspect(State(host): Shared, NamedVm(vm): NamedVm) -> Json<VmInfo> {
    Json(describe(&host, &[vm]).await.remove(0))
}

pub(super) async fn stop(NamedVm(vm): NamedVm) -> Result<Json<Removed>> {
    reply::finish(async move {
        vm.stop().await;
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
        if vms.iter().any(|vm| vm.is_paged()) { Some(host.pager.report().await) } else { None };
    join_all(vms.iter().map(|vm| vm.info(report.as_ref()))).await
}
