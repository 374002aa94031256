//! The commands that list, show, change, fork and stop existing VMs.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use mvm_api::{DiskInfo, ErrorCode, ForkVm, Name, RateLimit, SecretInfo, UpdateVm, VmInfo};
use mvm_api::{VmState, VolumeMount};
use mvm_client::Client;
use mvm_wire::units::size;

use super::instance::show_clones;
use super::snapshot::describe_labels;
use super::{millis, remove_each};
use crate::args::{Fork, Ps, Update};
use crate::output::{self, Output};

/// Waits until the VM has ended. If the daemon exits meanwhile, the wait goes on with the next
/// daemon.
pub async fn wait_until_ended(client: &Client, name: &Name) -> mvm_client::Result<VmInfo> {
    loop {
        match client.wait_for_vm(name).await {
            Err(mvm_client::Error::ConnectionLost) => {}
            Err(error) if error.code() == Some(ErrorCode::ShuttingDown) => {}
            other => return other,
        }
    }
}

pub async fn wait(client: &Client, out: Output, name: &Name) -> Result<()> {
    out.show(&wait_until_ended(client, name).await?, |vm| {
        vm.exit_code.unwrap_or_default().to_string()
    })
}

pub async fn update(client: &Client, out: Output, args: Update) -> Result<()> {
    let Update { vm, ttl, balloon: balloon_bytes, limits, outbound } = args;
    let request = UpdateVm {
        ttl_ms: ttl.map(|it| it.0.map(millis)),
        limits: limits.into(),
        balloon_bytes,
        outbound: outbound.into(),
    };
    show_name(out, &client.update_vm(&vm, &request).await?)
}

pub async fn fork(client: &Client, out: Output, Fork { vm, count, instance }: Fork) -> Result<()> {
    let request = ForkVm { instance: instance.into_request()?, count };
    let children = client.fork_vm(&vm, &request).await?;
    show_clones(out, &children, count)
}

pub async fn list(client: &Client, out: Output, args: Ps) -> Result<()> {
    let row = |vm: &VmInfo| {
        [
            vm.name.to_string(),
            state(vm),
            pid(vm).unwrap_or("-".to_owned()),
            vm.cpus.to_string(),
            size(vm.memory_bytes),
            vm.forked_from
                .as_ref()
                .or(vm.origin.as_ref().map(|origin| &origin.snapshot))
                .or(vm.image.as_ref())
                .map_or("-".to_owned(), Name::to_string),
            ports(vm).unwrap_or("-".to_owned()),
            vm.exit_reason.clone().or(vm.stall_reason.clone()).unwrap_or_default(),
        ]
    };
    let header = ["NAME", "STATE", "PID", "CPUS", "MEMORY", "FROM", "PORTS", "REASON"];
    out.show(&client.list_matching_vms(&args.filters).await?, |vms| match args.quiet {
        true => output::table(vms.iter().map(|vm| [vm.name.to_string()])),
        false => output::table_with_header(header, vms.iter().map(row)),
    })
}

pub async fn inspect(client: &Client, out: Output, name: &Name) -> Result<()> {
    out.show(&client.get_vm(name).await?, |vm| {
        let (paging, outbound) = (vm.paging.as_ref(), vm.outbound.as_ref());
        output::fields([
            ("Name", Some(vm.name.to_string())),
            ("State", Some(state(vm))),
            ("Reason", vm.exit_reason.clone().or(vm.stall_reason.clone())),
            ("Exit code", vm.exit_code.map(|code| code.to_string())),
            ("VMM pid", pid(vm)),
            ("Created", Some(vm.created.clone())),
            ("vCPUs", Some(vm.cpus.to_string())),
            ("Memory", Some(size(vm.memory_bytes))),
            ("Disks", disks(&vm.disks)),
            ("Volumes", joined(vm.volumes.iter().map(volume))),
            (
                "Sleeps after",
                vm.sleep_after_ms.map(|ms| format!("{:?}", Duration::from_millis(ms))),
            ),
            ("Restart", vm.restart.map(|policy| format!("{policy}, {} so far", vm.restarts))),
            ("Balloon", vm.balloon_bytes.filter(|&bytes| bytes > 0).map(size)),
            ("Disk ops", rate(vm.limits.disk_ops, |count| count.to_string())),
            ("Disk bandwidth", rate(vm.limits.disk_bytes, size)),
            ("Net ops", rate(vm.limits.net_ops, |count| count.to_string())),
            ("Net bandwidth", rate(vm.limits.net_bytes, size)),
            ("Protections", Some(protections(&vm.protections))),
            ("Ports", ports(vm)),
            ("Outbound", outbound.map(|it| it.net.to_string())),
            ("Allowed", outbound.and_then(|it| joined(it.allow.iter().cloned()))),
            ("Denied", outbound.and_then(|it| joined(it.deny.iter().cloned()))),
            ("Secrets", outbound.and_then(|it| joined(it.secrets.iter().map(secret)))),
            ("Labels", Some(describe_labels(&vm.labels)).filter(|labels| !labels.is_empty())),
            ("Expires", vm.expires.clone()),
            ("Image", vm.image.as_ref().map(Name::to_string)),
            (
                "Snapshot",
                vm.origin.as_ref().map(|o| format!("{} ({:.12})", o.snapshot, o.snapshot_id)),
            ),
            ("Forked from", vm.forked_from.as_ref().map(Name::to_string)),
            ("Service", vm.service.as_ref().map(Name::to_string)),
            ("Handler pid", paging.and_then(|p| p.handler_pid).map(|pid| pid.to_string())),
            ("Faults", paging.map(|p| p.faults.to_string())),
            (
                "Fetched",
                paging
                    .map(|p| format!("{} in {} requests", size(p.fetched_bytes), p.store_requests)),
            ),
        ])
    })
}

pub async fn stop(client: &Client, out: Output, names: &[Name]) -> Result<ExitCode> {
    remove_each(out, names, async |name| client.stop_vm(name).await).await
}

pub fn show_name(out: Output, vm: &VmInfo) -> Result<()> {
    out.show(vm, |vm| vm.name.to_string())
}

fn state(vm: &VmInfo) -> String {
    let state = format!("{:?}", vm.state).to_lowercase();
    vm.health.map_or(state.clone(), |health| format!("{state} ({health})"))
}

fn pid(vm: &VmInfo) -> Option<String> {
    (vm.state != VmState::Asleep).then(|| vm.pid.to_string())
}

fn volume(VolumeMount { name, path, read_only }: &VolumeMount) -> String {
    format!("{name}:{}{}", path.display(), if *read_only { ":ro" } else { "" })
}

fn rate(limit: Option<Option<RateLimit>>, show: fn(u64) -> String) -> Option<String> {
    let RateLimit { per_second, burst } = limit??;
    let burst = burst.unwrap_or(per_second);
    Some(format!("{} a second, in bursts of {}", show(per_second.get()), show(burst.get())))
}

fn ports(vm: &VmInfo) -> Option<String> {
    joined(vm.ports.iter().map(ToString::to_string))
}

pub fn disks(disks: &[DiskInfo]) -> Option<String> {
    let describe =
        |disk: &DiskInfo| size(disk.size_bytes) + if disk.read_only { " read-only" } else { "" };
    joined(disks.iter().map(describe))
}

/// Lists the layers of a VMM's sandbox, or says `none`.
pub fn protections(all: &[impl ToString]) -> String {
    joined(all.iter().map(ToString::to_string)).unwrap_or("none".to_owned())
}

fn secret(SecretInfo { domain, header }: &SecretInfo) -> String {
    format!("{header} for {domain}")
}

/// Joins items with commas, or returns `None` if there are none.
fn joined(items: impl Iterator<Item = String>) -> Option<String> {
    items.reduce(|list, item| list + ", " + &item)
}
