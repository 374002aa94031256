//! Sets up logging for the long-running programs: the daemon and the page handler.

use std::io;

use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::args::{LogFormat, LogLevel, Logging};

impl Logging {
    /// Starts logging to standard error. Only mvm's own crates are logged, because the AWS SDK's
    /// messages would repeat theirs at length.
    pub fn start(self) {
        let layer = tracing_subscriber::fmt::layer().with_writer(io::stderr).with_target(false);
        let layer = layer.log_internal_errors(false);
        let layer = match self.log_format {
            LogFormat::Text => layer.boxed(),
            LogFormat::Json => layer.json().flatten_event(true).boxed(),
        };
        let level = match self.log_level {
            LogLevel::Error => LevelFilter::ERROR,
            LogLevel::Warn => LevelFilter::WARN,
            LogLevel::Info => LevelFilter::INFO,
            LogLevel::Debug => LevelFilter::DEBUG,
        };
        tracing_subscriber::registry()
            .with(layer)
            .with(Targets::new().with_target("mvm", level))
            .init();
    }

    /// Returns the variables that give a child program the same log format and level.
    pub(crate) fn environment(self) -> Vec<(&'static str, String)> {
        vec![
            ("MVM_LOG_FORMAT", format!("{:?}", self.log_format)),
            ("MVM_LOG_LEVEL", format!("{:?}", self.log_level)),
        ]
    }
}
