//! The commands that put VMs to sleep and wake them, end their commands, start them again and remove
//! them.

use std::path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use mvm_api::{KillVm, Name, RemoveVm, RestartVm, StartVm};
use mvm_client::Client;

use super::{for_each, millis, remove_each};
use crate::args::{Kill, Restart, Start};
use crate::output::Output;

/// How long `kill --graceful` waits, as `docker stop` does.
const GRACE: Duration = Duration::from_secs(10);

pub async fn kill(client: &Client, out: Output, args: Kill) -> Result<ExitCode> {
    let Kill { vms, signal, graceful, timeout } = args;
    let request = KillVm { signal, timeout_ms: timeout.or(graceful.then_some(GRACE)).map(millis) };
    for_each(out, &vms, async |vm| client.kill_vm(vm, &request).await).await
}

pub async fn start(client: &Client, out: Output, Start { vms, kernel }: Start) -> Result<ExitCode> {
    let request = StartVm { kernel: kernel.map(path::absolute).transpose()? };
    for_each(out, &vms, async |vm| client.start_vm(vm, &request).await).await
}

pub async fn restart(client: &Client, out: Output, args: Restart) -> Result<ExitCode> {
    let Restart { start: Start { vms, kernel }, signal, timeout } = args;
    let kernel = kernel.map(path::absolute).transpose()?;
    let request = RestartVm { signal, timeout_ms: timeout.map(millis), kernel };
    for_each(out, &vms, async |vm| client.restart_vm(vm, &request).await).await
}

pub async fn remove(client: &Client, out: Output, vms: &[Name], force: bool) -> Result<ExitCode> {
    remove_each(out, vms, async |vm| client.remove_vm(vm, &RemoveVm { force }).await).await
}

pub async fn sleep(client: &Client, out: Output, vms: &[Name]) -> Result<ExitCode> {
    for_each(out, vms, async |vm| client.sleep_vm(vm).await).await
}

pub async fn wake(client: &Client, out: Output, vms: &[Name]) -> Result<ExitCode> {
    for_each(out, vms, async |vm| client.wake_vm(vm).await).await
}
