use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use mvm_service::types::{self, parse_duration};
use mvm_store::Name;
use regex::bytes::Regex;

#[derive(Args)]
pub struct Exec {
    /// Pass standard input on
    #[arg(short, long)]
    pub interactive: bool,
    /// Give the command a terminal
    #[arg(short, long)]
    pub tty: bool,
    #[command(flatten)]
    pub process: Process,
    /// Kill the command after this long, and exit with 124
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub timeout: Option<Duration>,
    pub vm: Name,
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    pub command: Vec<String>,
}

#[derive(Args)]
pub struct Process {
    /// Set a variable, or with a bare name pass yours on; may be repeated
    #[arg(short, long, value_name = "K=V", value_parser = parse_variable)]
    env: Vec<(String, Option<String>)>,
    /// The working folder [default: the image's]
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<PathBuf>,
    /// USER[:GROUP], each a name or a number [default: the image's]
    #[arg(short, long)]
    user: Option<String>,
}

impl Process {
    pub fn with(self, command: Vec<String>) -> types::Process {
        let env = self.env.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
        types::Process { command, env, workdir: self.workdir, user: self.user }
    }
}

fn parse_variable(text: &str) -> Result<(String, Option<String>), &'static str> {
    match text.split_once('=') {
        _ if text.is_empty() || text.starts_with('=') => Err("write it as NAME=VALUE"),
        Some((name, value)) => Ok((name.to_owned(), Some(value.to_owned()))),
        None => Ok((text.to_owned(), std::env::var(text).ok())),
    }
}

#[derive(Args)]
pub struct Console {
    pub vm: Name,
    /// Write this text and a newline
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub send: Option<OsString>,
    /// Print the output that follows, up to a complete line that matches
    #[arg(long, value_name = "REGEX", allow_hyphen_values = true)]
    pub expect: Option<Regex>,
    /// How long to wait for that line
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "60s", requires = "expect")]
    pub timeout: Duration,
}
