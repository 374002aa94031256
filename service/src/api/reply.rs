//! Errors and long work, as responses.

use std::convert::Infallible;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures::stream;
use mvm_image::Blame;
use mvm_store::{Error as StoreError, Progress};
use schemars::JsonSchema;
use serde::Serialize;
use tokio::time::timeout;

use super::openapi::{Operation, Part};
use crate::error::{Error, Result};
use crate::types::{EVENT_STREAM, ErrorBody, Event, Failure};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// Runs `work` to its end even if the caller goes away, so that none is left half done.
pub(super) async fn finish<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<Json<T>> {
    tokio::spawn(work).await?.map(Json)
}

/// The reply of `with_progress`.
pub(super) struct Long<T>(Response, PhantomData<T>);

impl<T> IntoResponse for Long<T> {
    fn into_response(self) -> Response {
        self.0
    }
}

impl<T: JsonSchema> Part for Long<T> {
    fn describe(operation: &mut Operation) {
        Json::<T>::describe(operation);
        let (description, line) =
            ("Done, or one event on each line", operation.schema::<Event<T>>());
        operation.response("200", description, Some((EVENT_STREAM, line)));
    }
}

/// Like `finish`, with events on the way for a caller that accepts them.
pub(super) async fn with_progress<T, F>(
    headers: &HeaderMap,
    work: impl FnOnce(Arc<Progress>) -> F,
) -> Long<T>
where
    T: Serialize + Send + 'static,
    F: Future<Output = Result<T>> + Send + 'static,
{
    let progress = Arc::new(Progress::default());
    let work = progress.clone().watch(work(progress.clone()));
    if headers.get(header::ACCEPT).is_none_or(|accept| accept != EVENT_STREAM) {
        return Long(finish(work).await.into_response(), PhantomData);
    }
    let events = stream::unfold(Some((tokio::spawn(work), progress)), async |state| {
        let (mut task, progress) = state?;
        let (event, state) = match timeout(PROGRESS_INTERVAL, &mut task).await {
            Ok(Ok(Ok(result))) => (Event::Result(result), None),
            Ok(Ok(Err(error))) => (Event::Error(error.describe().1), None),
            Ok(Err(panic)) => (Event::Error(Error::from(panic).describe().1), None),
            Err(_) => {
                let (done_bytes, total_bytes) = (progress.done(), progress.total());
                let waiting = progress.wait_cause();
                (Event::Progress { done_bytes, total_bytes, waiting }, Some((task, progress)))
            }
        };
        Some((Ok::<_, Infallible>(serde_json::to_string(&event).ok()? + "\n"), state))
    });
    let response = ([(header::CONTENT_TYPE, EVENT_STREAM)], Body::from_stream(events));
    Long(response.into_response(), PhantomData)
}

impl Error {
    fn describe(&self) -> (StatusCode, ErrorBody) {
        let (status, code) = match self {
            Self::Invalid(_)
            | Self::OverBudget { .. }
            | Self::Machine(mvm_vmm::Error::Limit(_))
            | Self::Store(StoreError::Invalid(_) | StoreError::Ambiguous { .. }) => {
                (StatusCode::BAD_REQUEST, "invalid")
            }
            Self::UnknownVm(_)
            | Self::UnknownPool(_)
            | Self::UnknownService(_)
            | Self::UnknownRoute(_)
            | Self::Store(StoreError::UnknownSnapshot { .. }) => {
                (StatusCode::NOT_FOUND, "not_found")
            }
            Self::Unauthorized => (StatusCode::UNAUTHORIZED, "unauthorized"),
            Self::WrongMethod(_) => (StatusCode::METHOD_NOT_ALLOWED, "wrong_method"),
            Self::TooLarge { .. } => (StatusCode::PAYLOAD_TOO_LARGE, "too_large"),
            Self::VmExists(_)
            | Self::PoolExists(_)
            | Self::ServiceExists(_)
            | Self::Store(StoreError::NameTaken { .. }) => (StatusCode::CONFLICT, "name_taken"),
            Self::VmEnded { .. } => (StatusCode::CONFLICT, "vm_ended"),
            Self::StoreInUse { .. } => (StatusCode::CONFLICT, "store_in_use"),
            Self::Paused(_) => (StatusCode::CONFLICT, "vm_paused"),
            Self::Booting(_) => (StatusCode::CONFLICT, "vm_booting"),
            Self::NoAgent(_) => (StatusCode::CONFLICT, "no_agent"),
            Self::Port { .. } => (StatusCode::CONFLICT, "port_unavailable"),
            Self::Guest(_) | Self::NoAnswer(_) => {
                (StatusCode::UNPROCESSABLE_ENTITY, "guest_failed")
            }
            Self::Image(error) if error.blame() == Blame::Input => {
                (StatusCode::UNPROCESSABLE_ENTITY, "bad_image")
            }
            Self::Image(error) if error.blame() == Blame::Registry => {
                (StatusCode::BAD_GATEWAY, "registry_failed")
            }
            Self::HostFull { .. } | Self::LowMemory(_) => {
                (StatusCode::TOO_MANY_REQUESTS, "host_full")
            }
            Self::ColdStarts(_) => (StatusCode::TOO_MANY_REQUESTS, "too_many_cold_starts"),
            Self::Store(StoreError::NeedsKey { .. } | StoreError::PlainCopy { .. }) => {
                (StatusCode::FORBIDDEN, "key_needed")
            }
            Self::Store(StoreError::WrongKey { .. }) => (StatusCode::FORBIDDEN, "wrong_key"),
            Self::Store(StoreError::NotEncrypted { .. }) => {
                (StatusCode::FORBIDDEN, "not_encrypted")
            }
            Self::Store(StoreError::Key { .. }) => (StatusCode::FORBIDDEN, "key_failed"),
            Self::ConsoleFull(_) => (StatusCode::TOO_MANY_REQUESTS, "console_full"),
            Self::Snapshot(_) | Self::Store(StoreError::NewerFormat { .. }) => {
                (StatusCode::CONFLICT, "incompatible")
            }
            Self::Launch(_) | Self::Refill { .. } | Self::NotReady { .. } => {
                (StatusCode::UNPROCESSABLE_ENTITY, "start_failed")
            }
            Self::Store(error) if error.is_damage() => (StatusCode::BAD_GATEWAY, "store_damaged"),
            Self::Store(_) => (StatusCode::BAD_GATEWAY, "store_failed"),
            Self::ShuttingDown => (StatusCode::SERVICE_UNAVAILABLE, "shutting_down"),
            _ => (StatusCode::INTERNAL_SERVER_ERROR, "host_failed"),
        };
        if status.is_server_error() && !matches!(self, Self::ShuttingDown) {
            tracing::warn!(code, "a call failed: {self}");
        }
        (status, ErrorBody { code: code.to_owned(), message: self.to_string() })
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let (status, error) = self.describe();
        let mut response = (status, Json(Failure { error })).into_response();
        if status == StatusCode::UNAUTHORIZED {
            response
                .headers_mut()
                .insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}
