//! The requests, replies and error codes of mvm's REST API. The CLI's `--json` prints the replies
//! unchanged.
//!
//! This crate does no I/O and uses no other crate of mvm, so any program can depend on it. The doc
//! comments of its types become the descriptions in `openapi.json`.

#![forbid(unsafe_code)]

mod boot;
mod error;
mod events;
mod host;
mod id;
mod images;
mod instance;
mod labels;
mod lifecycle;
mod limits;
mod logs;
mod name;
mod outbound;
mod pools;
mod requests;
mod services;
mod snapshots;
mod stats;
mod store;
mod store_reports;
mod time;
mod vms;
mod volumes;

use std::time::{Duration, SystemTime};

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

pub use self::boot::*;
pub use self::error::*;
pub use self::events::*;
pub use self::host::*;
pub use self::id::*;
pub use self::images::*;
pub use self::instance::*;
pub use self::labels::*;
pub use self::lifecycle::*;
pub use self::limits::*;
pub use self::logs::*;
pub use self::name::*;
pub use self::outbound::*;
pub use self::pools::*;
pub use self::requests::*;
pub use self::services::*;
pub use self::snapshots::*;
pub use self::stats::*;
pub use self::store::*;
pub use self::store_reports::*;
pub use self::time::*;
pub use self::vms::*;
pub use self::volumes::*;

/// The header that names the caller's store. It is form-encoded, and holds `url`, `key`,
/// `compression`, any `AWS_*` variables, `HOME`, and the variables that name a proxy.
pub const STORE_HEADER: &str = "mvm-store";
/// With this media type in `Accept`, a slow call answers with one [`Event`] on each line.
pub const EVENT_STREAM: &str = "application/x-ndjson";
/// The `Upgrade` value of a call that carries a command's input and output.
pub const STREAM_PROTOCOL: &str = "mvm-stream";

/// One line of a slow call's reply. The last line is the result or an error.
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

/// The reply to a `DELETE`.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Removed {
    pub name: Name,
}

/// Deserializes a field to `Some` whenever it is present, so that null differs from an absent field.
fn present<'de, T: Deserialize<'de>, D: Deserializer<'de>>(
    field: D,
) -> Result<Option<T>, D::Error> {
    T::deserialize(field).map(Some)
}

/// Converts a duration for a reply's `_ms` field. It is cut to microseconds, to keep the JSON short.
pub fn millis(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1000.0
}

/// Formats a time for a reply, in RFC 3339.
pub fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}
