//! A failed request, in the form that the SDKs read.

use std::fmt::Display;
use std::io;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use mvm_client::api::ErrorCode;
use serde_json::json;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug)]
pub(crate) struct Error {
    pub status: StatusCode,
    /// What the client is told.
    pub message: String,
    /// The cause of a failure on the host. It goes only to the log, since it may name paths and stores.
    detail: Option<String>,
}

impl Error {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: message.to_string(), detail: None }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn unauthorized(message: impl Display) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, message)
    }

    /// `what` completes "there is no ...".
    pub fn not_found(what: impl Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, format!("there is no {what}"))
    }

    pub fn unsupported(what: impl Display) -> Self {
        Self::invalid(format!("mvm does not support {what}"))
    }

    /// `what` completes "a key can have at most so many ...".
    pub fn too_many(limit: usize, what: &str) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, format!("a key can have at most {limit} {what}"))
    }

    pub fn internal(cause: impl Display) -> Self {
        let message = "the host has failed; its operator finds the cause in the gateway's log";
        Self {
            detail: Some(cause.to_string()),
            ..Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
        }
    }

    /// The message for the operator.
    pub fn into_detail(self) -> String {
        self.detail.unwrap_or(self.message)
    }

    /// Logs any cause that the client is not told, and returns what it is told.
    pub fn report(self) -> String {
        self.detail.inspect(|detail| tracing::error!("{detail}"));
        self.message
    }
}

impl From<mvm_client::Error> for Error {
    fn from(error: mvm_client::Error) -> Self {
        use ErrorCode::*;
        match error.code() {
            Some(Invalid | TooLarge | StartFailed | GuestFailed | BadImage | RegistryFailed) => {
                Self::invalid(error)
            }
            Some(VmEnded | VmPaused | VmAsleep | VmBooting) => Self::invalid(error),
            Some(VolumeInUse) => Self::new(StatusCode::CONFLICT, error),
            Some(HostFull | HostBusy | TooManyColdStarts) => {
                Self::new(StatusCode::TOO_MANY_REQUESTS, "the host has no room for another sandbox")
            }
            Some(NotFound) => Self {
                detail: Some(error.to_string()),
                ..Self::new(StatusCode::NOT_FOUND, "the host no longer has it")
            },
            _ => Self::internal(error),
        }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::internal(error)
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let status = self.status;
        (status, Json(json!({"code": status.as_u16(), "message": self.report()}))).into_response()
    }
}

/// Turns the daemon's `not_found` into `None`.
pub(crate) fn if_found<T>(result: mvm_client::Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.code() == Some(ErrorCode::NotFound) => Ok(None),
        other => Ok(Some(other?)),
    }
}
