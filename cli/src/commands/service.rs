use std::env;
use std::time::Duration;

use anyhow::{Result, ensure};
use mvm_service::types::{ServiceInfo, Shutdown};
use mvm_service::{Error, Home};
use mvm_wire::Process;

use crate::client::Client;
use crate::daemon;
use crate::output::Output;

const EXIT_TIMEOUT: Duration = Duration::from_secs(30);

pub async fn serve() -> Result<()> {
    crate::log_to_stderr();
    match mvm_service::serve(Home::from_env()?).await {
        Err(Error::AlreadyRunning(_)) if env::var_os(daemon::ON_DEMAND).is_some() => Ok(()),
        other => Ok(other?),
    }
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
    let service: ServiceInfo = client.post("/service/shutdown", &Shutdown { keep_vms }).await?;
    // Opening fails if it has gone already.
    let gone = Process::open(service.pid).map_or(true, |process| process.wait(EXIT_TIMEOUT));
    ensure!(
        gone,
        "the service (pid {}) has not ended; see {}",
        service.pid,
        client.home.log().display()
    );
    Ok(())
}
