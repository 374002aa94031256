//! A VM's log, as lines with their times and streams.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::TimeRange;

/// Which lines of a log to read.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReadLogs {
    /// How many of the last lines to begin with. It applies before `times`.
    pub tail: Option<u64>,
    pub times: TimeRange,
    /// Whether to go on until the VM's process ends.
    pub follow: bool,
}

/// One line of a log, with its line feed. A line that is very long, or that is still being written,
/// comes in several parts.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct LogLine {
    /// When the host received the first byte.
    pub time: String,
    pub stream: LogStream,
    /// Bytes that are not UTF-8 are replaced by U+FFFD.
    pub text: String,
    /// The exact bytes, if they are not UTF-8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes_base64: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum LogStream {
    Stdout,
    Stderr,
}
