//! The routes. One address serves E2B's three APIs: the control calls, the content of volumes, and the
//! requests for a sandbox.

mod extract;
mod pages;
mod proxy;
mod sandboxes;
mod signed;
mod snapshots;
mod templates;
mod views;
mod volumes;

use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header::CONNECTION;
use axum::http::{HeaderValue, Method, StatusCode, Uri, Version};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, delete, get, post, put};
use futures::FutureExt;
use futures::future::BoxFuture;
use hyper::body::{Body as _, Incoming};
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use mvm_http::Tokens;

pub(crate) use self::extract::from_json;
use crate::error::Error;
use crate::sandboxes::Sandboxes;
use crate::templates::{Builds, Catalog, Uploads};
use crate::volumes::Volumes;

/// The parts that the routes use.
pub(crate) struct Gateway {
    pub tokens: Tokens,
    pub addresses: Addresses,
    pub catalog: Arc<Catalog>,
    pub uploads: Arc<Uploads>,
    pub builds: Arc<Builds>,
    pub volumes: Arc<Volumes>,
    pub sandboxes: Arc<Sandboxes>,
}

/// How clients reach the gateway.
pub(crate) struct Addresses {
    pub scheme: &'static str,
    /// The host name `PORT-ID.` followed by this stands for a sandbox's port.
    pub domain: String,
    /// Whether such a name needs no token.
    pub is_public: bool,
}

type Shared = State<Arc<Gateway>>;

pub(crate) fn handler(
    gateway: Gateway,
) -> impl Fn(Request<Incoming>, SocketAddr) -> BoxFuture<'static, Response> + Clone {
    let gateway = Arc::new(gateway);
    let api = TowerToHyperService::new(router().with_state(gateway.clone()));
    let route = move |request: Request<Incoming>, peer| {
        if let Some(target) = proxy::Target::of(&request, &gateway.addresses) {
            let gateway = gateway.clone();
            return async move {
                proxy::forward(&gateway, target, request.map(Body::new), peer).await.into_response()
            }
            .boxed();
        }
        // A call is finished even if its client leaves, so that no change is left half made.
        let call = tokio::spawn(api.call(request));
        call.map(|answer| answer.map_err(Error::internal).into_response()).boxed()
    };
    move |request, peer| {
        let has_body = request.version() <= Version::HTTP_11 && !request.body().is_end_stream();
        let announce_end = move |mut response: Response| {
            // A body that is refused unread ends its connection, which the client must not use again.
            if has_body && response.status() >= StatusCode::BAD_REQUEST {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            response
        };
        route(request, peer).map(announce_end).boxed()
    }
}

fn router() -> Router<Arc<Gateway>> {
    let unsupported = async |method: Method, uri: Uri| {
        Error::new(
            StatusCode::NOT_IMPLEMENTED,
            format!("mvm does not support {method} {}", uri.path()),
        )
    };
    Router::new()
        .route("/health", get(async || StatusCode::NO_CONTENT))
        .route("/sandboxes", post(sandboxes::create))
        .route("/v2/sandboxes", get(sandboxes::list).post(sandboxes::create))
        .route("/sandboxes/{id}", get(sandboxes::inspect).delete(sandboxes::kill))
        .route("/sandboxes/{id}/connect", post(sandboxes::connect))
        .route("/v2/sandboxes/{id}/connect", post(sandboxes::connect))
        .route("/sandboxes/{id}/pause", post(sandboxes::pause))
        .route("/sandboxes/{id}/fork", post(sandboxes::fork))
        .route("/sandboxes/{id}/timeout", post(sandboxes::set_timeout))
        .route("/sandboxes/{id}/network", put(sandboxes::set_network))
        .route("/sandboxes/{id}/metrics", get(sandboxes::metrics))
        .route("/sandboxes/{id}/snapshots", post(snapshots::create))
        .route("/snapshots", get(snapshots::list))
        .route("/files", get(signed::transfer).post(signed::transfer))
        .route("/v3/templates", post(templates::request_build))
        .route("/v2/templates/{id}/builds/{build}", post(templates::start_build))
        .route("/templates/{id}/builds/{build}/status", get(templates::build_status))
        .route("/templates/{id}/files/{hash}", get(templates::offer_upload))
        .route("/uploads/{ticket}", put(templates::upload))
        .route("/templates/aliases/{name}", get(templates::find))
        .route("/templates/tags", post(templates::tag).delete(templates::untag))
        .route("/templates/{id}/tags", get(templates::tags))
        .route("/templates/{id}", delete(templates::remove))
        .route("/volumes", get(volumes::list).post(volumes::create))
        .route("/volumes/{id}", get(volumes::inspect).delete(volumes::remove))
        .route("/volumecontent/{id}/{kind}", any(volumes::content))
        .fallback(unsupported)
        .method_not_allowed_fallback(unsupported)
}
