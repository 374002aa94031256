//! The routes that put VMs to sleep and wake them, end their commands, start them again and remove them.

use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;
use mvm_api::{KillVm, RemoveVm, Removed, RestartVm, StartVm, VmInfo, Woken};
use mvm_runtime::{Lifecycle, Stopwatch, Vm};

use super::Use;
use super::body::Body;
use super::extract::{Caller, LazyCaller, NamedVm};
use super::reply::{self, ProgressReply};
use super::vms::describe;
use crate::error::Result;

pub(super) async fn sleep(
    State(lifecycle): Use<Lifecycle>,
    headers: HeaderMap,
    NamedVm(vm): NamedVm,
    caller: Caller,
) -> ProgressReply<VmInfo> {
    reply::with_progress(&headers, async move |progress| {
        lifecycle.sleep(&vm, caller.store, &progress).await?;
        Ok(info(&lifecycle, &vm).await)
    })
    .await
}

pub(super) async fn wake(
    watch: Stopwatch,
    State(lifecycle): Use<Lifecycle>,
    NamedVm(vm): NamedVm,
    caller: LazyCaller,
) -> Result<Json<Woken>> {
    reply::detached(async move {
        let woken = lifecycle.wake(&vm, caller.store().await.ok().as_ref(), watch).await?;
        Ok(Woken { name: vm.name().clone(), woken })
    })
    .await
}

pub(super) async fn kill(
    State(lifecycle): Use<Lifecycle>,
    NamedVm(vm): NamedVm,
    Body(request): Body<KillVm>,
) -> Result<Json<VmInfo>> {
    reply::detached(async move {
        lifecycle.kill(&vm, request).await?;
        Ok(info(&lifecycle, &vm).await)
    })
    .await
}

pub(super) async fn start(
    State(lifecycle): Use<Lifecycle>,
    NamedVm(vm): NamedVm,
    caller: LazyCaller,
    Body(request): Body<StartVm>,
) -> Result<Json<VmInfo>> {
    reply::detached(async move {
        lifecycle.start(&vm, request, caller.store().await.ok().as_ref()).await?;
        Ok(info(&lifecycle, &vm).await)
    })
    .await
}

pub(super) async fn restart(
    State(lifecycle): Use<Lifecycle>,
    NamedVm(vm): NamedVm,
    caller: LazyCaller,
    Body(request): Body<RestartVm>,
) -> Result<Json<VmInfo>> {
    reply::detached(async move {
        lifecycle.restart(&vm, request, caller.store().await.ok().as_ref()).await?;
        Ok(info(&lifecycle, &vm).await)
    })
    .await
}

pub(super) async fn remove(
    State(lifecycle): Use<Lifecycle>,
    NamedVm(vm): NamedVm,
    Body(RemoveVm { force }): Body<RemoveVm>,
) -> Result<Json<Removed>> {
    reply::detached(async move {
        lifecycle.remove(&vm, force).await?;
        Ok(Removed { name: vm.name().clone() })
    })
    .await
}

/// Of several callers who stop a VM at once, all but the first find that there is no such VM.
pub(super) async fn stop(lifecycle: Use<Lifecycle>, vm: NamedVm) -> Result<Json<Removed>> {
    remove(lifecycle, vm, Body(RemoveVm { force: true })).await
}

async fn info(lifecycle: &Lifecycle, vm: &Vm) -> VmInfo {
    describe(&lifecycle.launcher.pager, vm.view()).await
}
