//! Passes a request on to a port of a sandbox, if it has one of the sandbox's tokens.

use std::net::SocketAddr;

use axum::Json;
use axum::body::Body;
use axum::http::header::{CONTENT_SECURITY_POLICY, HOST, SET_COOKIE, X_CONTENT_TYPE_OPTIONS};
use axum::http::{HeaderMap, HeaderValue, Method, Request, StatusCode};
use axum::response::{IntoResponse, Response};
use hyper::upgrade;
use hyper_util::rt::TokioIo;
use mvm_envd::TOKEN_HEADER;
use mvm_http::forwarding;
use serde_json::json;

use super::{Addresses, Gateway, signed};
use crate::error::{Error, Result};
use crate::ids::Token;

const ID_HEADER: &str = "e2b-sandbox-id";
const PORT_HEADER: &str = "e2b-sandbox-port";
const TRAFFIC_TOKEN_HEADER: &str = "e2b-traffic-access-token";
/// The code interpreter runs whatever it is sent, so its port is never public.
const INTERPRETER_PORT: u16 = 49999;

/// The sandbox and the port that a request is for.
pub(super) struct Target {
    id: String,
    port: u16,
    /// Whether the request has named it in its host name, and not in the SDKs' two headers.
    is_by_name: bool,
}

impl Target {
    pub fn of<B>(request: &Request<B>, addresses: &Addresses) -> Option<Self> {
        let header = |name| request.headers().get(name)?.to_str().ok();
        if let Some(id) = header(ID_HEADER) {
            let port = header(PORT_HEADER).map_or(Ok(mvm_envd::PORT), str::parse).unwrap_or(0);
            return Some(Self { id: id.to_owned(), port, is_by_name: false });
        }
        let without_port =
            |host: &str| host.split(':').next().unwrap_or_default().to_ascii_lowercase();
        let host = without_port(request.uri().host().or_else(|| header(HOST.as_str()))?);
        let (label, domain) = host.split_once('.')?;
        let (port, id) =
            label.split_once('-').filter(|_| domain == without_port(&addresses.domain))?;
        Some(Self { id: id.to_owned(), port: port.parse().ok()?, is_by_name: true })
    }
}

pub(super) async fn forward(
    gateway: &Gateway,
    target: Target,
    mut request: Request<Body>,
    peer: SocketAddr,
) -> Result<Response> {
    let Target { id, port, is_by_name } = target;
    let Some(sandbox) = gateway.sandboxes.by_id(&id) else {
        // By this reply, the SDKs know that a sandbox has ended.
        let reply = json!({"code": 502, "message": "The sandbox was not found", "sandboxId": id});
        return Ok((StatusCode::BAD_GATEWAY, Json(reply)).into_response());
    };
    let (has_access, has_traffic, ingress) = {
        let (record, headers) = (sandbox.record(), request.headers_mut());
        let has_access = take_token(headers, TOKEN_HEADER, &record.access_token);
        (
            has_access,
            take_token(headers, TRAFFIC_TOKEN_HEADER, &record.traffic_token),
            record.ingress.clone(),
        )
    };
    let (path, is_envd) = (request.uri().path(), port == mvm_envd::PORT);
    let is_health_check = is_envd && path == "/health" && request.method() == Method::GET;
    let is_public =
        gateway.addresses.is_public && is_by_name && ingress.allow_public_traffic != Some(false);
    if is_envd && !has_access && path == "/files" {
        return signed::forward(gateway, Some(sandbox), request).await;
    } else if is_envd && !has_access && !is_health_check {
        return Err(Error::unauthorized("the sandbox's access token is missing or wrong"));
    } else if !(is_envd || has_access || has_traffic || is_public && port != INTERPRETER_PORT) {
        return Err(Error::new(
            StatusCode::FORBIDDEN,
            "this port needs the sandbox's traffic access token",
        ));
    } else if !is_health_check {
        gateway.sandboxes.resume_for_request(&sandbox).await?;
    }

    let client_side = upgrade::on(&mut request);
    let (mut head, body) = request.into_parts();
    forwarding::drop_untrusted(&mut head.headers, peer.ip(), &[]);
    forwarding::to_server(&mut head, peer.ip(), gateway.addresses.scheme)
        .ok_or_else(|| Error::invalid("the request has no valid host or path"))?;
    if let Some(mask) = ingress.mask_request_host {
        let host = mask.replace("${PORT}", &port.to_string()).parse();
        head.headers
            .insert(HOST, host.map_err(|_| Error::invalid("maskRequestHost is no host name"))?);
    }
    let mut response =
        gateway.sandboxes.send(&sandbox, port, Request::from_parts(head, body)).await?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let guest_side = upgrade::on(&mut response);
        tokio::spawn(async move {
            let [mut client, mut guest] =
                [client_side.await.ok()?, guest_side.await.ok()?].map(TokioIo::new);
            tokio::io::copy_bidirectional(&mut client, &mut guest).await.ok()
        });
    }
    Ok(to_client(response.map(Body::new), is_by_name))
}

/// Says whether a header has the token, and then removes it, so that the guest never sees it.
fn take_token(headers: &mut HeaderMap, name: &str, token: &Token) -> bool {
    headers.get(name).is_some_and(|given| token.is(given)) && headers.remove(name).is_some()
}

/// Unless the sandbox `has_own_origin`, a browser must not take its response for a page of the gateway's.
pub(super) fn to_client(response: Response, has_own_origin: bool) -> Response {
    let (mut head, body) = response.into_parts();
    forwarding::to_client(&mut head);
    if !has_own_origin {
        head.headers.remove(SET_COOKIE);
        head.headers.insert(CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
        head.headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    }
    Response::from_parts(head, body)
}
