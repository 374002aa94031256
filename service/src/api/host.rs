//! The routes that concern the service itself.

use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::body::Body;
use super::openapi::{JSON, Operation, Part};
use super::{Shared, reply, routes};
use crate::error::Result;
use crate::types::{Health, ServerInfo, Shutdown};
use crate::{Config, metrics};

pub(super) async fn info(State(host): Shared) -> Json<ServerInfo> {
    Json(ServerInfo {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        pid: std::process::id(),
        on_demand: host.is_on_demand,
        drain_timeout_ms: host.drain_timeout.as_millis().try_into().unwrap_or(u64::MAX),
    })
}

pub(super) async fn shutdown(
    State(host): Shared,
    Body(request): Body<Shutdown>,
) -> Result<Json<ServerInfo>> {
    reply::finish(async move {
        let deadline = host.begin_drain();
        host.services.close(if request.keep_vms { deadline } else { Instant::now() }).await;
        host.vms.close();
        host.backstage.close();
        if !request.keep_vms {
            tokio::join!(host.vms.stop_all(), host.backstage.stop_all());
        }
        if !host.vms.all().iter().chain(&host.backstage.all()).any(|vm| vm.is_paged()) {
            host.pager.stop().await;
        }
        drop(host.writes.write().await);
        host.shutdown.notify_one();
        Ok(info(State(host)).await.0)
    })
    .await
}

/// No store is checked: each is its caller's, and an outage is no reason to restart a host.
pub(super) async fn health(State(host): Shared) -> Health {
    let checks = [
        ("draining", !host.is_draining()),
        ("config", Config::load(&host.home).is_ok()),
        // The CPU's model is kept once it is known, so it does not show that KVM is still there.
        ("kvm", mvm_vmm::check_kvm().is_ok() && host.cpu().await.is_ok()),
        ("userfaultfd", mvm_vmm::check_userfaultfd().is_ok()),
        ("vmm", host.program("mvm-vmm").is_file()),
        ("handler", host.pager.report().await.is_answered()),
    ];
    let failed = checks.into_iter().filter(|(_, is_well)| !is_well);
    let problems: Vec<String> = failed.map(|(name, _)| name.to_owned()).collect();
    Health { ok: problems.is_empty(), problems }
}

impl IntoResponse for Health {
    fn into_response(self) -> Response {
        let status = if self.ok { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
        (status, Json(self)).into_response()
    }
}

impl Part for Health {
    fn describe(operation: &mut Operation) {
        for (status, description) in [("200", "It can"), ("503", "It cannot, or is draining")] {
            let schema = operation.schema::<Self>();
            operation.response(status, description, Some((JSON, schema)));
        }
    }
}

pub(super) struct Exposition(String);

pub(super) async fn metrics(State(host): Shared) -> Exposition {
    Exposition(metrics::scrape(&host).await)
}

impl IntoResponse for Exposition {
    fn into_response(self) -> Response {
        let media = "application/openmetrics-text; version=1.0.0; charset=utf-8";
        ([(header::CONTENT_TYPE, media)], self.0).into_response()
    }
}

impl Part for Exposition {
    fn describe(operation: &mut Operation) {
        let content = ("application/openmetrics-text", json!({"type": "string"}));
        operation.response("200", "Done", Some(content));
    }
}

pub(super) async fn openapi() -> Json<Value> {
    Json(routes::all().document())
}
