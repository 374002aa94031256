//! Signed URLs, with which anyone can read or write one file of a sandbox.

use std::sync::Arc;
use std::time::UNIX_EPOCH;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, UPGRADE};
use axum::http::{Method, Uri};
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use ring::digest::{SHA256, digest};
use serde::Deserialize;

use super::proxy::to_client;
use super::{Gateway, Shared};
use crate::error::{Error, Result};
use crate::ids::Token;
use crate::sandboxes::{Record, Sandbox};

#[derive(Default, Deserialize)]
#[serde(default)]
struct SignedQuery {
    path: String,
    username: String,
    signature: String,
    signature_expiration: Option<i64>,
}

impl SignedQuery {
    fn is_signed_for(&self, sandbox: &Record, method: &Method) -> bool {
        let operation = if method == Method::GET { "read" } else { "write" };
        let expiry = self.signature_expiration.map(|time| format!(":{time}")).unwrap_or_default();
        let text = format!(
            "{}:{operation}:{}:{}{expiry}",
            self.path, self.username, sandbox.access_token.0
        );
        Token(format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(digest(&SHA256, text.as_bytes()))))
            .is(&self.signature)
    }
}

/// Such a URL does not name its sandbox, so each sandbox's token is tried.
pub(super) async fn transfer(State(gateway): Shared, request: Request) -> Result<Response> {
    forward(&gateway, None, request).await
}

pub(super) async fn forward(
    gateway: &Gateway,
    named: Option<Arc<Sandbox>>,
    request: Request,
) -> Result<Response> {
    let (mut head, body) = request.into_parts();
    let query = axum::extract::Query::<SignedQuery>::try_from_uri(&head.uri)
        .map_err(|it| Error::invalid(it.body_text()))?
        .0;
    let is_signed =
        |record: &Record| !query.signature.is_empty() && query.is_signed_for(record, &head.method);
    let sandbox = match named {
        Some(sandbox) => Some(sandbox).filter(|sandbox| is_signed(&sandbox.record())),
        None => gateway.sandboxes.select(is_signed).pop(),
    };
    let sandbox = sandbox.ok_or_else(|| {
        Error::unauthorized("the access token or the signature is missing or wrong")
    })?;
    let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().cast_signed();
    if query.signature_expiration.is_some_and(|expiry| expiry < now) {
        return Err(Error::unauthorized("signature is already expired"));
    }
    // The guest gets only what was signed, and so no other path and no other user.
    let signed = [("path", &query.path), ("username", &query.username)]
        .into_iter()
        .filter(|(_, value)| !value.is_empty());
    let signed = form_urlencoded::Serializer::new(String::new()).extend_pairs(signed).finish();
    head.uri = Uri::try_from(format!("/files?{signed}")).map_err(Error::invalid)?;
    head.version = axum::http::Version::HTTP_11;
    [AUTHORIZATION, UPGRADE].into_iter().for_each(|name| drop(head.headers.remove(name)));
    gateway.sandboxes.resume_for_request(&sandbox).await?;
    let response =
        gateway.sandboxes.send(&sandbox, mvm_envd::PORT, Request::from_parts(head, body)).await?;
    Ok(to_client(response.map(Body::new), false))
}
