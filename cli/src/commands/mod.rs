mod bench;
mod console;
mod copy;
mod demo;
mod doctor;
mod exec;
mod firecracker;
mod image;
mod instance;
mod key;
mod lab;
mod manual;
mod pager;
mod pool;
mod run;
mod serve;
mod service;
mod setup;
mod snapshot;
mod store;
mod transfer;
mod vm;

use std::env;
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use mvm_service::Home;
use tokio::signal::unix::{SignalKind, signal};

use crate::args::{Cli, Command, Key};
use crate::client::{Client, StoreChoice};
use crate::output::{self, Output};

pub async fn run(cli: Cli) -> Result<ExitCode> {
    let out = Output { json: cli.json };
    let store = || {
        let compression = cli.no_compression.then_some(false);
        Ok::<_, anyhow::Error>(StoreChoice {
            url: or_env(cli.store.clone(), "MVM_STORE", str::parse)?,
            key: or_env(cli.key.clone(), "MVM_KEY", str::parse)?,
            compression: or_env(compression, "MVM_COMPRESSION", parse_switch)?,
        })
    };
    let client = || Ok::<_, anyhow::Error>(Client::new(Home::from_env()?, StoreChoice::default()));
    let store_client = || Ok::<_, anyhow::Error>(Client::new(Home::from_env()?, store()?));
    let has_store_flags = cli.no_compression || cli.store.is_some() || cli.key.is_some();
    match cli.command {
        Command::Demo { prepared } => demo::run(out, prepared).await,
        Command::Bench(bench) => bench::run(out, *bench, store()?).await,
        Command::Doctor => doctor::run(out, store()).await,
        Command::Setup { no_lab } => setup::run(out, no_lab),
        Command::Completions { shell } => manual::completions(shell).map(success),
        Command::Manpages { folder } => manual::pages(&folder).map(success),
        Command::Firecracker(_) if cli.json || has_store_flags => Err(anyhow!(
            "`mvm firecracker` takes none of --store, --key, --no-compression and --json"
        )),
        Command::Firecracker(options) => firecracker::run(options).await,
        Command::Lab(args) => lab::run(args),
        Command::Run(args) => run::run(&store_client()?, out, *args).await,
        Command::Fork(args) => vm::fork(&client()?, out, *args).await.map(success),
        Command::Pool(command) => pool::run(&store_client()?, out, command).await,
        Command::Exec(args) => exec::run(&client()?, out, args).await,
        Command::Cp { source, target } => copy::run(&client()?, out, &source, &target).await,
        Command::Image(command) => image::run(&store_client()?, out, command).await,
        Command::Wait { vm } => vm::wait(&client()?, out, &vm).await.map(success),
        Command::Update(args) => vm::update(&client()?, out, args).await.map(success),
        Command::Stop { vms } => remove_each(&client()?, out, "vms", vms, false).await,
        Command::Snapshot(command) => snapshot::run(&store_client()?, out, command).await,
        Command::Store(command) => store::run(&store_client()?, out, command).await,
        Command::Key(Key::Generate { file }) => key::generate(out, &file).map(success),
        Command::Key(Key::Change { new }) => key::change(&store_client()?, out, new).await,
        Command::Service(command) => service::run(&store_client()?, out, command).await,
        Command::Serve(_) if has_store_flags => Err(anyhow!(
            "`mvm serve` takes none of --store, --key and --no-compression, since each call names \
             its own\nPut the defaults for calls that do not in {}",
            Home::from_env()?.config_file().display()
        )),
        Command::Serve(args) => serve::serve(&client()?, args).await,
        Command::Health => serve::health(&client()?, out).await,
        Command::Shutdown { keep_vms } => {
            serve::shutdown(&client()?, out, keep_vms).await.map(success)
        }
        Command::Ps => vm::list(&client()?, out).await.map(success),
        Command::Inspect { vm } => vm::inspect(&client()?, out, &vm).await.map(success),
        Command::Pause { vm } => vm::control(&client()?, out, &vm, "pause").await.map(success),
        Command::Resume { vm } => vm::control(&client()?, out, &vm, "resume").await.map(success),
        Command::Logs { follow, vm } => {
            console::logs(&client()?, out, &vm, follow).await.map(success)
        }
        Command::Console(args) => console::run(&client()?, out, args).await.map(success),
    }
}

fn success((): ()) -> ExitCode {
    ExitCode::SUCCESS
}

fn or_env<T, E: std::fmt::Display>(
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

/// An empty variable counts as unset.
pub fn from_env<T, E: std::fmt::Display>(
    name: &str,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Result<Option<T>> {
    let Some(value) = env::var_os(name).filter(|value| !value.is_empty()) else { return Ok(None) };
    let value = value.into_string().map_err(|_| anyhow!("{name} is not UTF-8"))?;
    parse(value.trim()).map(Some).map_err(|problem| anyhow!("{name}: {problem}"))
}

/// One name that fails does not spare the others.
async fn remove_each(
    client: &Client,
    out: Output,
    kind: &str,
    names: Vec<mvm_store::Name>,
    force: bool,
) -> Result<ExitCode> {
    let mut removed: Vec<mvm_service::types::Removed> = Vec::new();
    for name in &names {
        match client
            .delete(&format!("/{kind}/{name}{}", if force { "?force=true" } else { "" }))
            .await
        {
            Ok(one) => removed.push(one),
            Err(error) => output::complain(&error),
        }
    }
    let shown = out
        .show(&removed, |removed| output::table(removed.iter().map(|one| [one.name.to_string()])));
    verdict(shown, removed.len() == names.len())
}

/// A reader that leaves early must not turn a failure into a success.
fn verdict(shown: Result<()>, all_well: bool) -> Result<ExitCode> {
    if all_well { shown.map(success) } else { Ok(ExitCode::FAILURE) }
}

/// From this call on, the signals that end a command only complete the future, with the status
/// that a shell would report. That gives the command the chance to clean up.
fn interruption() -> Result<impl Future<Output = ExitCode>> {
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

fn millis(duration: std::time::Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}
