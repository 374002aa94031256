//! Turns errors and slow operations into responses.

use std::convert::Infallible;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures::stream;
use mvm_api::{EVENT_STREAM, ErrorBody, ErrorCode, Event, Failure};
use mvm_store::Progress;
use schemars::JsonSchema;
use serde::Serialize;
use tokio::time::timeout;

use super::openapi::{Operation, Part};
use crate::error::{Error, Result};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// Runs `work` to its end even if the caller goes away, so that no operation is left half done.
pub(super) async fn detached<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<Json<T>> {
    tokio::spawn(work).await?.map(Json)
}

/// The reply of `with_progress`: a `T` as JSON, or one JSON event on each line, of which the last
/// holds the `T` or an error.
pub(super) struct ProgressReply<T>(Response, PhantomData<T>);

impl<T> IntoResponse for ProgressReply<T> {
    fn into_response(self) -> Response {
        self.0
    }
}

impl<T: JsonSchema> Part for ProgressReply<T> {
    fn describe(operation: &mut Operation) {
        Json::<T>::describe(operation);
        let (description, line) =
            ("Done, or one event on each line", operation.schema::<Event<T>>());
        operation.response("200", description, Some((EVENT_STREAM, line)));
    }
}

/// Like `detached`, but sends progress events on the way if the caller accepts them.
pub(super) async fn with_progress<T, F>(
    headers: &HeaderMap,
    work: impl FnOnce(Arc<Progress>) -> F,
) -> ProgressReply<T>
where
    T: Serialize + Send + 'static,
    F: Future<Output = Result<T>> + Send + 'static,
{
    let progress = Arc::new(Progress::default());
    // `watch` makes the stores that `work` uses report their waits to `progress`.
    let work = progress.clone().watch(work(progress.clone()));
    if headers.get(header::ACCEPT).is_none_or(|accept| accept != EVENT_STREAM) {
        return ProgressReply(detached(work).await.into_response(), PhantomData);
    }
    let events = stream::unfold(Some((tokio::spawn(work), progress)), async |state| {
        let (mut task, progress) = state?;
        let (event, state) = match timeout(PROGRESS_INTERVAL, &mut task).await {
            Ok(Ok(Ok(result))) => (Event::Result(result), None),
            Ok(Ok(Err(error))) => (Event::Error(error.report()), None),
            Ok(Err(panic)) => (Event::Error(Error::from(panic).report()), None),
            Err(_) => {
                let (done_bytes, total_bytes) = (progress.done(), progress.total());
                let waiting = progress.wait_cause();
                (Event::Progress { done_bytes, total_bytes, waiting }, Some((task, progress)))
            }
        };
        Some((Ok::<_, Infallible>(serde_json::to_string(&event).ok()? + "\n"), state))
    });
    let response = ([(header::CONTENT_TYPE, EVENT_STREAM)], Body::from_stream(events));
    ProgressReply(response.into_response(), PhantomData)
}

impl Error {
    /// The error as the API sends it. A failure that is not the caller's doing is logged too.
    fn report(&self) -> ErrorBody {
        let code = self.code();
        if code.status() >= 500 && code != ErrorCode::ShuttingDown {
            tracing::warn!(code = code.to_string(), "a call failed: {self}");
        }
        ErrorBody { code, message: self.to_string() }
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let error = self.report();
        let status =
            StatusCode::from_u16(error.code.status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let mut response = (status, Json(Failure { error })).into_response();
        if status == StatusCode::UNAUTHORIZED {
            response
                .headers_mut()
                .insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}
