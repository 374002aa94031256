//! The daily tools: labels and filters, logs, statistics, events, a remote CLI and completions.

mod completion;
mod linux;
mod monitoring;
mod remote;
