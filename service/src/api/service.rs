use axum::Json;
use axum::extract::State;

use super::extract::Body;
use super::{Shared, reply};
use crate::error::Result;
use crate::types::{ServiceInfo, Shutdown};

pub(super) async fn info() -> Json<ServiceInfo> {
    Json(ServiceInfo { version: env!("CARGO_PKG_VERSION").to_owned(), pid: std::process::id() })
}

pub(super) async fn shutdown(
    State(host): Shared,
    Body(request): Body<Shutdown>,
) -> Result<Json<ServiceInfo>> {
    reply::finish(async move {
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
        Ok(info().await.0)
    })
    .await
}
