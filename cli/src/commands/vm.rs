use std::fs::File;
use std::path::{self, Path};
use std::process::ExitCode;

use anyhow::{Result, bail};
use mvm_service::types::{Removed, RunVm, VmInfo, VmState};
use mvm_store::Name;

use super::console::{self, Until};
use super::{interruption, millis, success};
use crate::args::Run;
use crate::client::{Client, Refusal};
use crate::output::{self, Output};
use crate::units::size;

pub async fn run(client: &Client, out: Output, args: Run) -> Result<ExitCode> {
    let request = RunVm {
        name: args.name,
        kernel: path::absolute(args.kernel)?,
        initrd: args.initrd.map(path::absolute).transpose()?,
        cmdline: args.cmdline.unwrap_or_default(),
        memory_bytes: args.memory,
        cpus: args.cpus,
        ready_line: args.ready_line.map(|pattern| pattern.to_string()),
        ready_timeout_ms: args.ready_timeout.map(millis),
    };
    if args.detach {
        let vm = boot(client, &request).await?;
        return out.show(&vm, |vm| vm.name.to_string()).map(success);
    }

    // A VM in the foreground ends with its command, however that ends.
    let interrupted = interruption()?;
    let name = boot(client, &request).await?.name;
    let result = tokio::select! {
        result = watch(client, out, &name) => result,
        status = interrupted => Ok(status),
    };
    match client.delete::<Removed>(&format!("/vms/{name}")).await {
        Err(error) if !Refusal::is(&error, "not_found") => result.and(Err(error)),
        _ => result,
    }
}

/// Linux on a KVM without VT-x or SVM is silent for a minute before it fails. It is not refused,
/// because a kernel that was built for such a KVM does boot.
async fn boot(client: &Client, request: &RunVm) -> Result<VmInfo> {
    let is_linux = |path: &Path| {
        path.is_file() && File::open(path).is_ok_and(|file| mvm_linux::is_bzimage(&file))
    };
    if is_linux(&request.kernel) && !mvm_lab::kvm_boots_linux() {
        output::complain(&"warning: this host's KVM cannot boot stock Linux; use `mvm lab`");
    }
    client.post("/vms", request).await
}

async fn watch(client: &Client, out: Output, name: &Name) -> Result<ExitCode> {
    console::attach(client, out, name, 0, Until::VmEnds).await?;
    let vm = match get(client, name).await {
        Err(error) if Refusal::is(&error, "not_found") => bail!("the VM {name} was stopped"),
        other => other?,
    };
    out.show(&vm, |_| String::new())?;
    if let (VmState::Failed, Some(reason)) = (vm.state, &vm.exit_reason) {
        output::complain(&format!("the VM {name} failed: {reason}"));
    }
    Ok(vm.exit_code.unwrap_or(0).into())
}

pub async fn get(client: &Client, name: &Name) -> Result<VmInfo> {
    client.get(&format!("/vms/{name}")).await
}

pub async fn list(client: &Client, out: Output) -> Result<()> {
    let row = |vm: &VmInfo| {
        [
            vm.name.to_string(),
            state(vm),
            vm.pid.to_string(),
            vm.cpus.to_string(),
            size(vm.memory_bytes),
            vm.restored.as_ref().map_or("-".to_owned(), |paging| paging.snapshot.to_string()),
            vm.exit_reason.clone().or(vm.stall_reason.clone()).unwrap_or_default(),
        ]
    };
    let header = ["NAME", "STATE", "PID", "CPUS", "MEMORY", "SNAPSHOT", "REASON"];
    let vms: Vec<VmInfo> = client.get("/vms").await?;
    out.show(&vms, |vms| output::table_under(header, vms.iter().map(row)))
}

pub async fn inspect(client: &Client, out: Output, name: &Name) -> Result<()> {
    out.show(&get(client, name).await?, |vm| {
        let paging = vm.restored.as_ref();
        output::fields([
            ("Name", Some(vm.name.to_string())),
            ("State", Some(state(vm))),
            ("Reason", vm.exit_reason.clone().or(vm.stall_reason.clone())),
            ("Exit code", vm.exit_code.map(|code| code.to_string())),
            ("VMM pid", Some(vm.pid.to_string())),
            ("Created", Some(vm.created.clone())),
            ("vCPUs", Some(vm.cpus.to_string())),
            ("Memory", Some(size(vm.memory_bytes))),
            ("Snapshot", paging.map(|p| format!("{} ({:.12})", p.snapshot, p.snapshot_id))),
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

pub async fn control(client: &Client, out: Output, name: &Name, action: &str) -> Result<()> {
    let vm: VmInfo = client.post(&format!("/vms/{name}/{action}"), &()).await?;
    out.show(&vm, |vm| vm.name.to_string())
}

fn state(vm: &VmInfo) -> String {
    format!("{:?}", vm.state).to_lowercase()
}
