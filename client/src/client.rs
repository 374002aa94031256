//! The client's settings, and the steps that all calls share.

use std::sync::Arc;

use bytes::Bytes;
use http_body_util::Full;
use hyper::Method;
use hyper::header::{self, HeaderValue};
use mvm_api::{EVENT_STREAM, STORE_HEADER, STREAM_PROTOCOL};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::connection::{Connection, IdleConnections, Request};
use crate::stream::upgrade;
use crate::{Endpoint, Error, Reply, Result, StoreOptions, Stream, Tunnel};

/// A client of one daemon.
///
/// The client connects at its first call, and keeps connections open for later calls. Calls may
/// run at once, each on its own connection. Clones share the idle connections, so use a client and
/// its clones on one tokio runtime. No call is ever sent twice.
// The token and the store's credentials are secrets, so there is no `Debug`.
#[derive(Clone)]
pub struct Client {
    endpoint: Endpoint,
    authorization: Option<String>,
    store_header: Option<String>,
    on_progress: Option<Arc<dyn Fn(Progress) + Send + Sync>>,
    /// `None` if connections are not reused.
    idle: Option<IdleConnections>,
}

/// How far a slow call has got. The daemon reports it about ten times a second.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Progress {
    pub done_bytes: u64,
    pub total_bytes: u64,
    /// The last error from a server that throttles or fails, while the daemon waits to retry.
    pub waiting: Option<String>,
}

impl Client {
    pub fn new(endpoint: Endpoint) -> Self {
        let idle = Some(IdleConnections::default());
        Self { endpoint, authorization: None, store_header: None, on_progress: None, idle }
    }

    /// Returns a client that sends a bearer token, which the daemon requires over TCP.
    pub fn with_token(&self, token: &str) -> Self {
        Self { authorization: Some(format!("Bearer {token}")), ..self.clone() }
    }

    /// Returns a client whose calls use `store` instead of the daemon's default store.
    pub fn with_store(&self, store: &StoreOptions) -> Self {
        Self { store_header: Some(store.to_header()), ..self.clone() }
    }

    /// Returns a client that calls `on_progress` during each call that reports progress.
    pub fn with_progress(&self, on_progress: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { on_progress: Some(Arc::new(on_progress)), ..self.clone() }
    }

    /// Returns a client that opens a connection for each call, and closes it afterwards.
    pub fn without_reuse(&self) -> Self {
        Self { idle: None, ..self.clone() }
    }

    /// Returns a client with the same settings, which shares no connection with this one.
    pub(crate) fn with_own_connections(&self) -> Self {
        Self { idle: self.idle.as_ref().map(|_| IdleConnections::default()), ..self.clone() }
    }

    /// Opens a connection now, so that the next call need not wait for one.
    pub async fn connect(&self) -> Result<()> {
        let connection = self.take_connection().await?;
        if let Some(idle) = &self.idle {
            idle.lock().push(connection);
        }
        Ok(())
    }

    /// Calls a route that takes no body.
    pub(crate) async fn call<T: DeserializeOwned>(&self, method: Method, path: &str) -> Result<T> {
        self.send(method, path, Bytes::new()).await?.json().await
    }

    pub(crate) async fn call_with_body<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: &impl Serialize,
    ) -> Result<T> {
        self.send(method, path, to_json(body)?).await?.json().await
    }

    /// Posts to a route that can report progress, and asks for the reports if there is a callback.
    pub(crate) async fn call_with_progress<T: DeserializeOwned>(
        &self,
        path: &str,
        body: &impl Serialize,
    ) -> Result<T> {
        let Some(on_progress) = &self.on_progress else {
            return self.call_with_body(Method::POST, path, body).await;
        };
        let mut request = self.request(Method::POST, path, to_json(body)?)?;
        request.headers_mut().insert(header::ACCEPT, HeaderValue::from_static(EVENT_STREAM));
        self.exchange(request).await?.check_status().await?.events(&**on_progress).await
    }

    /// Posts to a route whose connection goes on as a stream of frames.
    pub(crate) async fn open_stream(&self, path: &str, body: &impl Serialize) -> Result<Stream> {
        Stream::open(&self.endpoint, self.upgrade_request(path, body)?).await
    }

    /// Posts to a route whose connection goes on as plain bytes.
    pub(crate) async fn open_tunnel(&self, path: &str, body: &impl Serialize) -> Result<Tunnel> {
        let (upgraded, _) = upgrade(&self.endpoint, self.upgrade_request(path, body)?).await?;
        Ok(Tunnel::new(upgraded))
    }

    fn upgrade_request(&self, path: &str, body: &impl Serialize) -> Result<Request> {
        let mut request = self.request(Method::POST, path, to_json(body)?)?;
        request.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
        request.headers_mut().insert(header::UPGRADE, HeaderValue::from_static(STREAM_PROTOCOL));
        Ok(request)
    }

    /// Sends a request, and fails unless the reply's status is a success.
    pub(crate) async fn send(&self, method: Method, path: &str, body: Bytes) -> Result<Reply> {
        self.exchange(self.request(method, path, body)?).await?.check_status().await
    }

    /// Sends a request, and returns the reply whatever its status.
    pub(crate) async fn exchange(&self, request: Request) -> Result<Reply> {
        let mut connection = self.take_connection().await?;
        let response = connection.send(request).await?;
        Ok(Reply::new(response, connection, self.idle.clone()))
    }

    pub(crate) fn request(&self, method: Method, path: &str, body: Bytes) -> Result<Request> {
        let mut request = hyper::Request::builder().method(method).uri(path);
        request = request.header(header::HOST, self.endpoint.host());
        if let Some(authorization) = &self.authorization {
            request = request.header(header::AUTHORIZATION, authorization);
        }
        if let Some(store) = &self.store_header {
            request = request.header(STORE_HEADER, store);
        }
        request.body(Full::new(body)).map_err(|cause| Error::BadRequest(cause.into()))
    }

    /// Returns an idle connection that is still open, or else a new one.
    async fn take_connection(&self) -> Result<Connection> {
        while let Some(mut connection) = self.pop_idle() {
            if connection.is_reusable().await {
                return Ok(connection);
            }
        }
        Connection::open(&self.endpoint).await
    }

    fn pop_idle(&self) -> Option<Connection> {
        self.idle.as_ref()?.lock().pop()
    }
}

fn to_json(body: &impl Serialize) -> Result<Bytes> {
    serde_json::to_vec(body).map(Bytes::from).map_err(|cause| Error::BadRequest(cause.into()))
}
