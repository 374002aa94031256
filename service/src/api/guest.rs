//! The routes that lead to a guest's agent.
//!
//! A caller that upgrades on the Unix socket has its own socket handed to the VMM. So its stream does
//! not pass through the service, and outlives it. Over TCP, the service relays it.

use std::sync::Arc;

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use mvm_agent::protocol::{self, Command, Request};
use tokio::io::copy_bidirectional;
use tokio::net::UnixStream;

use super::body::Body;
use super::extract::{NamedVm, Upgrade};
use super::openapi::{Operation, Part};
use crate::error::{Error, Result};
use crate::types::{self, Attach, CopyFiles, Exec, ExecResult, Process, STREAM_PROTOCOL};
use crate::vm::{Vm, collect, greeting};

/// The reply that begins a stream. `Upgrade` describes it.
pub(super) struct Switched;

impl Part for Switched {}

impl IntoResponse for Switched {
    fn into_response(self) -> Response {
        let headers = [(header::CONNECTION, "upgrade"), (header::UPGRADE, STREAM_PROTOCOL)];
        (StatusCode::SWITCHING_PROTOCOLS, headers).into_response()
    }
}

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
    let Process { command: arguments, env, workdir: folder, user } = request.process;
    if arguments.is_empty() {
        return Err(Error::Invalid("give a command".to_owned()));
    }
    let command = Command { arguments, environment: env.into_iter().collect(), folder, user };
    let timeout = types::duration("timeout_ms", request.timeout_ms)?;
    let request = Request::Exec(protocol::Exec { command, terminal: request.terminal, timeout });
    if upgrade.0.is_some() {
        return join(vm, upgrade, &request).await.map(Executed::Streaming);
    }
    vm.check_agent().await?;
    let link = vm.link(&request).await?;
    vm.heard(link.talk(collect).await).await.map(Executed::Ended)
}

pub(super) async fn attach(
    NamedVm(vm): NamedVm,
    upgrade: Upgrade,
    Body(request): Body<Attach>,
) -> Result<Switched> {
    join(vm, upgrade, &Request::Attach { terminal: request.terminal }).await
}

pub(super) async fn copy_in(
    NamedVm(vm): NamedVm,
    upgrade: Upgrade,
    Body(request): Body<CopyFiles>,
) -> Result<Switched> {
    join(vm, upgrade, &Request::CopyIn { path: request.path, name: request.name }).await
}

pub(super) async fn copy_out(
    NamedVm(vm): NamedVm,
    upgrade: Upgrade,
    Body(request): Body<CopyFiles>,
) -> Result<Switched> {
    join(vm, upgrade, &Request::CopyOut { path: request.path }).await
}

async fn join(vm: Arc<Vm>, Upgrade(upgrade): Upgrade, request: &Request) -> Result<Switched> {
    let missing = || Error::Invalid(format!("this call needs `Upgrade: {STREAM_PROTOCOL}`"));
    let (upgrade, greeting) = (upgrade.ok_or_else(missing)?, greeting(request)?);
    vm.check_agent().await?;
    // If any of this fails, the caller sees its stream end without an exit frame.
    tokio::spawn(async move { connect(&vm, upgrade.await.ok()?, greeting).await });
    Ok(Switched)
}

async fn connect(vm: &Vm, caller: Upgraded, greeting: Vec<u8>) -> Option<()> {
    let hand_over =
        async |socket: UnixStream, bytes| vm.join(socket.into_std().ok()?.into(), bytes).await.ok();
    match caller.downcast::<TokioIo<UnixStream>>() {
        Ok(local) => {
            hand_over(local.io.into_inner(), [&greeting[..], &local.read_buf].concat()).await
        }
        Err(remote) => {
            let (mut ours, theirs) = UnixStream::pair().ok()?;
            hand_over(theirs, greeting).await?;
            copy_bidirectional(&mut TokioIo::new(remote), &mut ours).await.ok().map(drop)
        }
    }
}
