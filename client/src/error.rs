//! The ways in which a call can fail.

use std::io;

use mvm_api::{ErrorBody, ErrorCode};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed call.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The request cannot be encoded, for example because a path is not UTF-8. Nothing was sent.
    #[error(transparent)]
    BadRequest(Box<dyn std::error::Error + Send + Sync>),
    /// No connection could be made. Nothing was sent, so the call is safe to repeat.
    #[error(transparent)]
    Connect(io::Error),
    /// The connection broke during the call, so the daemon may or may not have carried it out.
    #[error(
        "the daemon ended before it answered, so the command may have taken effect; check that before you repeat it"
    )]
    ConnectionLost,
    /// The daemon answered with an error.
    #[error(transparent)]
    Api(ErrorBody),
    /// The reply has an error status without the API's error body, as a proxy's reply may.
    #[error("the daemon answered {0}")]
    Status(hyper::StatusCode),
    /// The reply is not the JSON that this version of the client expects.
    #[error("cannot read the daemon's answer")]
    BadReply(#[source] serde_json::Error),
}

impl Error {
    /// Returns the error's code, if the daemon sent the error.
    pub fn code(&self) -> Option<ErrorCode> {
        match self {
            Self::Api(body) => Some(body.code),
            _ => None,
        }
    }
}
