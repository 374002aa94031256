//! Dispatches a parsed command line to its subcommand, and holds the helpers that subcommands
//! share.

mod bench;
mod build;
pub mod complete;
mod console;
mod copy;
mod demo;
mod doctor;
mod e2b;
mod exec;
mod firecracker;
mod firecracker_handler;
mod fleet;
mod image;
mod instance;
mod key;
mod lab;
mod lifecycle;
mod logs;
mod manual;
mod monitor;
mod pool;
mod run;
mod serve;
mod service;
mod setup;
mod snapshot;
mod store;
mod transfer;
mod vm;
mod volume;

use std::env;
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use mvm_api::{Name, Removed, Shutdown};
use mvm_daemon::Home;
use serde::Serialize;
use tokio::signal::unix::{SignalKind, signal};

use crate::args::{Cli, Command, Key};
use crate::output::{self, Output};
use crate::store_choice::StoreChoice;
use crate::{daemon, remote};

/// Runs one command. The store's variables are read only by commands that use a store, so that a
/// mistake in `MVM_STORE` does not break `mvm ps`.
pub async fn run(cli: Cli) -> Result<ExitCode> {
    let out = Output { json: cli.json };
    let store = || {
        let compression = cli.no_compression.then_some(false);
        Ok::<_, anyhow::Error>(StoreChoice {
            url: flag_or_env(cli.store.clone(), "MVM_STORE", str::parse)?,
            key: flag_or_env(cli.key.clone(), "MVM_KEY", str::parse)?,
            compression: flag_or_env(compression, "MVM_COMPRESSION", parse_switch)?,
        })
    };
    let client = || daemon::connect(&Home::from_env()?, &StoreChoice::default());
    let store_client = || daemon::connect(&Home::from_env()?, &store()?);
    let builder = || build::builder(&store_client()?, store()?.to_options().key);
    remote::check_command(&cli.command)?;
    let has_store_flags = cli.no_compression || cli.store.is_some() || cli.key.is_some();
    match cli.command {
        Command::Demo { prepared } => demo::run(out, prepared).await,
        Command::Bench(bench) => bench::run(out, *bench, store()?).await,
        Command::Doctor => doctor::run(out, store()).await,
        Command::Setup { no_lab } => setup::run(out, no_lab),
        Command::Completions { shell } => manual::completions(shell).map(success),
        Command::Manpages { folder } => manual::pages(&folder).map(success),
        Command::Firecracker(_)
        | Command::Jailer(_)
        | Command::Router(_)
        | Command::CacheServer(_)
            if cli.json || has_store_flags =>
        {
            Err(anyhow!("this command takes none of --store, --key, --no-compression and --json"))
        }
        Command::Firecracker(options) => firecracker::run(options).await,
        Command::Jailer(options) => mvm_jailer::run(&options).map(success),
        Command::Router(args) => fleet::router(args).await.map(success),
        Command::CacheServer(args) => fleet::cache_server(args).await.map(success),
        Command::Lab(args) => lab::run(args),
        Command::Run(args) => run::run(&store_client()?, out, *args).await,
        Command::Fork(args) => vm::fork(&client()?, out, *args).await.map(success),
        Command::Pool(command) => pool::run(&store_client()?, out, command).await,
        Command::Exec(args) => exec::run(&client()?, out, args).await,
        Command::Cp { source, target } => {
            // The store matters only for a VM that has ended, after a change of its key.
            let client = daemon::connect(&Home::from_env()?, &store().unwrap_or_default())?;
            copy::run(&client, out, &source, &target).await
        }
        Command::Build(args) => build::run(&builder()?, out, *args).await,
        Command::E2b(args) => e2b::run(builder()?, &Home::from_env()?, *args).await.map(success),
        Command::Image(command) => image::run(&store_client()?, out, command).await,
        Command::Wait { vm } => vm::wait(&client()?, out, &vm).await.map(success),
        Command::Update(args) => vm::update(&client()?, out, args).await.map(success),
        Command::Stop { vms } => vm::stop(&client()?, out, &vms).await,
        Command::Kill(args) => lifecycle::kill(&client()?, out, args).await,
        Command::Start(args) => lifecycle::start(&store_client()?, out, args).await,
        Command::Restart(args) => lifecycle::restart(&store_client()?, out, args).await,
        Command::Rm { vms, force } => lifecycle::remove(&client()?, out, &vms, force).await,
        Command::Sleep { vms } => lifecycle::sleep(&store_client()?, out, &vms).await,
        Command::Wake { vms } => lifecycle::wake(&store_client()?, out, &vms).await,
        Command::Volume(command) => volume::run(&store_client()?, out, command).await,
        Command::Snapshot(command) => {
            snapshot::run(&Home::from_env()?, store()?, out, command).await
        }
        Command::Store(command) => store::run(&store_client()?, out, command).await,
        Command::Key(Key::Generate { file }) => key::generate(out, &file).map(success),
        Command::Key(Key::Change { new }) => key::change(&store_client()?, out, new).await,
        Command::Service(command) => service::run(&store_client()?, out, command).await,
        Command::Serve(_) if has_store_flags => Err(anyhow!(
            "`mvm serve` takes none of --store, --key and --no-compression, since each call names \
             its own\nPut the defaults for calls that do not in {}",
            Home::from_env()?.config_file().display()
        )),
        Command::Serve(args) => serve::serve(&Home::from_env()?, args).await,
        Command::Health => serve::health(&Home::from_env()?, out).await,
        Command::Shutdown { keep_vms, discard } => {
            // A mistake in the store's variables must not keep a host from shutting down.
            let (request, store) = (Shutdown { keep_vms, discard }, store().unwrap_or_default());
            serve::shutdown(&Home::from_env()?, out, &store, &request).await.map(success)
        }
        Command::Ps(args) => vm::list(&client()?, out, args).await.map(success),
        Command::Inspect { vm } => vm::inspect(&client()?, out, &vm).await.map(success),
        Command::Pause { vm } => vm::show_name(out, &client()?.pause_vm(&vm).await?).map(success),
        Command::Resume { vm } => vm::show_name(out, &client()?.resume_vm(&vm).await?).map(success),
        Command::Logs(args) => logs::run(&client()?, out, args).await.map(success),
        Command::Stats(args) => monitor::stats(&client()?, out, args).await.map(success),
        Command::Events(args) => monitor::events(&client()?, out, args).await.map(success),
        Command::Console(args) => console::run(&client()?, out, args).await.map(success),
    }
}

/// Turns the `()` of a finished command into its exit status, for use with `Result::map`.
fn success((): ()) -> ExitCode {
    ExitCode::SUCCESS
}

fn flag_or_env<T, E: std::fmt::Display>(
    flag: Option<T>,
    name: &str,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Result<Option<T>> {
    flag.map_or_else(|| from_env(name, parse), |value| Ok(Some(value)))
}

pub fn parse_switch(text: &str) -> Result<bool, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "on" | "yes" => Ok(true),
        "0" | "false" | "off" | "no" => Ok(false),
        _ => Err("write on or off"),
    }
}

/// Reads and parses an environment variable. An empty variable counts as unset.
pub fn from_env<T, E: std::fmt::Display>(
    name: &str,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Result<Option<T>> {
    let Some(value) = env::var_os(name).filter(|value| !value.is_empty()) else { return Ok(None) };
    let value = value.into_string().map_err(|_| anyhow!("{name} is not UTF-8"))?;
    parse(value.trim()).map(Some).map_err(|problem| anyhow!("{name}: {problem}"))
}

/// Calls `act` for each name, and prints the names for which it succeeded, or with `--json` its replies.
/// A failure is reported and makes the command fail, but the remaining names are still tried.
async fn for_each<T: Serialize>(
    out: Output,
    names: &[Name],
    act: impl AsyncFn(&Name) -> mvm_client::Result<T>,
) -> Result<ExitCode> {
    for_each_named(out, names, act, |given, _| given.clone()).await
}

/// Like `for_each`, but prints the names that were removed, which may have been given as ids.
async fn remove_each(
    out: Output,
    names: &[Name],
    remove: impl AsyncFn(&Name) -> mvm_client::Result<Removed>,
) -> Result<ExitCode> {
    for_each_named(out, names, remove, |_, removed| removed.name.clone()).await
}

async fn for_each_named<T: Serialize>(
    out: Output,
    names: &[Name],
    act: impl AsyncFn(&Name) -> mvm_client::Result<T>,
    name_of: impl Fn(&Name, &T) -> Name,
) -> Result<ExitCode> {
    let (mut replies, mut rows) = (Vec::new(), Vec::new());
    for name in names {
        match act(name).await {
            Ok(reply) => {
                rows.push([name_of(name, &reply).to_string()]);
                replies.push(reply);
            }
            Err(error) => out.report(&error.into()),
        }
    }
    let shown = out.show(&replies, |_| output::table(rows));
    exit_status(shown, replies.len() == names.len())
}

/// Returns the status of a command that has printed its result, where `shown` is the outcome of the
/// printing. A failed command ignores that outcome, because `main` would treat a closed pipe as
/// success.
fn exit_status(shown: Result<()>, succeeded: bool) -> Result<ExitCode> {
    if succeeded { shown.map(success) } else { Ok(ExitCode::FAILURE) }
}

/// Catches SIGHUP, SIGINT and SIGTERM from now on, so that the command can clean up before it
/// exits. The future completes at the first such signal, with the status that a shell would report.
fn termination_signal() -> Result<impl Future<Output = ExitCode>> {
    let mut hangup = signal(SignalKind::hangup())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        ExitCode::from(tokio::select! {
            _ = hangup.recv() => 129,
            _ = interrupt.recv() => 130,
            _ = terminate.recv() => 143,
        })
    })
}

/// Converts a duration for a request's `_ms` field.
fn millis(duration: std::time::Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}
