//! The API's Unix socket, and the translation between HTTP and [`routes::dispatch`].

use std::fs;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Json, Router, body};
use parking_lot::Mutex;
use serde_json::json;
use tokio::task::spawn_blocking;

use crate::instance::Instance;
use crate::log::Level;
use crate::mmds::TooLarge;
use crate::routes;

/// The API's listener. Dropping it removes the socket's file.
pub struct Api(UnixListener, PathBuf);

impl Api {
    /// Listens on `path`. Fails if the path exists.
    pub fn bind(path: PathBuf) -> Result<Self> {
        let listener = UnixListener::bind(&path);
        Ok(Self(listener.with_context(|| format!("cannot listen on {}", path.display()))?, path))
    }

    /// Spawns the task that answers requests whose bodies have up to `max_body` bytes.
    pub fn serve(&self, instance: Arc<Mutex<Instance>>, max_body: usize) -> Result<()> {
        self.0.set_nonblocking(true)?;
        let listener = tokio::net::UnixListener::from_std(self.0.try_clone()?)?;
        tokio::spawn(
            axum::serve(listener, Router::new().fallback(answer).with_state((instance, max_body)))
                .into_future(),
        );
        Ok(())
    }
}

impl Drop for Api {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.1);
    }
}

/// Handles one request under the instance's lock. As in Firecracker, a failure has a `fault_message`,
/// and is a 400 unless the metadata is too large.
async fn answer(
    State((instance, max_body)): State<(Arc<Mutex<Instance>>, usize)>,
    request: Request,
) -> Response {
    let (head, bytes) = request.into_parts();
    let bytes = body::to_bytes(bytes, max_body)
        .await
        .map_err(|_| anyhow!("a body has at most {max_body} bytes"));
    let work = move || {
        let (instance, method, path) =
            (&mut *instance.lock(), head.method.as_str(), head.uri.path());
        let result = bytes.and_then(|bytes| routes::dispatch(instance, method, path, &bytes));
        instance.metrics.count_request(result.is_ok());
        match &result {
            Ok(_) => instance.log.write(Level::Info, format_args!("{method} {path}")),
            Err(error) => {
                instance.log.write(Level::Error, format_args!("{method} {path}: {error:#}"))
            }
        }
        result
    };
    match spawn_blocking(work).await.unwrap_or_else(|panic| Err(panic.into())) {
        Ok(None) => StatusCode::NO_CONTENT.into_response(),
        Ok(Some(value)) => Json(value).into_response(),
        Err(error) => {
            let status = if error.is::<TooLarge>() {
                StatusCode::PAYLOAD_TOO_LARGE
            } else {
                StatusCode::BAD_REQUEST
            };
            (status, Json(json!({"fault_message": format!("{error:#}")}))).into_response()
        }
    }
}
