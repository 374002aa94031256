//! Requests that the daemon sends to a guest for a caller.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Something for a guest to answer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum GuestRequest {
    /// Writes a line to the console, and waits for one that matches.
    Console { send: String, expect: String },
    /// A GET, which must not be answered with an error.
    Http { port: u16, path: String },
    /// It must exit with status 0.
    Command(Vec<String>),
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Ask {
    pub request: GuestRequest,
    pub timeout_ms: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Answer {
    pub output: String,
}
