//! The log, in Firecracker's layout and mvm's words. Without a path, nothing is logged.

use std::fmt::Display;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::panic::Location;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::SystemTime;

use anyhow::{Context, Result};
use serde::Deserialize;

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Deserialize)]
#[serde(try_from = "String")]
pub enum Level {
    Off,
    Error,
    Warn,
    Info,
}

/// The body of `PUT /logger`. A setting that is left out stays as it is.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Logger {
    pub log_path: Option<PathBuf>,
    pub level: Option<Level>,
    pub show_level: Option<bool>,
    pub show_log_origin: Option<bool>,
}

/// The log's file and its current settings.
pub struct Log {
    id: String,
    file: Option<File>,
    level: Level,
    shows_level: bool,
    shows_origin: bool,
}

impl Log {
    pub fn new(id: String) -> Self {
        let id = id.escape_debug().to_string();
        Self { id, file: None, level: Level::Info, shows_level: false, shows_origin: false }
    }

    pub fn configure(&mut self, new: Logger) -> Result<()> {
        self.file = new.log_path.as_deref().map(open_output).transpose()?.or(self.file.take());
        self.level = new.level.unwrap_or(self.level);
        self.shows_level = new.show_level.unwrap_or(self.shows_level);
        self.shows_origin = new.show_log_origin.unwrap_or(self.shows_origin);
        Ok(())
    }

    #[track_caller]
    pub fn write(&self, level: Level, message: impl Display) {
        let Some(mut file) = self.file.as_ref().filter(|_| level <= self.level) else { return };
        let mut tag = format!("{}:main", self.id);
        if self.shows_level {
            tag += &format!(":{level:?}").to_uppercase();
        }
        if self.shows_origin {
            tag += &format!(":{}:{}", Location::caller().file(), Location::caller().line());
        }
        let (time, message) =
            (humantime::format_rfc3339_nanos(SystemTime::now()), message.to_string());
        // A FIFO that is full loses the line, and holds nothing up.
        let _ = file.write_all(
            format!("{time} [{tag}] {}\n", message.replace(char::is_control, " ")).as_bytes(),
        );
    }
}

/// Opens a file or a FIFO for the log or the metrics. It is opened for reading too, so that a FIFO
/// needs no reader yet.
pub fn open_output(path: &Path) -> Result<File> {
    let opened = File::options()
        .read(true)
        .append(true)
        .create(true)
        .custom_flags(nix::libc::O_NONBLOCK)
        .open(path);
    opened.with_context(|| format!("cannot write to {}", path.display()))
}

impl FromStr for Level {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "off" => Ok(Self::Off),
            "error" => Ok(Self::Error),
            "warn" | "warning" => Ok(Self::Warn),
            "info" | "debug" | "trace" => Ok(Self::Info),
            _ => Err("a level is one of off, error, warning, info, debug and trace"),
        }
    }
}

impl TryFrom<String> for Level {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, &'static str> {
        text.parse()
    }
}
