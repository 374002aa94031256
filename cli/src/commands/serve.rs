//! The commands that run, check and stop the daemon: `mvm serve`, `mvm health` and `mvm shutdown`.

use std::env;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use mvm_api::Shutdown;
use mvm_daemon::{Config, Error, Home, Options, Remote};
use mvm_store::KeySource;
use mvm_wire::Process;
use tokio::time::{Instant, sleep};

use crate::args::{LogFormat, ServeDaemon};
use crate::output::{self, Output};
use crate::store_choice::StoreChoice;
use crate::{daemon, remote};

/// How long a daemon may take to exit, on top of its drain timeout.
const EXIT_TIMEOUT: Duration = Duration::from_secs(30);

pub async fn serve(home: &Home, args: ServeDaemon) -> Result<ExitCode> {
    let ServeDaemon { listen, token_file, tls_cert, tls_key, drain_timeout, logging } = args;
    check_key_variable(home)?;
    logging.start();
    let remote = listen.zip(token_file).map(|(address, token_file)| Remote {
        address,
        token_file,
        tls: tls_cert.zip(tls_key),
    });
    let is_on_demand = env::var_os(daemon::ON_DEMAND).is_some();
    let handler_environment = logging.environment();
    let options = Options { remote, drain_timeout, is_on_demand, handler_environment };
    match serve_or_take_over(home, options).await {
        Err(error) if matches!(logging.log_format, LogFormat::Json) => {
            tracing::error!("{error}");
            Ok(ExitCode::FAILURE)
        }
        other => other.map(super::success),
    }
}

/// Refuses to serve if `MVM_KEY` is set and `config.toml` has no key. The daemon ignores that
/// variable, so calls that name no key would go unencrypted while the operator expects encryption.
fn check_key_variable(home: &Home) -> Result<()> {
    let has_key =
        super::from_env("MVM_KEY", str::parse::<KeySource>)?.is_some_and(|it| it.is_some());
    // If `config.toml` cannot be read, every call fails, so nothing is stored unencrypted either.
    ensure!(
        !has_key || !Config::load(home).is_ok_and(|config| config.key == KeySource::None),
        "`mvm serve` does not use MVM_KEY, so API calls that name no key would not be encrypted\n\
         Set `key` in {}, or unset MVM_KEY for this command",
        home.config_file().display()
    );
    Ok(())
}

/// Runs the daemon. If another daemon holds the home, an on-demand daemon exits quietly. A daemon
/// that the user started takes over from an on-demand one, whose VMs keep running.
async fn serve_or_take_over(home: &Home, options: Options) -> Result<()> {
    let mut deadline = Instant::now() + EXIT_TIMEOUT;
    loop {
        let refusal = match mvm_daemon::serve(home.clone(), options.clone()).await {
            Err(Error::AlreadyRunning(_)) if options.is_on_demand => return Ok(()),
            Err(refusal @ Error::AlreadyRunning(_)) => refusal,
            other => return Ok(other?),
        };
        match daemon::probe(home, async |client| client.get_server().await).await {
            Ok(other) if other.on_demand => {
                tracing::info!(pid = other.pid, "replacing a daemon that was started on demand");
                stop(home, &StoreChoice::default(), &Shutdown { keep_vms: true, discard: false })
                    .await?;
                deadline = Instant::now() + EXIT_TIMEOUT;
            }
            // The daemon that holds the lock is still starting, or already exiting.
            Err(_) if Instant::now() < deadline => sleep(Duration::from_millis(20)).await,
            _ => return Err(refusal.into()),
        }
    }
}

pub async fn health(home: &Home, out: Output) -> Result<ExitCode> {
    let call = async |client: &mvm_client::Client| client.get_health().await;
    let health = match remote::client(&StoreChoice::default())? {
        Some(client) => daemon::probe_client(&client, call).await?,
        None => daemon::probe(home, call).await?,
    };
    let problem = |name: &String| match name.as_str() {
        "config" if remote::is_set() => "its config.toml has a mistake".to_owned(),
        "handler" if remote::is_set() => "its page handler does not answer".to_owned(),
        "draining" => "it is draining".to_owned(),
        "config" => format!("{} has a mistake", home.config_file().display()),
        "kvm" => "it cannot use KVM; see `mvm doctor`".to_owned(),
        "userfaultfd" => "it cannot use userfaultfd; see `mvm doctor`".to_owned(),
        "vmm" => "the program mvm-vmm is missing from the folder of its own program".to_owned(),
        "handler" => {
            format!("its page handler does not answer; see {}", home.log().display())
        }
        other => other.to_owned(),
    };
    let shown = out.show(&health, |health| if health.ok { "ok".to_owned() } else { String::new() });
    for name in &health.problems {
        output::print_error(&format!("the daemon is not healthy: {}", problem(name)));
    }
    super::exit_status(shown, health.ok)
}

pub async fn shutdown(
    home: &Home,
    out: Output,
    store: &StoreChoice,
    request: &Shutdown,
) -> Result<()> {
    stop(home, store, request).await?;
    out.show(request, |_| String::new())
}

/// Shuts the daemon down, and returns once its process has exited. If the daemon had crashed, a new
/// one is started first, to see to what the old one left running.
pub async fn stop(home: &Home, store: &StoreChoice, request: &Shutdown) -> Result<()> {
    if !home.run().exists() {
        return Ok(());
    }
    let info = daemon::client(home, store).shut_down(request).await?;
    let timeout = EXIT_TIMEOUT + Duration::from_millis(info.drain_timeout_ms);
    // Opening the process fails if it has exited already.
    let gone = Process::open(info.pid).map_or(true, |process| process.wait(timeout));
    ensure!(gone, "the daemon (pid {}) has not ended; see {}", info.pid, home.log().display());
    Ok(())
}
