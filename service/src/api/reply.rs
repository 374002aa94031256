//! Errors and long work, as responses.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use futures::stream;
use mvm_image::Blame;
use mvm_store::{Error as StoreError, Progress};
use serde::Serialize;
use tokio::time::timeout;

use crate::error::{Error, Result};
use crate::types::{EVENT_STREAM, ErrorBody, Event};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// Runs `work` to its end even if the caller goes away, so that none is left half done.
pub(super) async fn finish<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<Json<T>> {
    tokio::spawn(work).await?.map(Json)
}

/// Like `finish`, with events on the way for a caller that accepts them.
pub(super) async fn with_progress<T, F>(
    headers: &HeaderMap,
    work: impl FnOnce(Arc<Progress>) -> F,
) -> Response
where
    T: Serialize + Send + 'static,
    F: Future<Output = Result<T>> + Send + 'static,
{
    let progress = Arc::new(Progress::default());
    let work = work(progress.clone());
    if headers.get(header::ACCEPT).is_none_or(|accept| accept != EVENT_STREAM) {
        return finish(work).await.into_response();
    }
    let events = stream::unfold(Some((tokio::spawn(work), progress)), async |state| {
        let (mut task, progress) = state?;
        let (event, state) = match timeout(PROGRESS_INTERVAL, &mut task).await {
            Ok(Ok(Ok(result))) => (Event::Result(result), None),
            Ok(Ok(Err(error))) => (Event::Error(error.describe().1), None),
            Ok(Err(panic)) => (Event::Error(Error::from(panic).describe().1), None),
            Err(_) => {
                let (done_bytes, total_bytes) = (progress.done(), progress.total());
                (Event::Progress { done_bytes, total_bytes }, Some((task, progress)))
            }
        };
        Some((Ok::<_, Infallible>(serde_json::to_string(&event).ok()? + "\n"), state))
    });
    ([(header::CONTENT_TYPE, EVENT_STREAM)], Body::from_stream(events)).into_response()
}

pub(super) async fn no_route(uri: Uri) -> Response {
    let message =
        format!("this service has no route {}; restart it if mvm was upgraded", uri.path());
    let body = Event::<()>::Error(ErrorBody { code: "not_found".to_owned(), message });
    (StatusCode::NOT_FOUND, Json(body)).into_response()
}

impl Error {
    fn describe(&self) -> (StatusCode, ErrorBody) {
        let (status, code) = match self {
            Self::Invalid(_)
            | Self::Machine(mvm_vmm::Error::Limit(_))
            | Self::Store(StoreError::Invalid(_) | StoreError::Ambiguous { .. }) => {
                (StatusCode::BAD_REQUEST, "invalid")
            }
            Self::UnknownVm(_)
            | Self::UnknownPool(_)
            | Self::Store(StoreError::UnknownSnapshot { .. }) => {
                (StatusCode::NOT_FOUND, "not_found")
            }
            Self::VmExists(_) | Self::PoolExists(_) | Self::Store(StoreError::NameTaken { .. }) => {
                (StatusCode::CONFLICT, "name_taken")
            }
            Self::VmEnded { .. } => (StatusCode::CONFLICT, "vm_ended"),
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
            Self::HostFull { .. } => (StatusCode::TOO_MANY_REQUESTS, "host_full"),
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
        (status, ErrorBody { code: code.to_owned(), message: self.to_string() })
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let (status, body) = self.describe();
        (status, Json(Event::<()>::Error(body))).into_response()
    }
}
