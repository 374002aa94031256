//! Extractors for the parts of a request's head. They fail with an `Error`, as handlers do.

use std::collections::HashSet;
use std::sync::Arc;

use axum::extract::{FromRequestParts, Path, Query};
use axum::http::header::UPGRADE;
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue};
use hyper::upgrade::OnUpgrade;
use mvm_api::{KeySource, LogQuery, Name, STORE_HEADER, STREAM_PROTOCOL, StoreUrl};
use mvm_runtime::{Stopwatch, Vm};
use mvm_store::{AwsEnv, Store, StoreConfig, Stores};
use serde_json::json;

use super::openapi::{Operation, Part};
use crate::config::{Config, LiveConfig};
use crate::error::{Error, Result};
use crate::wiring::Components;

/// The stopwatch starts when the request arrives, if it is a handler's first argument.
impl FromRequestParts<Components> for Stopwatch {
    type Rejection = Error;

    async fn from_request_parts(_: &mut Parts, _: &Components) -> Result<Self> {
        Ok(Self::start())
    }
}

impl Part for Stopwatch {}

/// The name in the path.
pub(super) struct Named(pub Name);

impl FromRequestParts<Components> for Named {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, components: &Components) -> Result<Self> {
        let text = Path::<String>::from_request_parts(parts, components).await;
        Ok(Self(text.map_err(|refusal| Error::Invalid(refusal.body_text()))?.parse()?))
    }
}

impl Part for Named {
    fn describe(operation: &mut Operation) {
        let schema = operation.schema::<Name>();
        operation
            .parameter(json!({"in": "path", "name": "name", "required": true, "schema": schema}));
    }
}

impl FromRequestParts<Components> for LogQuery {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &Components) -> Result<Self> {
        Ok(Query::try_from_uri(&parts.uri)
            .map_err(|refusal| Error::Invalid(refusal.body_text()))?
            .0)
    }
}

impl Part for LogQuery {
    const QUERY: &[&str] = &["offset", "follow"];

    fn describe(operation: &mut Operation) {
        operation.query::<u64>("offset", "How many bytes to leave out");
        operation.query::<bool>("follow", "Go on until the VM ends");
    }
}

/// Whether the query has `force=true`.
pub(super) struct Force(pub bool);

impl FromRequestParts<Components> for Force {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &Components) -> Result<Self> {
        match parts.uri.query() {
            None | Some("" | "force=false") => Ok(Self(false)),
            Some("force=true") => Ok(Self(true)),
            Some(_) => Err(Error::Invalid("give force once, as true or false".to_owned())),
        }
    }
}

impl Part for Force {
    const QUERY: &[&str] = &["force"];

    fn describe(operation: &mut Operation) {
        operation.query::<bool>("force", "Remove it even if the caller's key does not open it");
    }
}

/// The VM that the path names.
pub(super) struct NamedVm(pub Vm);

impl FromRequestParts<Components> for NamedVm {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, components: &Components) -> Result<Self> {
        Ok(Self(components.registry.get(&Named::from_request_parts(parts, components).await?.0)?))
    }
}

impl Part for NamedVm {
    fn describe(operation: &mut Operation) {
        Named::describe(operation);
    }
}

/// The store that the caller has named in `Mvm-Store`, opened with the caller's credentials. Those of
/// whoever started the daemon are never used.
pub(super) struct Caller {
    pub store: Store,
    aws: AwsEnv,
    stores: Arc<Stores>,
}

impl Caller {
    async fn of(headers: &HeaderMap, live: &LiveConfig) -> mvm_runtime::Result<Self> {
        let pairs = form_urlencoded::parse(store_header(headers)?);
        let given = |name: &str| pairs.clone().find(|(key, _)| key == name).map(|(_, value)| value);
        let Config { store, key, compression, .. } = live.reload().await?;
        let url = given("url").map_or(Ok(store), |url| url.parse())?;
        let key = given("key").map_or(Ok(key), |key| key.parse())?;
        let compress = given("compression").map_or(Ok(compression), |it| it.parse());
        let compress = compress
            .map_err(|_| mvm_runtime::Error::Invalid("compression is true or false".to_owned()))?;
        let aws: AwsEnv = pairs.into_owned().collect();
        let config = StoreConfig { compress, ..StoreConfig::new(url, aws.clone(), key) };
        Ok(Self { store: live.stores.open(&config).await?, aws, stores: live.stores.clone() })
    }

    /// Opens another store, or the caller's store with another key, with the same credentials.
    pub async fn open(&self, url: Option<StoreUrl>, key: Option<KeySource>) -> Result<Store> {
        let own = self.store.config().clone();
        let url = url.map_or(Ok(own.url), |url| url.0.parse())?;
        let key = key.map_or(Ok(own.key), |key| key.0.parse())?;
        let config = StoreConfig::new(url, self.aws.clone(), key);
        Ok(self.stores.open(&StoreConfig { compress: own.compress, ..config }).await?)
    }
}

/// The value of `Mvm-Store`, or nothing. Each of its settings has a default, so one that was
/// mistyped or repeated could send the call to another store, or have it write without a key.
fn store_header(headers: &HeaderMap) -> mvm_runtime::Result<&[u8]> {
    let refuse = |problem: String| {
        Err(mvm_runtime::Error::Invalid(format!("bad Mvm-Store header: {problem}")))
    };
    let mut values = headers.get_all(STORE_HEADER).iter();
    let value = values.next().map(HeaderValue::as_bytes).unwrap_or_default();
    if values.next().is_some() {
        return refuse("it is given more than once".to_owned());
    }
    let mut seen = HashSet::new();
    for (name, _) in form_urlencoded::parse(value) {
        // `AwsEnv` keeps the variables that it knows, and drops the rest.
        let variable = AwsEnv::from_iter([(name.to_string(), "set".to_owned())]);
        if !["url", "key", "compression"].contains(&&*name) && variable == AwsEnv::default() {
            return refuse(format!("unknown setting {name:?}"));
        } else if let Some(name) = seen.replace(name) {
            return refuse(format!("{name:?} is given more than once"));
        }
    }
    Ok(value)
}

impl FromRequestParts<Components> for Caller {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, components: &Components) -> Result<Self> {
        let caller = Self::of(&parts.headers, &components.config).await?;
        if parts.method.is_safe() {
            caller.store.fail_when_throttled();
        }
        Ok(caller)
    }
}

impl Part for Caller {
    fn describe(operation: &mut Operation) {
        operation.parameter(json!({"$ref": "#/components/parameters/Store"}));
    }
}

/// A [`Caller`] whose store is opened only on demand. A call that turns out to need no store must not
/// fail because the store is misconfigured.
pub(super) struct LazyCaller(HeaderMap, Arc<LiveConfig>);

impl LazyCaller {
    pub async fn store(&self) -> mvm_runtime::Result<Store> {
        Ok(Caller::of(&self.0, &self.1).await?.store)
    }
}

impl FromRequestParts<Components> for LazyCaller {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, components: &Components) -> Result<Self> {
        Ok(Self(parts.headers.clone(), components.config.clone()))
    }
}

impl Part for LazyCaller {
    fn describe(operation: &mut Operation) {
        Caller::describe(operation);
    }
}

/// The caller's connection, if it has asked to turn that into a stream of frames.
pub(super) struct Upgrade(pub Option<OnUpgrade>);

impl FromRequestParts<Components> for Upgrade {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &Components) -> Result<Self> {
        let wanted = parts.headers.get(UPGRADE).map(|value| value.as_bytes());
        let is_asked =
            wanted.is_some_and(|name| name.eq_ignore_ascii_case(STREAM_PROTOCOL.as_bytes()));
        Ok(Self(parts.extensions.remove().filter(|_| is_asked)))
    }
}

impl Part for Upgrade {
    fn describe(operation: &mut Operation) {
        let description = format!("With `Upgrade: {STREAM_PROTOCOL}`, a stream follows");
        operation.response("101", &description, None);
    }
}
