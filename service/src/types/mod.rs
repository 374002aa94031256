//! The bodies and headers of the REST API. The CLI's `--json` prints the replies as they are.

mod boot;
mod host;
mod images;
mod instance;
mod limits;
mod pools;
mod requests;
mod services;
mod snapshots;
mod store;
mod vms;

use std::time::Duration;

pub use mvm_snapshotter::CpuTemplate;
use mvm_store::Name;
use mvm_wire::units::parse_duration;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

pub use self::boot::*;
pub use self::host::*;
pub use self::images::*;
pub use self::instance::*;
pub use self::limits::*;
pub use self::pools::*;
pub use self::requests::*;
pub use self::services::*;
pub use self::snapshots::*;
pub use self::store::*;
pub use self::vms::*;

/// The caller's store, form-encoded: `url`, `key`, `compression`, any `AWS_*` variables, `HOME`, and
/// the variables that name a proxy.
pub const STORE_HEADER: &str = "mvm-store";
/// With this in `Accept`, a long call answers with a line of [`Event`] at a time.
pub const EVENT_STREAM: &str = "application/x-ndjson";
/// What a call that carries a command's streams asks for in `Upgrade`.
pub const STREAM_PROTOCOL: &str = "mvm-stream";

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
pub enum Event<T> {
    Progress {
        done_bytes: u64,
        total_bytes: u64,
        /// While the call waits for a server that throttles it or fails: the error that it got.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        waiting: Option<String>,
    },
    Result(T),
    Error(ErrorBody),
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ErrorBody {
    /// For programs. The message is for people, and may change.
    pub code: String,
    pub message: String,
}

/// The body of every reply with a status from 400 up.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Failure {
    pub error: ErrorBody,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Removed {
    pub name: Name,
}

/// Tells a field that is null from one that is left out.
fn given<'de, T: Deserialize<'de>, D: Deserializer<'de>>(field: D) -> Result<Option<T>, D::Error> {
    T::deserialize(field).map(Some)
}

/// A duration from a request, within the limits of `parse_duration`.
pub(crate) fn required_duration(field: &str, millis: u64) -> Result<Duration, crate::Error> {
    let parsed = parse_duration(&format!("{millis}ms"));
    parsed.map_err(|problem| crate::Error::Invalid(format!("{field}: {problem}")))
}

pub(crate) fn duration(field: &str, millis: Option<u64>) -> Result<Option<Duration>, crate::Error> {
    millis.map(|millis| required_duration(field, millis)).transpose()
}

/// To the microsecond, which keeps the JSON short.
pub(crate) fn millis(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1000.0
}

pub(crate) fn timestamp(time: std::time::SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}
