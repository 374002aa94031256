//! The REST API. `docs/api.md` describes each route.

mod extract;
mod guest;
mod images;
mod pools;
mod reply;
mod service;
mod snapshots;
mod store;
mod transfers;
mod vms;

use std::sync::Arc;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::routing::{get, post};

use crate::host::Host;

const MAX_BODY: usize = 1 << 20;

type Shared = axum::extract::State<Arc<Host>>;

pub(crate) fn router(host: Arc<Host>) -> Router {
    Router::new()
        .route("/v1/service", get(service::info))
        .route("/v1/service/shutdown", post(service::shutdown))
        .route("/v1/vms", get(vms::list).post(vms::run))
        .route("/v1/vms/{name}", get(vms::inspect).patch(vms::update).delete(vms::stop))
        .route("/v1/vms/{name}/pause", post(vms::pause))
        .route("/v1/vms/{name}/resume", post(vms::resume))
        .route("/v1/vms/{name}/console", get(vms::log).post(vms::input))
        .route("/v1/vms/{name}/wait", post(vms::wait))
        .route("/v1/vms/{name}/ask", post(vms::ask))
        .route("/v1/vms/{name}/fork", post(vms::fork))
        .route("/v1/vms/{name}/exec", post(guest::exec))
        .route("/v1/vms/{name}/attach", post(guest::attach))
        .route("/v1/vms/{name}/copy-in", post(guest::copy_in))
        .route("/v1/vms/{name}/copy-out", post(guest::copy_out))
        .route("/v1/vms/{name}/commit", post(images::commit))
        .route("/v1/images", get(images::list).post(images::import))
        .route("/v1/images/{name}", get(images::inspect).delete(images::remove))
        .route("/v1/snapshots", get(snapshots::list).post(snapshots::create))
        .route("/v1/snapshots/{name}", get(snapshots::inspect).delete(snapshots::remove))
        .route("/v1/snapshots/{name}/restore", post(snapshots::restore))
        .route("/v1/snapshots/{name}/copy", post(transfers::copy))
        .route("/v1/snapshots/{name}/export", post(transfers::export))
        .route("/v1/snapshots/{name}/import", post(transfers::import))
        .route("/v1/snapshots/{name}/export-firecracker", post(transfers::export_firecracker))
        .route("/v1/snapshots/{name}/import-firecracker", post(transfers::import_firecracker))
        .route("/v1/snapshots/{name}/tag", post(snapshots::tag))
        .route("/v1/snapshots/{name}/diff", post(snapshots::diff))
        .route("/v1/snapshots/{name}/record", post(snapshots::record))
        .route("/v1/snapshots/{name}/pull", post(snapshots::pull))
        .route("/v1/pools", get(pools::list).post(pools::create))
        .route("/v1/pools/{name}", get(pools::inspect).patch(pools::update).delete(pools::remove))
        .route("/v1/pools/{name}/take", post(pools::take))
        .route("/v1/store", get(store::stats))
        .route("/v1/store/verify", post(store::verify))
        .route("/v1/store/gc", post(store::collect))
        .route("/v1/store/prune", post(store::prune))
        .route("/v1/store/rotate-salt", post(store::rotate_salt))
        .route("/v1/store/change-key", post(store::change_key))
        .route("/v1/caches", get(store::caches))
        .fallback(reply::no_route)
        .layer(DefaultBodyLimit::max(MAX_BODY))
        .with_state(host)
}
