//! The flags of `mvm serve`, and the logging flags that the page handler shares with it.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};
use mvm_wire::units::parse_duration;

#[derive(Args)]
#[command(mut_args(ignore_empty_variable))]
pub struct ServeDaemon {
    /// Serve the API on TCP too; it needs a token file, and TLS unless it is on loopback
    #[arg(long, env = "MVM_LISTEN", value_name = "[ADDR:]PORT", value_parser = parse_address, requires = "token_file")]
    pub listen: Option<SocketAddr>,
    /// The tokens that callers on TCP may give, one on each line
    #[arg(long, env = "MVM_TOKEN_FILE", value_name = "FILE", requires = "listen")]
    pub token_file: Option<PathBuf>,
    /// A certificate and its chain, in PEM form
    #[arg(long, env = "MVM_TLS_CERT", value_name = "FILE", requires_all = ["listen", "tls_key"])]
    pub tls_cert: Option<PathBuf>,
    /// Its private key, in PEM form
    #[arg(long, env = "MVM_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// How long requests may take to finish once it is told to leave
    #[arg(long, env = "MVM_DRAIN_TIMEOUT", value_name = "TIME", value_parser = parse_duration, default_value = "30s")]
    pub drain_timeout: Duration,
    #[command(flatten)]
    pub logging: Logging,
}

#[derive(Args, Clone, Copy, Default)]
pub struct Logging {
    /// With json, each message is one object on one line
    #[arg(
        long,
        env = "MVM_LOG_FORMAT",
        value_name = "FORMAT",
        ignore_case = true,
        default_value = "text"
    )]
    pub log_format: LogFormat,
    /// With debug, every call and request is logged
    #[arg(
        long,
        env = "MVM_LOG_LEVEL",
        value_name = "LEVEL",
        ignore_case = true,
        default_value = "info"
    )]
    pub log_level: LogLevel,
}

#[derive(Clone, Copy, Debug, Default, ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, Default, ValueEnum)]
pub enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
}

/// Parses `[ADDR:]PORT`. As with a published port, the default address is loopback.
pub(super) fn parse_address(text: &str) -> Result<SocketAddr, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    match text.strip_prefix("localhost:").unwrap_or(&text).parse() {
        Ok(port) => Ok((Ipv4Addr::LOCALHOST, port).into()),
        Err(_) => text.parse().map_err(|_| "write it like 8080, 0.0.0.0:8080 or [::]:8080"),
    }
}

/// Makes a flag ignore its environment variable if that is set but empty.
pub(super) fn ignore_empty_variable(arg: clap::Arg) -> clap::Arg {
    let value = arg.get_env().and_then(std::env::var_os);
    if value.is_some_and(|value| value.is_empty()) { arg.env(None) } else { arg }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_on_loopback_unless_it_says_otherwise() {
        for text in ["8080", "LocalHost:8080", " 127.0.0.1:8080"] {
            assert_eq!(parse_address(text).unwrap().to_string(), "127.0.0.1:8080");
        }
        assert_eq!(parse_address("[::]:0").unwrap().to_string(), "[::]:0");
        for text in ["", ":80", "65536", "host:80", "0.0.0.0"] {
            assert!(parse_address(text).is_err(), "{text}");
        }
    }
}
