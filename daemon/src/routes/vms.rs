//! The routes that start, show, change and stop VMs.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures::future::join_all;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use mvm_api::{Answer, Ask, ForkVm, InputSent, LogQuery, Restored, RunVm, UpdateVm, VmInfo};
use mvm_runtime::{CheckedRequest, Launcher, Pager, Registry, Stopwatch, Vm, VmFilter, VmView};
use serde_json::json;
use tokio::sync::oneshot;

use super::body::{Body, ConsoleInput};
use super::extract::{LazyCaller, NamedVm};
use super::openapi::{Operation, Part};
use super::query::Filters;
use super::{Use, reply};
use crate::error::{Error, Result};
use crate::shutdown::ShutdownState;

const BYTES: &str = "application/octet-stream";

pub(super) async fn list(
    State(registry): Use<Registry>,
    State(pager): Use<Pager>,
    Filters(filters): Filters,
) -> Result<Json<Vec<VmInfo>>> {
    let filter = VmFilter::new(&filters)?;
    let views: Vec<VmView> = registry.named().iter().map(Vm::view).collect();
    let report = if views.iter().any(VmView::is_paged) { Some(pager.report().await) } else { None };
    let mut vms = join_all(views.iter().map(|vm| vm.info(report.as_ref()))).await;
    vms.retain(|vm| filter.matches(vm));
    Ok(Json(vms))
}

pub(super) async fn inspect(State(pager): Use<Pager>, NamedVm(vm): NamedVm) -> Json<VmInfo> {
    Json(describe(&pager, vm.view()).await)
}

pub(super) async fn run(
    State(launcher): Use<Launcher>,
    State(pager): Use<Pager>,
    caller: LazyCaller,
    Body(request): Body<RunVm>,
) -> Result<Json<VmInfo>> {
    // This future is dropped when the caller goes away, who would then never learn of the VM.
    let (_present, gone) = oneshot::channel::<()>();
    reply::detached(async move {
        let vm = launcher.boot(caller.store(), request, gone.map(drop).boxed()).await?;
        Ok(describe(&pager, vm.view()).await)
    })
    .await
}

pub(super) async fn fork(
    watch: Stopwatch,
    State(launcher): Use<Launcher>,
    NamedVm(vm): NamedVm,
    Body(request): Body<ForkVm>,
) -> Result<Json<Vec<Restored>>> {
    reply::detached(async move { Ok(launcher.fork(&vm, request, watch).await?) }).await
}

pub(super) async fn ask(NamedVm(vm): NamedVm, Body(ask): Body<Ask>) -> Result<Json<Answer>> {
    let request = CheckedRequest::new(&ask.request, ask.timeout_ms, vm.view().has_agent())?;
    Ok(Json(Answer { output: vm.ask(&request).await? }))
}

/// A rollback ends the wait too, and a sleep does not.
pub(super) async fn wait(
    State(shutdown): Use<ShutdownState>,
    State(pager): Use<Pager>,
    NamedVm(vm): NamedVm,
) -> Result<Json<VmInfo>> {
    tokio::select! {
        biased;
        view = vm.ended_after(vm.view()) => Ok(Json(describe(&pager, view).await)),
        () = shutdown.exiting() => Err(Error::shutting_down()),
    }
}

pub(super) async fn update(
    pager: Use<Pager>,
    vm: NamedVm,
    Body(request): Body<UpdateVm>,
) -> Result<Json<VmInfo>> {
    vm.0.update(request).await?;
    Ok(inspect(pager, vm).await)
}

pub(super) async fn pause(pager: Use<Pager>, vm: NamedVm) -> Result<Json<VmInfo>> {
    vm.0.pause().await?;
    Ok(inspect(pager, vm).await)
}

pub(super) async fn resume(pager: Use<Pager>, vm: NamedVm) -> Result<Json<VmInfo>> {
    vm.0.resume().await?;
    Ok(inspect(pager, vm).await)
}

/// The bytes of a console log, as they are read.
pub(super) struct Log(axum::body::Body);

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

/// If the daemon exits, the body is cut off with an error, so that it does not look like the VM's end.
pub(super) async fn log(
    State(shutdown): Use<ShutdownState>,
    NamedVm(vm): NamedVm,
    query: LogQuery,
) -> Result<Log> {
    // No log is this long, and a read at an offset near 2^63 would fail instead of finding the end.
    let log = vm.view().console().read(query.offset.min(1 << 62), query.follow).await?;
    let next = async |(mut log, shutdown): (stream::BoxStream<'static, _>, Arc<ShutdownState>)| {
        let piece = tokio::select! {
            piece = log.next() => piece?,
            () = shutdown.exiting() => Err(Error::shutting_down()),
        };
        Some((piece, (log, shutdown)))
    };
    Ok(Log(axum::body::Body::from_stream(stream::unfold((log.err_into().boxed(), shutdown), next))))
}

pub(super) async fn input(
    NamedVm(vm): NamedVm,
    ConsoleInput(bytes): ConsoleInput,
) -> Result<Json<InputSent>> {
    Ok(Json(InputSent { log_offset: vm.awake().await?.console().send_input(bytes.into()).await? }))
}

pub(super) async fn describe(pager: &Pager, vm: VmView) -> VmInfo {
    let report = if vm.is_paged() { Some(pager.report().await) } else { None };
    vm.info(report.as_ref()).await
}
