//! The routes that concern the daemon itself.

use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use mvm_api::{Health, ServerInfo, Shutdown};
use mvm_pools::{Pools, Services};
use mvm_runtime::{HostCpuProbe, Launcher, Lifecycle, Pager, Registry};
use mvm_store::Stores;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::body::Body;
use super::extract::LazyCaller;
use super::openapi::{JSON, Operation, Part};
use super::{Use, reply, table};
use crate::config::{Config, LiveConfig};
use crate::error::{Error, Result};
use crate::metrics::{self, Metrics, Sources};
use crate::shutdown::ShutdownState;
use crate::wiring::DaemonFacts;

pub(super) async fn info(
    State(facts): Use<DaemonFacts>,
    State(shutdown): Use<ShutdownState>,
) -> Json<ServerInfo> {
    Json(ServerInfo {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        pid: std::process::id(),
        on_demand: facts.is_on_demand,
        drain_timeout_ms: shutdown.drain_timeout.as_millis().try_into().unwrap_or(u64::MAX),
    })
}

/// Replies once the VMs are asleep or gone, unless they are kept. The daemon exits after that, even if
/// it had to leave a VM running.
pub(super) async fn shutdown(
    facts: Use<DaemonFacts>,
    State(shutdown): Use<ShutdownState>,
    State(services): Use<Services>,
    State(lifecycle): Use<Lifecycle>,
    caller: LazyCaller,
    Body(Shutdown { keep_vms, discard }): Body<Shutdown>,
) -> Result<Json<ServerInfo>> {
    if keep_vms && discard {
        return Err(Error::Invalid("give only one of keep_vms and discard".to_owned()));
    }
    reply::detached(async move {
        let Launcher { registry, preloaded, pager, .. } = &*lifecycle.launcher;
        let deadline = shutdown.begin_drain();
        services.close(if discard { Instant::now() } else { deadline }).await;
        registry.close();
        preloaded.close().await;
        let mut outcome = Ok(());
        if discard {
            outcome = lifecycle.remove_all().await;
        } else if !keep_vms {
            outcome = lifecycle.put_all_to_sleep(caller.store().await.ok().as_ref()).await;
        }
        if !registry.all().iter().any(|vm| vm.view().is_paged()) {
            pager.stop().await;
        }
        lifecycle.capturer.writes.wait_until_idle().await;
        shutdown.request();
        outcome?;
        Ok(info(facts, State(shutdown)).await.0)
    })
    .await
}

/// No store is checked: each caller names its own, and an outage is no reason to restart a host.
pub(super) async fn health(
    State(facts): Use<DaemonFacts>,
    State(shutdown): Use<ShutdownState>,
    State(config): Use<LiveConfig>,
    State(cpu): Use<HostCpuProbe>,
    State(pager): Use<Pager>,
) -> HealthReply {
    let checks = [
        ("draining", !shutdown.is_draining()),
        ("config", Config::load(&config.home).is_ok()),
        // The CPU's model is kept once it is known, so it does not show that KVM is still there.
        ("kvm", mvm_runtime::check_kvm().is_ok() && cpu.get().await.is_ok()),
        ("userfaultfd", mvm_runtime::check_userfaultfd().is_ok()),
        ("vmm", facts.vmm_program.is_file()),
        ("handler", pager.report().await.is_answered()),
    ];
    let failed = checks.into_iter().filter(|(_, is_ok)| !is_ok);
    let problems: Vec<String> = failed.map(|(name, _)| name.to_owned()).collect();
    HealthReply(Health { ok: problems.is_empty(), problems })
}

/// A [`Health`], sent with status 200 or 503.
pub(super) struct HealthReply(Health);

impl IntoResponse for HealthReply {
    fn into_response(self) -> Response {
        let status = if self.0.ok { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
        (status, Json(self.0)).into_response()
    }
}

impl Part for HealthReply {
    fn describe(operation: &mut Operation) {
        for (status, description) in [("200", "It can"), ("503", "It cannot, or is draining")] {
            let schema = operation.schema::<Health>();
            operation.response(status, description, Some((JSON, schema)));
        }
    }
}

/// The metrics, in the OpenMetrics text format.
pub(super) struct Exposition(String);

pub(super) async fn metrics(
    State(own): Use<Metrics>,
    State(shutdown): Use<ShutdownState>,
    State(registry): Use<Registry>,
    State(pager): Use<Pager>,
    State(stores): Use<Stores>,
    State(pools): Use<Pools>,
    State(services): Use<Services>,
) -> Exposition {
    let sources = Sources {
        registry: &registry,
        pager: &pager,
        stores: &stores,
        pools: &pools,
        services: &services,
        is_draining: shutdown.is_draining(),
    };
    Exposition(metrics::scrape(&own, sources).await)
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
    Json(table::all().document())
}
