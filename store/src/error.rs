//! The store's errors, and the API code of each.

use std::io;

use mvm_api::{ErrorCode, InvalidName};

use crate::{Name, Namespace, key};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation on a store failed. Each message is one line that includes its cause. An
/// `object` is a full path or URL.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{object} is missing")]
    Missing { object: String },
    /// The collector has moved the object aside, where it waits out its grace period.
    #[error("{object} has expired; if it is still needed, `mvm store gc` brings it back")]
    Expired { object: String },
    #[error("{object} is damaged: {flaw}")]
    Damaged { object: String, flaw: Flaw },
    #[error("cannot {action} {object}: {cause}")]
    Io { action: &'static str, object: String, cause: io::Error },
    /// The server is out of reach or failing. Another attempt may succeed.
    #[error("cannot {action} {object}: {cause}")]
    Unavailable { action: &'static str, object: String, cause: String },
    /// The store that belongs at the location is gone, or cannot be recognised there. It may be
    /// unmounted, so waiting can cure this.
    #[error("cannot use the store {store}: {cause}")]
    StoreAway { store: String, cause: String },
    /// The server asks its clients to slow down.
    #[error("cannot {action} {object}: {cause}")]
    Throttled { action: &'static str, object: String, cause: String },
    #[error(
        "the bucket {bucket} is in {}; set AWS_REGION, and check the endpoint",
        region.as_deref().unwrap_or("another region")
    )]
    WrongRegion { bucket: String, region: Option<String> },
    /// The server lacks a guarantee that a store needs.
    #[error("cannot make a store in {store}, since its server {flaw}; use another server")]
    Unfit { store: String, flaw: &'static str },
    #[error("access to {object} was refused: {cause}; check the AWS credentials and region")]
    Refused { object: String, cause: String },
    #[error("the bucket {bucket} does not exist; create it, or correct the store's URL")]
    NoBucket { bucket: String },
    #[error("{object} has format {found}, and this mvm reads up to {known}; upgrade mvm")]
    NewerFormat { object: String, found: u32, known: u32 },
    #[error(
        "{} {space} named {name} already exists in {store}; pick another name{}",
        space.article(),
        if space.is_immutable() { ", or use --force" } else { "" }
    )]
    NameTaken { space: Namespace, name: Name, store: String },
    #[error("there is no {space} {reference} in {store}; see `mvm {space} list`")]
    UnknownSnapshot { space: Namespace, reference: Name, store: String },
    #[error("the volume {name} is in use by {holder}")]
    VolumeInUse { name: Name, holder: String },
    #[error("{reference} matches several {space}s ({names}); give {remedy}")]
    Ambiguous { space: Namespace, reference: Name, names: String, remedy: &'static str },
    #[error("{what} is encrypted; give its key with --key or MVM_KEY")]
    NeedsKey { what: String },
    #[error("{what} is encrypted, so a plain copy cannot go there; give --to-key a key")]
    PlainCopy { what: String },
    #[error("{what} is encrypted with {own}, and not with {given}")]
    WrongKey { what: String, own: String, given: String },
    #[error(
        "{what} is not encrypted, so a key cannot vouch for it; if you trust it, use --key none"
    )]
    NotEncrypted { what: String },
    #[error("cannot use the key {key}: {cause}")]
    Key { key: String, cause: String },
    #[error("this host's lease on {store} ran out, and {lost}; try again")]
    LeaseLost { store: String, lost: String },
    #[error("nothing was collected, since it is unknown what is in use: {0}")]
    Uncollectable(Box<Self>),
    #[error("{0}")]
    Invalid(String),
    #[error("cannot read the pages to store: {0}")]
    Source(io::Error),
    #[error("a background task failed: {0}")]
    Task(#[from] tokio::task::JoinError),
}

impl From<InvalidName> for Error {
    fn from(error: InvalidName) -> Self {
        Self::Invalid(error.to_string())
    }
}

impl Error {
    /// The code under which the API reports this error.
    pub fn code(&self) -> ErrorCode {
        match self {
            Self::Invalid(_) | Self::Ambiguous { .. } => ErrorCode::Invalid,
            Self::UnknownSnapshot { .. } => ErrorCode::NotFound,
            Self::NameTaken { .. } => ErrorCode::NameTaken,
            Self::VolumeInUse { .. } => ErrorCode::VolumeInUse,
            Self::NeedsKey { .. } | Self::PlainCopy { .. } => ErrorCode::KeyNeeded,
            Self::WrongKey { .. } => ErrorCode::WrongKey,
            Self::NotEncrypted { .. } => ErrorCode::NotEncrypted,
            Self::Key { .. } => ErrorCode::KeyFailed,
            Self::NewerFormat { .. } => ErrorCode::Incompatible,
            _ if self.is_damage() => ErrorCode::StoreDamaged,
            _ => ErrorCode::StoreFailed,
        }
    }

    /// Whether the store is provably there, and an object in it is missing or wrong. Waiting does
    /// not cure that.
    pub fn is_damage(&self) -> bool {
        matches!(self, Self::Missing { .. } | Self::Expired { .. } | Self::Damaged { .. })
    }

    /// Whether the store that belongs at the location is gone, or cannot be recognised there.
    pub fn is_store_away(&self) -> bool {
        matches!(self, Self::StoreAway { .. })
    }

    /// Whether a write failed because the disk or the bucket is full, or a quota is used up.
    pub fn is_full(&self) -> bool {
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        matches!(self, Self::Io { cause, .. } if matches!(cause.kind(), StorageFull | QuotaExceeded))
    }

    /// Whether a snapshot looks sound, but the caller's key, or lack of one, does not open it.
    pub fn is_locked(&self) -> bool {
        matches!(self, Self::NeedsKey { .. } | Self::WrongKey { .. } | Self::NotEncrypted { .. })
    }

    pub(crate) fn store_is_gone(action: &'static str, object: String) -> Self {
        let cause = format!("the store's {} is gone; is it unmounted or moved?", key::FORMAT);
        Self::Unavailable { action, object, cause }
    }
}

/// What is wrong with some stored bytes. The caller adds which object they came from.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Flaw(String);

impl Flaw {
    pub(crate) fn new(what: impl Into<String>) -> Self {
        Self(what.into())
    }

    /// Fails with `what` unless the condition `holds`.
    pub(crate) fn unless(holds: bool, what: &str) -> Result<(), Self> {
        if holds { Ok(()) } else { Err(Self::new(what)) }
    }
}

impl From<postcard::Error> for Flaw {
    fn from(cause: postcard::Error) -> Self {
        Self(format!("it does not parse ({cause})"))
    }
}

/// Turns `Err(Missing)` into `Ok(None)`.
pub(crate) fn optional<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::Missing { .. }) => Ok(None),
        other => other.map(Some),
    }
}

/// Turns damage into `Ok(None)`.
pub(crate) fn unless_damaged<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.is_damage() => Ok(None),
        other => other.map(Some),
    }
}
