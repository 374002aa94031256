//! The parts of a request. Each failure to read one is an `Error` like any other.

use std::sync::Arc;

use axum::extract::{FromRequest, FromRequestParts, Path, Request};
use axum::http::HeaderMap;
use axum::http::header::UPGRADE;
use axum::http::request::Parts;
use bytes::Bytes;
use hyper::upgrade::OnUpgrade;
use mvm_store::{AwsEnv, KeySource, Name, Store, StoreConfig, StoreUrl};
use serde::de::DeserializeOwned;

use crate::Config;
use crate::error::{Error, Result};
use crate::host::Host;
use crate::stopwatch::Stopwatch;
use crate::types::{STORE_HEADER, STREAM_PROTOCOL};
use crate::vm::Vm;

/// A JSON body, whatever its content type. An empty one is `{}`.
pub(super) struct Body<T>(pub T);

impl<T: DeserializeOwned> FromRequest<Arc<Host>> for Body<T> {
    type Rejection = Error;

    async fn from_request(request: Request, host: &Arc<Host>) -> Result<Self> {
        let bytes = Bytes::from_request(request, host).await;
        let bytes = bytes.map_err(|refusal| Error::Invalid(refusal.body_text()))?;
        let parsed = serde_json::from_slice(if bytes.is_empty() { b"{}" } else { &bytes });
        parsed.map(Self).map_err(|cause| Error::Invalid(format!("bad request body: {cause}")))
    }
}

/// It starts when the request arrives, if it is a handler's first argument.
impl FromRequestParts<Arc<Host>> for Stopwatch {
    type Rejection = Error;

    async fn from_request_parts(_: &mut Parts, _: &Arc<Host>) -> Result<Self> {
        Ok(Self::start())
    }
}

/// The name in the path.
pub(super) struct Named(pub Name);

impl FromRequestParts<Arc<Host>> for Named {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, host: &Arc<Host>) -> Result<Self> {
        let text = Path::<String>::from_request_parts(parts, host).await;
        Ok(Self(text.map_err(|refusal| Error::Invalid(refusal.body_text()))?.parse()?))
    }
}

/// Whether the query has `force=true`.
pub(super) struct Force(pub bool);

impl FromRequestParts<Arc<Host>> for Force {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &Arc<Host>) -> Result<Self> {
        match parts.uri.query() {
            None | Some("" | "force=false") => Ok(Self(false)),
            Some("force=true") => Ok(Self(true)),
            Some(_) => Err(Error::Invalid("the only query is force=true".to_owned())),
        }
    }
}

/// The VM that the path names.
pub(super) struct NamedVm(pub Arc<Vm>);

impl FromRequestParts<Arc<Host>> for NamedVm {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, host: &Arc<Host>) -> Result<Self> {
        host.vms.get(&Named::from_request_parts(parts, host).await?.0).map(Self)
    }
}

/// The store and credentials are the caller's, never those of whoever started the service.
pub(super) struct Caller {
    pub store: Store,
    aws: AwsEnv,
}

impl Caller {
    pub async fn of(headers: &HeaderMap, host: &Host) -> Result<Self> {
        let header = headers.get(STORE_HEADER).map(|value| value.as_bytes());
        let pairs = form_urlencoded::parse(header.unwrap_or_default());
        let given = |name: &str| pairs.clone().find(|(key, _)| key == name).map(|(_, value)| value);
        let Config { store, key, compression, .. } = host.config().await?;
        let url = given("url").map_or(Ok(store), |url| url.parse())?;
        let key = given("key").map_or(Ok(key), |key| key.parse())?;
        let compress = given("compression").map_or(Ok(compression), |it| it.parse());
        let compress =
            compress.map_err(|_| Error::Invalid("compression is true or false".to_owned()))?;
        let aws: AwsEnv = pairs.into_owned().collect();
        let config = StoreConfig { compress, ..StoreConfig::new(url, aws.clone(), key) };
        Ok(Self { store: host.stores.open(&config).await?, aws })
    }

    /// The same caller, with another store or another key.
    pub async fn open(
        &self,
        host: &Host,
        url: Option<StoreUrl>,
        key: Option<KeySource>,
    ) -> Result<Store> {
        let own = self.store.config().clone();
        let config =
            StoreConfig::new(url.unwrap_or(own.url), self.aws.clone(), key.unwrap_or(own.key));
        Ok(host.stores.open(&StoreConfig { compress: own.compress, ..config }).await?)
    }
}

impl FromRequestParts<Arc<Host>> for Caller {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, host: &Arc<Host>) -> Result<Self> {
        Self::of(&parts.headers, host).await
    }
}

/// The caller's connection, if it has asked to turn that into a stream of frames.
pub(super) struct Upgrade(pub Option<OnUpgrade>);

impl FromRequestParts<Arc<Host>> for Upgrade {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &Arc<Host>) -> Result<Self> {
        let wanted = parts.headers.get(UPGRADE).map(|value| value.as_bytes());
        let is_asked =
            wanted.is_some_and(|name| name.eq_ignore_ascii_case(STREAM_PROTOCOL.as_bytes()));
        Ok(Self(parts.extensions.remove().filter(|_| is_asked)))
    }
}
