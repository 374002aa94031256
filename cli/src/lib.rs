//! The `mvm` command: argument parsing, output, and hints for the user.
//!
//! Most subcommands make one or two calls to the daemon through `mvm-client`, and start the daemon
//! if none is running. They know VMs only by the REST API. `mvm serve` runs the daemon itself.

mod args;
mod commands;
mod daemon;
mod logging;
mod output;
mod progress;
mod remote;
mod store_choice;

use std::env;
use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use clap::Parser;

pub use crate::args::Logging;

/// Runs the command line, and returns its exit status. If the program was started through a link
/// named `firecracker` or `jailer`, it runs the command of that name.
pub fn main() -> ExitCode {
    let mut arguments: Vec<OsString> = env::args_os().collect();
    let is_called = |name: &&str| arguments.first().is_some_and(|it| Path::new(it).ends_with(name));
    if let Some(command) = ["firecracker", "jailer"].into_iter().find(is_called) {
        arguments.splice(..1, ["mvm", command].map(OsString::from));
    }
    // It is no subcommand, since the shells' scripts would offer even a hidden one.
    if arguments.get(1).is_some_and(|first| first == commands::complete::ARGUMENT) {
        return commands::complete::run(&arguments[2..]);
    }
    let cli = args::Cli::parse_from(arguments);
    let out = output::Output { json: cli.json };
    let mut runtime = match cli.command {
        args::Command::Serve(_)
        | args::Command::E2b(_)
        | args::Command::Router(_)
        | args::Command::CacheServer(_)
        | args::Command::Snapshot(args::Snapshot::Serve(_)) => {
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
        if output::is_broken_pipe(&error) {
            return ExitCode::SUCCESS;
        }
        out.report(&error);
        ExitCode::FAILURE
    })
}
