//! The `mvm` command. Most of it is a client of the service's REST API.

mod args;
mod client;
mod commands;
mod daemon;
mod logging;
mod output;

use std::env;
use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use clap::Parser;

pub use crate::args::Logging;

pub fn main() -> ExitCode {
    let mut words: Vec<OsString> = env::args_os().collect();
    if words.first().is_some_and(|own| Path::new(own).ends_with("firecracker")) {
        words.splice(..1, ["mvm", "firecracker"].map(OsString::from));
    }
    let cli = args::Cli::parse_from(words);
    let mut runtime = match cli.command {
        args::Command::Serve(_) | args::Command::Snapshot(args::Snapshot::Serve(_)) => {
            tokio::runtime::Builder::new_multi_thread()
        }
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    let result = runtime.enable_all().build().map_err(anyhow::Error::from).and_then(|runtime| {
        let result = runtime.block_on(commands::run(cli));
        // A thread may still be waiting for standard input.
        runtime.shutdown_background();
        result
    });
    result.unwrap_or_else(|error| {
        if output::is_closed(&error) {
            return ExitCode::SUCCESS;
        }
        output::complain(&error);
        ExitCode::FAILURE
    })
}
