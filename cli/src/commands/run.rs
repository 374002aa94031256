//! `mvm run`: boots a VM. Without `--detach`, it stays attached, and stops the VM at the end.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::path::{self, Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use mvm_api::{
    AddDisk, Attach, ErrorCode, FolderMount, Name, RestartPolicy, RunVm, VmInfo, VmState,
};
use mvm_client::Client;
use mvm_linux::Kernel;

use super::console::{self, Until};
use super::exec::{self, RemoteCommand};
use super::{image, success, termination_signal, vm};
use crate::args::{Run, VolumeFlag};
use crate::output::{self, Output};
use crate::remote;

pub async fn run(client: &Client, out: Output, args: Run) -> Result<ExitCode> {
    let (detach, tty) =
        (args.detach, args.tty || io::stdin().is_terminal() && io::stdout().is_terminal());
    let request = request(client, args).await?;
    let started = match client.run_vm(&request).await? {
        vm if detach => return out.show(&vm, |vm| vm.name.to_string()).map(success),
        vm => vm,
    };

    // Until its reply, the daemon removes the VM if this command goes away. From now on, this
    // command must stop the VM itself, unless a restore has replaced it under the same name.
    let interrupted = termination_signal()?;
    let result = if request.attach {
        run_command(client, out, &started.name, tty).await
    } else {
        tokio::select! {
            result = watch_console(client, out, &started) => result,
            status = interrupted => Ok(status),
        }
    };
    match client.get_vm(&started.name).await {
        Ok(VmInfo { state: VmState::Asleep, name, .. }) => {
            bail!("the VM {name} was put to sleep; wake it, or remove it with `mvm stop {name}`")
        }
        Ok(vm) if vm.pid != started.pid => return result,
        _ => {}
    }
    match client.stop_vm(&started.name).await {
        Err(error) if error.code() != Some(ErrorCode::NotFound) => result.and(Err(error.into())),
        _ => result,
    }
}

/// Builds the boot request from the flags, and imports the images that the request needs.
async fn request(client: &Client, args: Run) -> Result<RunVm> {
    let (instance, machine) = (args.instance.into_request()?, args.machine);
    let outlives_this = instance.sleep_after_ms.is_some()
        || instance.restart.is_some_and(|policy| policy != RestartPolicy::No);
    ensure!(args.detach || !outlives_this, "--sleep-after and --restart need -d");
    let kernel =
        if remote::is_set() { machine.kernel } else { Some(local_kernel(machine.kernel)?) };
    let image = match &args.image {
        Some(text) => Some(image::resolve(client, text).await?),
        None => None,
    };
    let mut disks = Vec::new();
    for disk in machine.disks {
        let image = image::resolve_disk(client, &disk.source).await?;
        disks.push(AddDisk { image, mount: disk.mount, read_only: disk.read_only });
    }
    let (mut volumes, mut folders) = (Vec::new(), Vec::new());
    for flag in machine.volume_mounts {
        match flag {
            VolumeFlag::Volume(volume) => volumes.push(volume),
            VolumeFlag::Folder { source, path } => {
                remote::refuse_file(&source, "use a volume and `mvm cp`")?;
                folders.push(FolderMount { source: path::absolute(source)?, path });
            }
        }
    }
    Ok(RunVm {
        volumes,
        folders,
        instance,
        attach: image.is_some() && !args.detach,
        image,
        kernel,
        boot_protocol: machine.boot_protocol,
        initrd: machine.initrd.map(path::absolute).transpose()?,
        cmdline: machine.cmdline.unwrap_or_default(),
        memory_bytes: machine.memory,
        cpus: machine.cpus,
        cpu_template: machine.cpu_template,
        balloon: Some(!machine.no_balloon),
        limits: args.limits.into(),
        disk_bytes: machine.disk_size,
        disks,
        entrypoint: args
            .entrypoint
            .map(|program| Vec::from_iter((!program.is_empty()).then_some(program))),
        process: args.process.into_request(args.command),
        ready_line: args.ready_line.map(|pattern| pattern.to_string()),
        ready_port: args.ready_port,
        ready_cmd: args.ready_cmd,
    })
}

/// The kernel for a daemon on this machine. The default depends on this command's environment, and
/// not on the daemon's.
fn local_kernel(flag: Option<PathBuf>) -> Result<PathBuf> {
    let kernel = path::absolute(flag.map_or_else(|| Kernel::find().map(|it| it.image), Ok)?)?;
    warn_if_it_cannot_boot(&kernel);
    Ok(kernel)
}

/// Warns before booting Linux on a KVM without VT-x or SVM, where it would be silent for a minute
/// and then fail. It is only a warning, because a kernel built for such a KVM does boot.
fn warn_if_it_cannot_boot(kernel: &Path) {
    let is_linux =
        kernel.is_file() && File::open(kernel).is_ok_and(|file| mvm_linux::is_bzimage(&file));
    if is_linux && !mvm_lab::kvm_boots_linux() {
        output::warn("this host's KVM cannot boot stock Linux; use `mvm lab`");
    }
}

/// Runs the command of a VM that booted an image, and returns the command's exit status.
async fn run_command(client: &Client, out: Output, name: &Name, tty: bool) -> Result<ExitCode> {
    let request = Attach { terminal: tty.then(exec::terminal) };
    let stream = client.attach_to_vm(name, &request).await?;
    let command = RemoteCommand { vm: name, forwards_input: true, tty };
    let status = command.run(client, stream, move |next| exec::print_output(out, next)).await?;
    // The VM goes on until it has delivered what the command sent over the network.
    tokio::select! {
        vm = vm::wait_until_ended(client, name) => out.show(&vm?, |_| String::new())?,
        _ = termination_signal()? => {}
    }
    Ok(status.into())
}

/// Attaches to the console of a VM without an image, and returns the VM's exit code.
async fn watch_console(client: &Client, out: Output, started: &VmInfo) -> Result<ExitCode> {
    let name = &started.name;
    console::attach(client, out, name, 0, Until::VmEnds).await?;
    let vm = match client.get_vm(name).await {
        Err(error) if error.code() == Some(ErrorCode::NotFound) => {
            bail!("the VM {name} was stopped")
        }
        Ok(vm) if vm.pid != started.pid => bail!("the VM {name} was replaced"),
        other => other?,
    };
    out.show(&vm, |_| String::new())?;
    if let (VmState::Failed, Some(reason)) = (vm.state, &vm.exit_reason) {
        output::print_error(&format!("the VM {name} failed: {reason}"));
    }
    Ok(vm.exit_code.unwrap_or(0).into())
}
