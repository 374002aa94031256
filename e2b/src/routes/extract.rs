//! Extractors that fail with the gateway's own error.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{FromRequest, FromRequestParts, Path, Request};
use axum::http::StatusCode;
use axum::http::request::Parts;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Gateway;
use crate::error::{Error, Result};
use crate::ids::Owner;
use crate::sandboxes::Sandbox;

const MAX_BODY: usize = 1 << 20;
const DEFAULT_TIMEOUT_SECONDS: u64 = 300;
const MAX_TIMEOUT_SECONDS: u64 = 30 * 24 * 3600;

impl FromRequestParts<Arc<Gateway>> for Owner {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, gateway: &Arc<Gateway>) -> Result<Self> {
        let key =
            parts.headers.get("x-api-key").and_then(|key| gateway.tokens.admit(key.to_str().ok()?));
        Ok(Self(
            key.ok_or_else(|| Error::unauthorized("the API key is missing or unknown"))?
                .to_string(),
        ))
    }
}

/// The sandbox in the path, which belongs to the caller.
pub(super) struct OwnSandbox(pub Arc<Sandbox>);

impl FromRequestParts<Arc<Gateway>> for OwnSandbox {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, gateway: &Arc<Gateway>) -> Result<Self> {
        let owner = Owner::from_request_parts(parts, gateway).await?;
        let id =
            Path::<String>::from_request_parts(parts, gateway).await.map_err(Error::invalid)?;
        gateway.sandboxes.get(&owner, &id).map(Self)
    }
}

pub(super) struct Query<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        Ok(Self(
            axum::extract::Query::try_from_uri(&parts.uri)
                .map_err(|it| Error::invalid(it.body_text()))?
                .0,
        ))
    }
}

/// A JSON body. An empty one is the same as `{}`.
pub(super) struct JsonBody<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for JsonBody<T> {
    type Rejection = Error;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        let too_large =
            |_| Error::new(StatusCode::PAYLOAD_TOO_LARGE, "a request's body has at most 1 MiB");
        let bytes = axum::body::to_bytes(request.into_body(), MAX_BODY).await.map_err(too_large)?;
        let json = serde_json::from_slice(if bytes.is_empty() { b"{}" } else { &bytes });
        from_json(json.map_err(|cause| Error::invalid(format!("the body is no JSON: {cause}")))?)
            .map(Self)
    }
}

/// Reads a request. A field that is null counts as absent, and an unknown one is refused by its name.
pub(crate) fn from_json<T: DeserializeOwned>(mut json: Value) -> Result<T> {
    json.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    serde_path_to_error::deserialize(json).map_err(|error| {
        let cause = error.inner().to_string();
        match cause.strip_prefix("unknown field ").and_then(|rest| rest.split(',').next()) {
            Some(field) => Error::unsupported(field),
            // The cause may quote a value, which may be a secret.
            None if cause.starts_with("invalid ") => {
                Error::invalid(format!("{} has no valid value", error.path()))
            }
            None => Error::invalid(cause),
        }
    })
}

/// Checks a sandbox's timeout.
pub(super) fn timeout(seconds: Option<u64>) -> Result<Duration> {
    match seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS) {
        seconds @ ..=MAX_TIMEOUT_SECONDS => Ok(Duration::from_secs(seconds)),
        _ => Err(Error::invalid("a timeout is at most 30 days")),
    }
}
