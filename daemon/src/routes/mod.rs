//! The REST API. `docs/openapi.json` is made from the table of its routes.

mod body;
mod daemon;
mod extract;
mod guest;
mod images;
mod inputs;
mod lifecycle;
mod monitor;
mod openapi;
mod pools;
mod query;
mod reply;
mod services;
mod snapshots;
mod store;
mod table;
mod tokens;
mod transfers;
mod vms;
mod volumes;

use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{Method, Uri};
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::Response;
use mvm_http::Tokens;

use crate::error::{Error, Result};
use crate::metrics::Metrics;
use crate::wiring::Components;

/// The one route that needs no token.
const HEALTH: &str = "/health";

/// Extracts one of the daemon's components, for a handler that uses it.
type Use<T> = State<Arc<T>>;

/// The router for one listener. With `tokens`, each call must present one of them.
pub(crate) fn router(components: &Components, tokens: Option<Tokens>) -> Router {
    let mut router = table::all()
        .router
        .fallback(async |uri: Uri| Error::UnknownRoute(uri.path().to_owned()))
        .method_not_allowed_fallback(async |method: Method| Error::WrongMethod(method.to_string()));
    if let Some(tokens) = tokens {
        router = router.layer(from_fn_with_state(Arc::new(tokens), tokens::check));
    }
    let router = router.layer(from_fn(check_host_header));
    router
        .layer(from_fn_with_state(components.metrics.clone(), count_call))
        .with_state(components.clone())
}

/// Refuses a request whose `Host` header is missing, repeated or malformed, as HTTP/1.1 requires.
/// Any well-formed name passes, so this is not access control.
async fn check_host_header(request: Request, next: Next) -> Result<Response> {
    let checked = mvm_http::check_host(request.version(), request.headers());
    checked.map_err(|problem| Error::Invalid(problem.to_owned()))?;
    Ok(next.run(request).await)
}

/// Logs each call, and counts it by its status.
async fn count_call(State(metrics): Use<Metrics>, request: Request, next: Next) -> Response {
    let (began, method, uri) = (Instant::now(), request.method().clone(), request.uri().clone());
    let response = next.run(request).await;
    let (status, ms) = (response.status().as_u16(), mvm_api::millis(began.elapsed()));
    tracing::debug!(%method, path = uri.path(), status, ms, "answered a call");
    metrics.note_call(status);
    response
}
