use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures::future::join_all;
use futures::{StreamExt, stream};
use serde_json::json;
use tokio::sync::oneshot;

use super::body::{Body, Typed};
use super::extract::{LaterCaller, NamedVm};
use super::openapi::{Operation, Part};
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
    caller: LaterCaller,
    Body(request): Body<RunVm>,
) -> Result<Json<VmInfo>> {
    // This future is dropped when the caller goes away, who would never learn of the VM.
    let (_present, gone) = oneshot::channel::<()>();
    reply::finish(async move {
        let store = caller.store(&host);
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

pub(super) async fn wait(host: Shared, vm: NamedVm) -> Result<Json<VmInfo>> {
    tokio::select! {
        biased;
        _ = vm.0.ended() => Ok(inspect(host, vm).await),
        () = host.leaving() => Err(Error::ShuttingDown),
    }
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
    vm.0.pause().await?;
    Ok(inspect(host, vm).await)
}

pub(super) async fn resume(host: Shared, vm: NamedVm) -> Result<Json<VmInfo>> {
    vm.0.resume().await?;
    Ok(inspect(host, vm).await)
}

pub(super) struct Log(axum::body::Body);

const BYTES: &str = "application/octet-stream";

impl IntoResponse for Log {
    fn into_response(self) -> Response {
        ([(header::CONTENT_TYPE, BYTES)], self.0).into_response()
    }
}

impl Part for Log {
    fn describe(operation: &mut Operation) {
        operation.response("200", "The guest's bytes", Some((BYTES, json!({}))));
    }
}

/// If the service leaves, the body is cut off, so that it does not look like the VM's end.
pub(super) async fn log(State(host): Shared, NamedVm(vm): NamedVm, query: LogQuery) -> Result<Log> {
    // No log is this long, and a read at an offset near 2^63 would fail instead of finding the end.
    let log = vm.log(query.offset.min(1 << 62), query.follow).await?.boxed();
    let pieces = stream::unfold((log, host), async |(mut log, host)| {
        let piece = tokio::select! {
            piece = log.next() => piece?,
            () = host.leaving() => Err(Error::ShuttingDown),
        };
        Some((piece, (log, host)))
    });
    Ok(Log(axum::body::Body::from_stream(pieces)))
}

pub(super) async fn input(NamedVm(vm): NamedVm, Typed(bytes): Typed) -> Result<Json<InputSent>> {
    Ok(Json(InputSent { log_offset: vm.send_input(bytes.into()).await? }))
}

async fn describe(host: &Host, vms: &[Arc<Vm>]) -> Vec<VmInfo> {
    let report =
        if vms.iter().any(|vm| vm.is_paged()) { Some(host.pager.report().await) } else { None };
    join_all(vms.iter().map(|vm| vm.info(report.as_ref()))).await
}
