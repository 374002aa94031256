//! The routes that lead to a guest's agent.
//!
//! A caller that upgrades on the Unix socket has its own socket handed to the VMM. So its stream does
//! not pass through the daemon, and outlives it. Over TCP, the daemon relays it.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use hyper::upgrade::{OnUpgrade, Upgraded};
use hyper_util::rt::TokioIo;
use mvm_api::{Attach, ConnectToPort, CopyFiles, Exec, ExecResult, STREAM_PROTOCOL};
use mvm_runtime::{Agent, Lifecycle, StreamRequest, Vm};
use tokio::io::copy_bidirectional;
use tokio::net::UnixStream;

use super::Use;
use super::body::Body;
use super::extract::{LazyCaller, NamedVm, Upgrade};
use super::openapi::{Operation, Part};
use crate::error::{Error, Result};

/// The reply that begins a stream. `Upgrade` describes it.
pub(super) struct Switched;

impl Part for Switched {}

impl IntoResponse for Switched {
    fn into_response(self) -> Response {
        let headers = [(header::CONNECTION, "upgrade"), (header::UPGRADE, STREAM_PROTOCOL)];
        (StatusCode::SWITCHING_PROTOCOLS, headers).into_response()
    }
}

/// The reply to `exec`: a stream, or the command's whole output.
pub(super) enum Executed {
    Streaming(Switched),
    Ended(ExecResult),
}

impl Part for Executed {
    fn describe(operation: &mut Operation) {
        Json::<ExecResult>::describe(operation);
    }
}

impl IntoResponse for Executed {
    fn into_response(self) -> Response {
        match self {
            Self::Streaming(switched) => switched.into_response(),
            Self::Ended(result) => Json(result).into_response(),
        }
    }
}

pub(super) async fn exec(
    NamedVm(vm): NamedVm,
    upgrade: Upgrade,
    Body(request): Body<Exec>,
) -> Result<Executed> {
    let request = StreamRequest::exec(request)?;
    if upgrade.0.is_some() {
        return begin_stream(vm, upgrade, request).await.map(Executed::Streaming);
    }
    Ok(Executed::Ended(vm.agent().await?.run_to_end(&request).await?))
}

pub(super) async fn attach(
    NamedVm(vm): NamedVm,
    upgrade: Upgrade,
    Body(request): Body<Attach>,
) -> Result<Switched> {
    begin_stream(vm, upgrade, StreamRequest::attach(request)).await
}

pub(super) async fn connect_to_port(
    NamedVm(vm): NamedVm,
    upgrade: Upgrade,
    Body(request): Body<ConnectToPort>,
) -> Result<Switched> {
    begin_stream(vm, upgrade, StreamRequest::connect(request)).await
}

pub(super) async fn copy_in(
    State(lifecycle): Use<Lifecycle>,
    NamedVm(vm): NamedVm,
    caller: LazyCaller,
    upgrade: Upgrade,
    Body(request): Body<CopyFiles>,
) -> Result<Switched> {
    begin_copy(lifecycle, vm, caller, true, upgrade, StreamRequest::copy_in(request)).await
}

pub(super) async fn copy_out(
    State(lifecycle): Use<Lifecycle>,
    NamedVm(vm): NamedVm,
    caller: LazyCaller,
    upgrade: Upgrade,
    Body(request): Body<CopyFiles>,
) -> Result<Switched> {
    begin_copy(lifecycle, vm, caller, false, upgrade, StreamRequest::copy_out(request)).await
}

/// Agrees to the caller's upgrade, and connects the caller to the agent once that is done.
async fn begin_stream(vm: Vm, upgrade: Upgrade, request: StreamRequest) -> Result<Switched> {
    let (upgrade, agent) = (required(upgrade)?, vm.agent().await?);
    // If any of this fails, the caller sees its stream end without an exit frame.
    tokio::spawn(async move { connect(&agent, upgrade.await.ok()?, &request).await });
    Ok(Switched)
}

/// Like `begin_stream`, for a VM that may have ended. With `writes`, the copy goes into the VM.
async fn begin_copy(
    lifecycle: Arc<Lifecycle>,
    vm: Vm,
    caller: LazyCaller,
    writes: bool,
    upgrade: Upgrade,
    request: StreamRequest,
) -> Result<Switched> {
    let upgrade = required(upgrade)?;
    let access = async move {
        lifecycle.access_files(&vm, writes, caller.store().await.ok().as_ref()).await
    };
    let files = tokio::spawn(access).await??;
    if !files.is_temporary() {
        return begin_stream(files.vm.clone(), Upgrade(Some(upgrade)), request).await;
    }
    let agent = files.vm.agent().await?;
    // The daemon relays this stream, since it must end the temporary VM afterwards.
    tokio::spawn(async move {
        let _files = files;
        relay(&agent, upgrade.await.ok()?, &request).await
    });
    Ok(Switched)
}

fn required(Upgrade(upgrade): Upgrade) -> Result<OnUpgrade> {
    upgrade.ok_or_else(|| Error::Invalid(format!("this call needs `Upgrade: {STREAM_PROTOCOL}`")))
}

async fn connect(agent: &Agent, caller: Upgraded, request: &StreamRequest) -> Option<()> {
    match caller.downcast::<TokioIo<UnixStream>>() {
        Ok(local) => {
            let socket = local.io.into_inner().into_std().ok()?;
            agent.hand_over(socket.into(), request, &local.read_buf).await.ok()
        }
        Err(remote) => relay(agent, remote, request).await,
    }
}

async fn relay(agent: &Agent, caller: Upgraded, request: &StreamRequest) -> Option<()> {
    let (mut ours, theirs) = UnixStream::pair().ok()?;
    agent.hand_over(theirs.into_std().ok()?.into(), request, &[]).await.ok()?;
    copy_bidirectional(&mut TokioIo::new(caller), &mut ours).await.ok().map(drop)
}
