//! The REST API. `docs/openapi.json` is made from the table of its routes.

mod body;
mod extract;
mod guest;
mod host;
mod images;
mod inputs;
mod openapi;
mod pools;
mod reply;
mod routes;
mod services;
mod snapshots;
mod store;
mod tokens;
mod transfers;
mod vms;

use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use axum::extract::Request;
use axum::http::{Method, Uri};
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::Response;

pub(crate) use self::tokens::Tokens;
use crate::error::{Error, Result};
use crate::host::Host;
use crate::{http, types};

/// The one route that needs no token.
const HEALTH: &str = "/health";

type Shared = axum::extract::State<Arc<Host>>;

pub(crate) fn router(host: &Arc<Host>, tokens: Option<Tokens>) -> Router {
    let mut router = routes::all()
        .router
        .fallback(async |uri: Uri| Error::UnknownRoute(uri.path().to_owned()))
        .method_not_allowed_fallback(async |method: Method| Error::WrongMethod(method.to_string()));
    if let Some(tokens) = tokens {
        router = router.layer(from_fn_with_state(Arc::new(tokens), tokens::check));
    }
    let router = router.layer(from_fn(check_host));
    router.layer(from_fn_with_state(host.clone(), note)).with_state(host.clone())
}

async fn check_host(request: Request, next: Next) -> Result<Response> {
    let checked = http::check_host(request.version(), request.headers());
    checked.map_err(|problem| Error::Invalid(problem.to_owned()))?;
    Ok(next.run(request).await)
}

async fn note(host: Shared, request: Request, next: Next) -> Response {
    let (began, method, uri) = (Instant::now(), request.method().clone(), request.uri().clone());
    let response = next.run(request).await;
    let (status, ms) = (response.status().as_u16(), types::millis(began.elapsed()));
    tracing::debug!(%method, path = uri.path(), status, ms, "answered a call");
    host.metrics.note_call(status);
    response
}
