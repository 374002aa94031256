//! The errors of this crate, and the API's code for each.

use std::path::PathBuf;

use mvm_api::{ErrorCode, InvalidName};
use mvm_wire::units::size;
use tokio::task::JoinError;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Each message includes its cause, and goes to the user unchanged.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("mvm {version} has no route {0}; /v1/openapi.json lists its routes", version = env!("CARGO_PKG_VERSION"))]
    UnknownRoute(String),
    #[error("this route does not take {0}")]
    WrongMethod(String),
    #[error("send a token from the daemon's token file, as `Authorization: Bearer TOKEN`")]
    Unauthorized,
    #[error("{what} is limited to {}", size(*limit as u64))]
    TooLarge { what: &'static str, limit: usize },
    #[error("a daemon is already running for {}", .0.display())]
    AlreadyRunning(PathBuf),
    #[error("the store {store} is in use by {users}; bring it back, or stop or remove them first")]
    StoreInUse { store: String, users: String },
    #[error(transparent)]
    Tls(#[from] mvm_http::TlsError),
    #[error(transparent)]
    Pools(#[from] mvm_pools::Error),
    /// An error of the runtime, or of a crate below it.
    #[error(transparent)]
    Runtime(#[from] mvm_runtime::Error),
}

impl Error {
    /// The code under which the API reports this error.
    pub fn code(&self) -> ErrorCode {
        match self {
            Self::Invalid(_) | Self::Tls(_) => ErrorCode::Invalid,
            Self::UnknownRoute(_) => ErrorCode::NotFound,
            Self::WrongMethod(_) => ErrorCode::WrongMethod,
            Self::Unauthorized => ErrorCode::Unauthorized,
            Self::TooLarge { .. } => ErrorCode::TooLarge,
            Self::AlreadyRunning(_) => ErrorCode::HostFailed,
            Self::StoreInUse { .. } => ErrorCode::StoreInUse,
            Self::Pools(error) => error.code(),
            Self::Runtime(error) => error.code(),
        }
    }

    pub(crate) fn shutting_down() -> Self {
        mvm_runtime::Error::ShuttingDown.into()
    }
}

/// Lets `?` convert the errors of the crates below the runtime, which gives each its code.
macro_rules! from_runtime {
    ($($source:ty),*) => {$(
        impl From<$source> for Error {
            fn from(error: $source) -> Self {
                Self::Runtime(error.into())
            }
        }
    )*};
}
from_runtime!(mvm_store::Error, mvm_image::Error, mvm_snapshotter::Error, InvalidName, JoinError);
