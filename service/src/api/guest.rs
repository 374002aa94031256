//! The routes that lead to a guest's agent.
//!
//! A caller that upgrades has its own socket handed to the VMM. So its stream does not pass through
//! the service, and outlives it.

use std::sync::Arc;

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use hyper_util::rt::TokioIo;
use hyper_util::server::conn::auto::upgrade::downcast;
use mvm_agent::protocol::{self, Command, Request};
use tokio::net::UnixStream;

use super::extract::{Body, NamedVm, Upgrade};
use crate::error::{Error, Result};
use crate::types::{self, Attach, CopyFiles, Exec, Process, STREAM_PROTOCOL};
use crate::vm::{Vm, collect, greeting};

pub(super) async fn exec(
    NamedVm(vm): NamedVm,
    upgrade: Upgrade,
    Body(request): Body<Exec>,
) -> Result<Response> {
    let Process { command: arguments, env, workdir: folder, user } = request.process;
    if arguments.is_empty() {
        return Err(Error::Invalid("give a command".to_owned()));
    }
    let command = Command { arguments, environment: env.into_iter().collect(), folder, user };
    let timeout = types::duration("timeout_ms", request.timeout_ms)?;
    let request = Request::Exec(protocol::Exec { command, terminal: request.terminal, timeout });
    if upgrade.0.is_some() {
        return join(vm, upgrade, &request).await;
    }
    vm.check_agent().await?;
    let link = vm.link(&request).await?;
    Ok(Json(vm.heard(link.talk(collect).await).await?).into_response())
}

pub(super) async fn attach(
    NamedVm(vm): NamedVm,
    upgrade: Upgrade,
    Body(request): Body<Attach>,
) -> Result<Response> {
    join(vm, upgrade, &Request::Attach { terminal: request.terminal }).await
}

pub(super) async fn copy_in(
    NamedVm(vm): NamedVm,
    upgrade: Upgrade,
    Body(request): Body<CopyFiles>,
) -> Result<Response> {
    join(vm, upgrade, &Request::CopyIn { path: request.path, name: request.name }).await
}

pub(super) async fn copy_out(
    NamedVm(vm): NamedVm,
    upgrade: Upgrade,
    Body(request): Body<CopyFiles>,
) -> Result<Response> {
    join(vm, upgrade, &Request::CopyOut { path: request.path }).await
}

async fn join(vm: Arc<Vm>, Upgrade(upgrade): Upgrade, request: &Request) -> Result<Response> {
    let missing = || Error::Invalid(format!("this call needs `Upgrade: {STREAM_PROTOCOL}`"));
    let (upgrade, mut bytes) = (upgrade.ok_or_else(missing)?, greeting(request)?);
    vm.check_agent().await?;
    // If any of this fails, the caller sees its stream end without an exit frame.
    tokio::spawn(async move {
        let parts = downcast::<TokioIo<UnixStream>>(upgrade.await.ok()?).ok()?;
        bytes.extend(parts.read_buf);
        vm.join(parts.io.into_inner().into_std().ok()?.into(), bytes).await.ok()
    });
    let headers = [(header::CONNECTION, "upgrade"), (header::UPGRADE, STREAM_PROTOCOL)];
    Ok((StatusCode::SWITCHING_PROTOCOLS, headers).into_response())
}
