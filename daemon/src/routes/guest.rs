//! The routes that lead to a guest's agent.
//!
//! A caller that upgrades on the Unix socket has its own socket handed to the VMM. So its stream does
//! not pass through the daemon, and outlives it. Over TCP, the daemon relays it.

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use mvm_api::{Attach, CopyFiles, Exec, ExecResult, STREAM_PROTOCOL};
use mvm_runtime::{Agent, StreamRequest, Vm};
use tokio::io::copy_bidirectional;
use tokio::net::UnixStream;

use super::body::Body;
use super::extract::{NamedVm, Upgrade};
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

pub(super) async fn copy_in(
    NamedVm(vm): NamedVm,
    upgrade: Upgrade,
    Body(request): Body<CopyFiles>,
) -> Result<Switched> {
    begin_stream(vm, upgrade, StreamRequest::copy_in(request)).await
}

pub(super) async fn copy_out(
    NamedVm(vm): NamedVm,
    upgrade: Upgrade,
    Body(request): Body<CopyFiles>,
) -> Result<Switched> {
    begin_stream(vm, upgrade, StreamRequest::copy_out(request)).await
}

/// Agrees to the caller's upgrade, and connects the caller to the agent once that is done.
async fn begin_stream(
    vm: Vm,
    Upgrade(upgrade): Upgrade,
    request: StreamRequest,
) -> Result<Switched> {
    let missing = || Error::Invalid(format!("this call needs `Upgrade: {STREAM_PROTOCOL}`"));
    let (upgrade, agent) = (upgrade.ok_or_else(missing)?, vm.agent().await?);
    // If any of this fails, the caller sees its stream end without an exit frame.
    tokio::spawn(async move { connect(&agent, upgrade.await.ok()?, &request).await });
    Ok(Switched)
}

async fn connect(agent: &Agent, caller: Upgraded, request: &StreamRequest) -> Option<()> {
    match caller.downcast::<TokioIo<UnixStream>>() {
        Ok(local) => {
            let socket = local.io.into_inner().into_std().ok()?;
            agent.hand_over(socket.into(), request, &local.read_buf).await.ok()
        }
        Err(remote) => {
            let (mut ours, theirs) = UnixStream::pair().ok()?;
            agent.hand_over(theirs.into_std().ok()?.into(), request, &[]).await.ok()?;
            copy_bidirectional(&mut TokioIo::new(remote), &mut ours).await.ok().map(drop)
        }
    }
}
