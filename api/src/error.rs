//! What the API says when a call fails.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The body of every reply with a status from 400 up.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Failure {
    pub error: ErrorBody,
}

/// An error. Programs should match on its code: the message is for people, and may change.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema, thiserror::Error)]
#[error("{message}")]
pub struct ErrorBody {
    pub code: ErrorCode,
    pub message: String,
}

/// The kind of an error. Later versions may add codes.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
#[schemars(transform = as_plain_enum)]
pub enum ErrorCode {
    /// The request is malformed, or asks for something impossible.
    Invalid,
    /// The token is missing or unknown.
    Unauthorized,
    /// The data is encrypted, and the caller gave no key.
    KeyNeeded,
    /// The data is encrypted with another key.
    WrongKey,
    /// The caller gave a key, and the data is not encrypted.
    NotEncrypted,
    /// The key file or the KMS key cannot be used.
    KeyFailed,
    /// There is no such VM, snapshot, image, volume, pool, service or route.
    NotFound,
    /// The route does not take this HTTP method.
    WrongMethod,
    /// Something else has that name.
    NameTaken,
    /// The VM has exited, failed, or been stopped or replaced.
    VmEnded,
    /// The VM is paused.
    VmPaused,
    /// The VM is asleep, and the call does not wake it.
    VmAsleep,
    /// The call needs a VM that has ended.
    VmRunning,
    /// Another VM writes to the volume, or the call would undo writes to it.
    VolumeInUse,
    /// The VM is still starting.
    VmBooting,
    /// The call needs a VM that runs an image.
    NoAgent,
    /// The host cannot listen on that address.
    PortUnavailable,
    /// VMs, pools or services still use the store.
    StoreInUse,
    /// This host's CPU or this version of mvm cannot use the data.
    Incompatible,
    /// The request's body is over the limit.
    TooLarge,
    /// The guest cannot be started as asked, or did not get ready.
    StartFailed,
    /// The guest refused the request, or gave no valid answer.
    GuestFailed,
    /// The image is missing, damaged or for another platform.
    BadImage,
    /// The guest is not reading its console.
    ConsoleFull,
    /// The host is at `max_cold_starts`.
    TooManyColdStarts,
    /// The host has no memory for another VM.
    HostFull,
    /// A program, a device or a system call on the host failed.
    HostFailed,
    /// The store cannot be reached, or refused the request.
    StoreFailed,
    /// An object in the store is missing or damaged.
    StoreDamaged,
    /// The registry cannot be reached, or refused the request.
    RegistryFailed,
    /// The daemon or the service is shutting down.
    ShuttingDown,
    /// From a service: all its VMs are busy, and its queue is full.
    QueueFull,
    /// From a service: no VM was free in time.
    QueueTimeout,
    /// From a service, or a pool that is being filled: the host has no room for another VM just now.
    HostBusy,
    /// From a service: the VM did not respond in time.
    GuestTimeout,
    /// A code that a later version has added. The daemon never sends this one.
    #[serde(other)]
    #[schemars(skip)]
    Unknown,
}

impl ErrorCode {
    /// The HTTP status that the API sends with this code.
    pub fn status(self) -> u16 {
        match self {
            Self::Invalid => 400,
            Self::Unauthorized => 401,
            Self::KeyNeeded | Self::WrongKey | Self::NotEncrypted | Self::KeyFailed => 403,
            Self::NotFound => 404,
            Self::WrongMethod => 405,
            Self::NameTaken
            | Self::VmEnded
            | Self::VmPaused
            | Self::VmAsleep
            | Self::VmRunning
            | Self::VolumeInUse
            | Self::VmBooting
            | Self::NoAgent
            | Self::PortUnavailable
            | Self::StoreInUse
            | Self::Incompatible => 409,
            Self::TooLarge => 413,
            Self::StartFailed | Self::GuestFailed | Self::BadImage => 422,
            Self::ConsoleFull | Self::TooManyColdStarts | Self::HostFull => 429,
            Self::HostFailed | Self::Unknown => 500,
            Self::StoreFailed | Self::StoreDamaged | Self::RegistryFailed => 502,
            Self::ShuttingDown | Self::QueueFull | Self::QueueTimeout | Self::HostBusy => 503,
            Self::GuestTimeout => 504,
        }
    }
}

/// Prints the code as JSON spells it, such as `not_found`.
impl fmt::Display for ErrorCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Turns a `oneOf` of documented constants into the `enum` of strings that code generators expect.
fn as_plain_enum(schema: &mut schemars::Schema) {
    let Some(variants) = schema.remove("oneOf") else { return };
    let codes = variants.as_array().into_iter().flatten().map(|variant| variant["const"].clone());
    schema.insert("type".to_owned(), "string".into());
    schema.insert("enum".to_owned(), codes.collect());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_code_from_a_later_version_is_read_as_unknown() {
        let read = |code: &str| serde_json::from_value::<ErrorCode>(code.into()).unwrap();
        assert_eq!(read("too_many_cold_starts"), ErrorCode::TooManyColdStarts);
        assert_eq!(read("vm_moved"), ErrorCode::Unknown);
    }

    #[test]
    fn the_schema_lists_every_code_of_the_first_release() {
        let released =
            "invalid unauthorized key_needed wrong_key not_encrypted key_failed not_found
            wrong_method name_taken vm_ended vm_paused vm_booting no_agent port_unavailable
            incompatible too_large start_failed guest_failed bad_image console_full
            too_many_cold_starts host_full host_failed store_failed store_damaged registry_failed
            shutting_down queue_full queue_timeout host_busy guest_timeout";
        let schema = schemars::schema_for!(ErrorCode);
        let listed = schema.get("enum").unwrap().as_array().unwrap();
        for code in released.split_whitespace() {
            assert!(listed.contains(&code.into()), "{code}");
        }
        assert!(!listed.contains(&"unknown".into()));
    }
}
