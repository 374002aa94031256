//! The errors of this crate, and the API's code for each.

use mvm_api::{ErrorBody, ErrorCode, Name};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Each message includes its cause, and goes to the user unchanged.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("there is no pool named {0}; see `mvm pool list`")]
    UnknownPool(Name),
    #[error(
        "a pool named {0} already exists; pick another name, or change that pool with `mvm pool update {0}`"
    )]
    PoolExists(Name),
    #[error("there is no service named {0}; see `mvm service list`")]
    UnknownService(Name),
    #[error(
        "a service named {0} already exists; pick another name, or change that service with `mvm service update {0}`"
    )]
    ServiceExists(Name),
    #[error("the pool {name} cannot be filled: {cause}")]
    Fill { name: Name, cause: ErrorBody },
    #[error(transparent)]
    Runtime(#[from] mvm_runtime::Error),
}

impl Error {
    /// The code under which the API reports this error.
    pub fn code(&self) -> ErrorCode {
        match self {
            Self::Invalid(_) => ErrorCode::Invalid,
            Self::UnknownPool(_) | Self::UnknownService(_) => ErrorCode::NotFound,
            Self::PoolExists(_) | Self::ServiceExists(_) => ErrorCode::NameTaken,
            Self::Fill { cause, .. } => cause.code,
            Self::Runtime(error) => error.code(),
        }
    }
}

/// What a pool remembers of a failed refill, and tells each caller who waits for it.
pub(crate) fn fill_failure(error: &mvm_runtime::Error) -> ErrorBody {
    use ErrorCode::{HostFailed, HostFull, ShuttingDown, StoreDamaged, StoreFailed};
    let code = match (error, error.code()) {
        // This passes by itself, so a caller should not make the pool smaller for it.
        (mvm_runtime::Error::LowMemory(_), _) => ErrorCode::HostBusy,
        (_, code @ (HostFull | HostFailed | StoreFailed | StoreDamaged | ShuttingDown)) => code,
        _ => ErrorCode::StartFailed,
    };
    ErrorBody { code, message: error.to_string() }
}
