//! The commands that concern the service's process.

use std::env;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use mvm_service::types::{Health, ServerInfo, Shutdown};
use mvm_service::{Config, Error, Home, Options, Remote};
use mvm_store::KeySource;
use mvm_wire::Process;
use tokio::time::{Instant, sleep};

use crate::args::{LogFormat, Server};
use crate::client::Client;
use crate::daemon;
use crate::output::{self, Output};

const EXIT_TIMEOUT: Duration = Duration::from_secs(30);

pub async fn serve(client: &Client, args: Server) -> Result<ExitCode> {
    let Server { listen, token_file, tls_cert, tls_key, drain_timeout, logging } = args;
    check_key_variable(&client.home)?;
    logging.start();
    let remote = listen.zip(token_file).map(|(address, token_file)| Remote {
        address,
        token_file,
        tls: tls_cert.zip(tls_key),
    });
    let is_on_demand = env::var_os(daemon::ON_DEMAND).is_some();
    let handler_environment = logging.environment();
    let options = Options { remote, drain_timeout, is_on_demand, handler_environment };
    match serve_in_turn(client, options).await {
        Err(error) if matches!(logging.log_format, LogFormat::Json) => {
            tracing::error!("{error}");
            Ok(ExitCode::FAILURE)
        }
        other => other.map(super::success),
    }
}

/// The service has no key of its own: a call that names none gets that of `config.toml`. So with
/// only `MVM_KEY` set, the operator would expect encryption, and such calls would get none.
fn check_key_variable(home: &Home) -> Result<()> {
    let has_key =
        super::from_env("MVM_KEY", str::parse::<KeySource>)?.is_some_and(|it| it.is_some());
    // A mistake in the file fails every call, so none is stored without a key then.
    ensure!(
        !has_key || !Config::load(home).is_ok_and(|config| config.key == KeySource::None),
        "`mvm serve` does not use MVM_KEY, so API calls that name no key would not be encrypted\n\
         Set `key` in {}, or unset MVM_KEY for this command",
        home.config_file().display()
    );
    Ok(())
}

/// A service that was started on demand gives way to any other, and to one that is asked for.
async fn serve_in_turn(client: &Client, options: Options) -> Result<()> {
    let mut deadline = Instant::now() + EXIT_TIMEOUT;
    loop {
        let refusal = match mvm_service::serve(client.home.clone(), options.clone()).await {
            Err(Error::AlreadyRunning(_)) if options.is_on_demand => return Ok(()),
            Err(refusal @ Error::AlreadyRunning(_)) => refusal,
            other => return Ok(other?),
        };
        match client.peek::<ServerInfo>("/v1/service").await {
            Ok(other) if other.on_demand => {
                tracing::info!(pid = other.pid, "replacing a service that was started on demand");
                stop(client, true).await?;
                deadline = Instant::now() + EXIT_TIMEOUT;
            }
            // The other is on its way in or out.
            Err(_) if Instant::now() < deadline => sleep(Duration::from_millis(20)).await,
            _ => return Err(refusal.into()),
        }
    }
}

pub async fn health(client: &Client, out: Output) -> Result<ExitCode> {
    let health: Health = client.peek("/health").await?;
    let problem = |name: &String| match name.as_str() {
        "draining" => "it is draining".to_owned(),
        "config" => format!("{} has a mistake", client.home.config_file().display()),
        "kvm" => "it cannot use KVM; see `mvm doctor`".to_owned(),
        "userfaultfd" => "it cannot use userfaultfd; see `mvm doctor`".to_owned(),
        "vmm" => "the program mvm-vmm is missing from the folder of its own program".to_owned(),
        "handler" => {
            format!("its page handler does not answer; see {}", client.home.log().display())
        }
        other => other.to_owned(),
    };
    let shown = out.show(&health, |health| if health.ok { "ok".to_owned() } else { String::new() });
    for name in &health.problems {
        output::complain(&format!("the service is not healthy: {}", problem(name)));
    }
    super::verdict(shown, health.ok)
}

pub async fn shutdown(client: &Client, out: Output, keep_vms: bool) -> Result<()> {
    stop(client, keep_vms).await?;
    out.show(&Shutdown { keep_vms }, |_| String::new())
}

/// Returns once the service is gone. If it had died, one is started to stop what it left.
pub async fn stop(client: &Client, keep_vms: bool) -> Result<()> {
    if !client.home.run().exists() {
        return Ok(());
    }
    let service: ServerInfo = client.post("/service/shutdown", &Shutdown { keep_vms }).await?;
    let patience = EXIT_TIMEOUT + Duration::from_millis(service.drain_timeout_ms);
    // Opening fails if it has gone already.
    let gone = Process::open(service.pid).map_or(true, |process| process.wait(patience));
    ensure!(
        gone,
        "the service (pid {}) has not ended; see {}",
        service.pid,
        client.home.log().display()
    );
    Ok(())
}
