//! The flags that say what to run in a guest, or what to ask it: `exec`, `console`, and the request
//! of `snapshot record` and `pool create`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use clap::builder::{PathBufValueParser, TypedValueParser};
use mvm_api::{self as api, Name};
use mvm_wire::units::parse_duration;
use regex::bytes::Regex;

use super::env_file::{self, EnvFile};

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
    /// Read variables from a file, as Docker does; -e overrides them, and it may be repeated
    #[arg(long, value_name = "FILE", value_parser = PathBufValueParser::new().try_map(env_file::read))]
    env_file: Vec<EnvFile>,
    /// The working folder [default: the image's]
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<PathBuf>,
    /// USER[:GROUP], each a name or a number [default: the image's]
    #[arg(short, long)]
    user: Option<String>,
}

impl Process {
    /// Combines the flags with the command. A bare `--env NAME` that is unset here is left out.
    pub fn into_request(self, command: Vec<String>) -> api::Process {
        let flags = self.env.into_iter().filter_map(|(name, value)| Some((name, value?)));
        let env = self.env_file.into_iter().flat_map(|file| file.0).chain(flags).collect();
        api::Process { command, env, workdir: self.workdir, user: self.user }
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

#[derive(Args)]
#[group(skip)]
#[command(next_help_heading = "The request")]
pub struct GuestRequest {
    /// Write this text and a newline to the console
    #[arg(
        long,
        value_name = "TEXT",
        allow_hyphen_values = true,
        requires = "expect",
        group = "request"
    )]
    send: Option<String>,
    /// The answer is complete with a line that matches
    #[arg(long, value_name = "REGEX", allow_hyphen_values = true, requires = "send")]
    expect: Option<Regex>,
    /// GET this from a server in the guest
    #[arg(long, value_name = "PORT/PATH", value_parser = parse_port_and_path, group = "request")]
    http: Option<(u16, String)>,
    /// How long the guest may take to answer [default: 60s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub timeout: Option<Duration>,
    /// A command to run in the guest
    #[arg(last = true, value_name = "CMD", group = "request")]
    command: Vec<String>,
}

impl GuestRequest {
    /// Returns the request that the flags describe, or `None` if they describe none.
    pub fn into_request(self) -> Option<api::GuestRequest> {
        match (self.send.zip(self.expect), self.http) {
            (Some((send, expect)), _) => {
                Some(api::GuestRequest::Console { send, expect: expect.to_string() })
            }
            (_, Some((port, path))) => Some(api::GuestRequest::Http { port, path }),
            _ => (!self.command.is_empty()).then_some(api::GuestRequest::Command(self.command)),
        }
    }
}

fn parse_port_and_path(text: &str) -> Result<(u16, String), &'static str> {
    let (port, path) = text.trim().split_once('/').unwrap_or((text.trim(), ""));
    Ok((port.parse().map_err(|_| "write it like 8000/health")?, format!("/{path}")))
}
