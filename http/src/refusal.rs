//! The answers that a service or a router gives in a guest's place.

use axum::Json;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use mvm_api::{ErrorBody, ErrorCode, Failure};

/// Why a request got no answer from a guest. Anyone may be the client, so the message gives no details,
/// and those go to the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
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
    #[error("the router has no route for this host name")]
    NoRoute,
    #[error("no host of this route is up")]
    NoHost,
    #[error("the host gave no valid response")]
    HostFailed,
}

impl Refusal {
    /// The header that tells these answers from the guest's own. It holds the code.
    pub const HEADER: &str = "mvm-error";

    /// The refusal that a response is, if it is one. `NoHost` reads as `HostBusy`, whose code it has.
    pub fn of(headers: &HeaderMap) -> Option<Self> {
        use Refusal::*;
        let code = headers.get(Self::HEADER)?;
        #[rustfmt::skip]
        let all = [
            QueueFull, QueueTimeout, HostBusy, ShuttingDown, StartFailed, GuestFailed, GuestTimeout, Invalid,
            NoRoute, HostFailed,
        ];
        all.into_iter().find(|refusal| *code == refusal.code().to_string())
    }

    pub fn code(self) -> ErrorCode {
        match self {
            Self::QueueFull => ErrorCode::QueueFull,
            Self::QueueTimeout => ErrorCode::QueueTimeout,
            Self::HostBusy | Self::NoHost => ErrorCode::HostBusy,
            Self::ShuttingDown => ErrorCode::ShuttingDown,
            Self::StartFailed => ErrorCode::StartFailed,
            Self::GuestFailed => ErrorCode::GuestFailed,
            Self::GuestTimeout => ErrorCode::GuestTimeout,
            Self::Invalid => ErrorCode::Invalid,
            Self::NoRoute => ErrorCode::NotFound,
            Self::HostFailed => ErrorCode::HostFailed,
        }
    }

    /// A failure of the guest is a 422 in the API, whose caller chose the guest, and a 502 here.
    fn status(self) -> StatusCode {
        match self {
            Self::QueueFull
            | Self::QueueTimeout
            | Self::HostBusy
            | Self::NoHost
            | Self::ShuttingDown => StatusCode::SERVICE_UNAVAILABLE,
            Self::StartFailed | Self::GuestFailed | Self::HostFailed => StatusCode::BAD_GATEWAY,
            Self::GuestTimeout => StatusCode::GATEWAY_TIMEOUT,
            Self::Invalid => StatusCode::BAD_REQUEST,
            Self::NoRoute => StatusCode::NOT_FOUND,
        }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let (status, code) = (self.status(), self.code());
        let failure = Failure { error: ErrorBody { code, message: self.to_string() } };
        let mut response =
            (status, [(Self::HEADER, code.to_string())], Json(failure)).into_response();
        if status == StatusCode::SERVICE_UNAVAILABLE {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from(1));
        }
        response
    }
}
