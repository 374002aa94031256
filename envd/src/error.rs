//! A failed request, in the form of the Connect protocol.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::path::Path;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Those of the Connect protocol's codes that this server sends.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Code {
    InvalidArgument,
    Unauthenticated,
    NotFound,
    AlreadyExists,
    DeadlineExceeded,
    /// A limit of this server's.
    OutOfRange,
    /// A full disk.
    ResourceExhausted,
    Unimplemented,
    Internal,
}

#[derive(Clone, Debug)]
pub(crate) struct Error {
    pub code: Code,
    pub message: String,
}

impl Code {
    pub fn error(self, message: impl Display) -> Error {
        Error { code: self, message: message.to_string() }
    }

    fn name_and_status(self) -> (&'static str, StatusCode) {
        match self {
            Self::InvalidArgument => ("invalid_argument", StatusCode::BAD_REQUEST),
            Self::Unauthenticated => ("unauthenticated", StatusCode::UNAUTHORIZED),
            Self::NotFound => ("not_found", StatusCode::NOT_FOUND),
            Self::AlreadyExists => ("already_exists", StatusCode::CONFLICT),
            Self::DeadlineExceeded => ("deadline_exceeded", StatusCode::GATEWAY_TIMEOUT),
            Self::OutOfRange => ("out_of_range", StatusCode::BAD_REQUEST),
            Self::ResourceExhausted => ("resource_exhausted", StatusCode::INSUFFICIENT_STORAGE),
            Self::Unimplemented => ("unimplemented", StatusCode::NOT_IMPLEMENTED),
            Self::Internal => ("internal", StatusCode::INTERNAL_SERVER_ERROR),
        }
    }
}

impl Error {
    /// Returns a function for `map_err` that names the path.
    pub fn at(path: &Path) -> impl Fn(io::Error) -> Self + use<> {
        let path = path.to_owned();
        move |cause| {
            Self::from(io::Error::new(cause.kind(), format!("{}: {cause}", path.display())))
        }
    }

    pub fn to_json(&self) -> Value {
        json!({"code": self.code.name_and_status().0, "message": self.message})
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        use ErrorKind::*;
        let code = match error.kind() {
            NotFound => Code::NotFound,
            AlreadyExists => Code::AlreadyExists,
            StorageFull | QuotaExceeded => Code::ResourceExhausted,
            InvalidInput | InvalidData | InvalidFilename | IsADirectory | NotADirectory
            | DirectoryNotEmpty | UnexpectedEof => Code::InvalidArgument,
            _ => Code::Internal,
        };
        code.error(error)
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        (self.code.name_and_status().1, Json(self.to_json())).into_response()
    }
}

/// Runs work on files where it cannot hold up the server's one thread.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|cause| Code::Internal.error(cause))?
}
