//! The answers that a service gives in its guest's place.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};

use crate::types::{ErrorBody, Failure};

/// Tells these answers from the guest's own.
pub(super) const HEADER: &str = "mvm-error";

/// Its reader is a stranger, so the cause goes to the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Refusal {
    #[error("all VMs are busy, and the queue is full")]
    QueueFull,
    #[error("no VM was free in time")]
    QueueTimeout,
    #[error("the host has no room for another VM")]
    HostBusy,
    #[error("the service is shutting down")]
    ShuttingDown,
    #[error("no VM could be started")]
    StartFailed,
    #[error("the VM gave no valid response")]
    GuestFailed,
    #[error("the VM did not respond in time")]
    GuestTimeout,
    #[error("the request has no single valid Host header, names no path, or broke off")]
    Invalid,
}

impl Refusal {
    pub fn describe(self) -> (StatusCode, &'static str) {
        match self {
            Self::QueueFull => (StatusCode::SERVICE_UNAVAILABLE, "queue_full"),
            Self::QueueTimeout => (StatusCode::SERVICE_UNAVAILABLE, "queue_timeout"),
            Self::HostBusy => (StatusCode::SERVICE_UNAVAILABLE, "host_busy"),
            Self::ShuttingDown => (StatusCode::SERVICE_UNAVAILABLE, "shutting_down"),
            Self::StartFailed => (StatusCode::BAD_GATEWAY, "start_failed"),
            Self::GuestFailed => (StatusCode::BAD_GATEWAY, "guest_failed"),
            Self::GuestTimeout => (StatusCode::GATEWAY_TIMEOUT, "guest_timeout"),
            Self::Invalid => (StatusCode::BAD_REQUEST, "invalid"),
        }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let (status, code) = self.describe();
        let error = ErrorBody { code: code.to_owned(), message: self.to_string() };
        let mut response = (status, [(HEADER, code)], Json(Failure { error })).into_response();
        if status == StatusCode::SERVICE_UNAVAILABLE {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from(1));
        }
        response
    }
}
