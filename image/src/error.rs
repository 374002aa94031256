//! The errors of an import, and helpers that make untrusted text safe for a message.

use std::fmt::Display;
use std::io;
use std::path::PathBuf;

use mvm_api::ErrorCode;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an import failed. Each message is one line that includes its cause. An `object` is a path,
/// an image reference, or a part of an image.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{text} is not an image reference: {flaw}")]
    Reference { text: String, flaw: &'static str },
    #[error("cannot read {object}: {cause}")]
    Unreadable { object: String, cause: io::Error },
    #[error("cannot import {object}: {flaw}")]
    Invalid { object: String, flaw: String },
    #[error("{object} is damaged: its digest is {found}, and should be {expected}")]
    Digest { object: String, expected: String, found: String },
    #[error("{object} is for {found}, and mvm runs only linux/amd64")]
    Platform { object: String, found: String },
    #[error("cannot get credentials through {}: {cause}", config.display())]
    Credentials { config: PathBuf, cause: String },
    #[error("the registry has no {object}; check the name, and the tag or digest")]
    NotFound { object: String },
    #[error(
        "{registry} refused access to {object} {how}; check the name, or run `docker login {registry}`"
    )]
    Denied { registry: String, object: String, how: &'static str },
    #[error("cannot fetch {object}: {cause}")]
    Registry { object: String, cause: String },
    #[error("cannot write a temporary file in {}: {cause}", folder.display())]
    Scratch { folder: PathBuf, cause: io::Error },
    #[error("a background task failed: {0}")]
    Task(#[from] tokio::task::JoinError),
    #[error(transparent)]
    Store(#[from] mvm_store::Error),
}

impl Error {
    /// The code under which the API reports this error.
    pub fn code(&self) -> ErrorCode {
        match self {
            Self::Reference { .. }
            | Self::Unreadable { .. }
            | Self::Invalid { .. }
            | Self::Digest { .. }
            | Self::Platform { .. }
            | Self::Credentials { .. }
            | Self::NotFound { .. } => ErrorCode::BadImage,
            Self::Denied { .. } | Self::Registry { .. } => ErrorCode::RegistryFailed,
            Self::Scratch { .. } | Self::Task(_) => ErrorCode::HostFailed,
            Self::Store(error) => error.code(),
        }
    }

    pub(crate) fn invalid(object: impl Display, flaw: impl Display) -> Self {
        Self::Invalid { object: object.to_string(), flaw: one_line(flaw) }
    }

    /// Returns a function that turns an I/O error into an error about `object`. An error of this
    /// crate that came up through `Read` is unwrapped instead.
    pub(crate) fn reading(object: impl Display) -> impl FnOnce(io::Error) -> Self {
        move |cause| match cause.downcast::<Self>() {
            Ok(own) => own,
            Err(cause) if cause.raw_os_error().is_some() => {
                Self::Unreadable { object: one_line(object), cause }
            }
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => {
                Self::invalid(object, "it is cut off")
            }
            Err(cause) => Self::invalid(object, cause),
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}

/// An error that says what is wrong with some input. The caller adds where the input came from,
/// with `Error::reading`.
pub(crate) fn flaw(what: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what.into())
}

/// Makes text from a source or a registry short, and safe for a terminal.
pub(crate) fn one_line(text: impl Display) -> String {
    shorten(text.to_string().trim(), 500).replace(char::is_control, " ")
}

/// Quotes and shortens a name from a source, for a message.
pub(crate) fn quoted(name: &[u8]) -> String {
    format!("{:?}", shorten(&String::from_utf8_lossy(name), 120))
}

fn shorten(text: &str, limit: usize) -> String {
    match text.char_indices().nth(limit) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}
