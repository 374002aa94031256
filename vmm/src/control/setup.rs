//! The `mvm-vmm` program: it reads the setup messages, builds the machine, and then has its control
//! socket served until the machine ends.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;
use std::{env, thread};

use mvm_wire::{Channel, ExitRecord, Fd, frame};

use super::prefault;
use super::server::{Server, owned};
use super::tie::{Tie, exit_at_once};
use super::{LoadRequest, LogFiles, MachineShape, Readiness, Source, Start, VmFiles};
use super::{NO_SECCOMP, TRY_CONFINEMENT, VERSION};
use crate::boot::BootFiles;
use crate::confine::{ParkedThread, ThreadRole, confine, confine_without_seccomp, without_admin};
use crate::devices::{Backends, Console};
use crate::disk::{Disk, Drive};
use crate::error::{Context, Error, Result};
use crate::machine::{HostResources, MachineThreads, PreparedMachine};
use crate::memory::LazyMapper;
use crate::{DeviceConfig, LazyMemory, Links, MachineState, Protection};

/// How long the end of the process waits for replies that are due.
const LAST_REPLIES: Duration = Duration::from_secs(1);

/// What a VMM builds from the `MachineShape`, before it is told what to run.
struct Prepared {
    machine: PreparedMachine,
    mapper: LazyMapper,
    threads: MachineThreads,
}

/// What a VMM has made of the `LoadRequest`, before it is told to start.
struct Loaded {
    machine: PreparedMachine,
    threads: MachineThreads,
    guest: Guest,
    disks: Vec<Disk>,
    drives: Vec<Drive>,
    lazy: Option<LazyMemory>,
    /// The log that the VM had before this VMM.
    inherited_console: Option<Console>,
}

/// What is left to put into a machine at its start.
enum Guest {
    Boot(BootFiles, Box<DeviceConfig>),
    /// The vCPUs have their registers already.
    Restore(Box<MachineState>),
}

/// The `main` of `mvm-vmm`. It builds the machine that standard input describes, and runs it to its
/// end.
pub fn serve() -> ExitCode {
    mvm_wire::abort_on_panic();
    let flag = env::args_os().nth(1).unwrap_or_default();
    let result = if flag == TRY_CONFINEMENT { try_confinement() } else { run(flag != NO_SECCOMP) };
    result.unwrap_or_else(|error| {
        eprintln!("mvm-vmm: {error}");
        ExitCode::FAILURE
    })
}

/// Applies the sandbox, and prints the layers that are in force.
fn try_confinement() -> Result<ExitCode> {
    let protections = frame::encode(VERSION, &confine()?)?;
    let mut output = io::stdout();
    output.write_all(&protections).and_then(|()| output.flush()).context("print")?;
    Ok(ExitCode::SUCCESS)
}

fn run(has_seccomp: bool) -> Result<ExitCode> {
    let stdin = io::stdin().as_fd().try_clone_to_owned().context("use standard input")?;
    let setup = Channel::new(stdin.into(), VERSION);
    let (shape, files): (MachineShape, VmFiles) = setup.receive().inspect_err(|_| {
        eprintln!("mvm-vmm is started by `mvm serve`, and has no use by itself");
    })?;
    let refuse = |error: &Error| drop(setup.refuse(error.kind(), error));
    let (prepared, protections) = prepare(shape, has_seccomp).inspect_err(refuse)?;
    let control = ParkedThread::new(ThreadRole::Control, "control").inspect_err(refuse)?;
    let console = Console::new(owned(files.console)?, files.console_index.map(owned).transpose()?)?;
    let listener = owned(files.control)?;
    let tie = Tie::new(setup.stream(), files.exit.clone()).inspect_err(refuse)?;
    setup.reply(&Readiness { protections, has_userfaultfd: prepared.mapper.is_open() })?;

    let loaded = load(&setup, prepared, files.exit.clone()).inspect_err(refuse)?;
    // This only saves time. If it fails, the guest faults on the pages itself.
    if let Err(error) = prefault::until_readable(&loaded.machine, setup.stream().as_fd()) {
        eprintln!("mvm-vmm: {error}");
    }
    let (exits, exit) = mpsc::channel();
    let Start { links, paused } = setup.receive().inspect_err(|_| {
        // The daemon of 0.1.0 sends another message here.
        drop(setup.refuse_without_kind(&"mvm has been upgraded, so restart its daemon"));
    })?;
    let server = Arc::new(loaded.build(console, links, exits.clone()).inspect_err(refuse)?);
    tie.set_built(exits.clone());
    if !paused {
        server.machine.vcpus.resume();
    }
    // A daemon that has just died may have recorded the VM. If it has not, the tie ends the VM.
    let _ = setup.reply(&());
    // The caller may be waiting for this core, and nothing that follows is as urgent.
    thread::yield_now();
    let accepting = server.clone();
    control.run(move || accepting.accept(listener, &exits));
    ThreadRole::Device.enter()?;

    let record = exit.recv().unwrap_or_else(|_| ExitRecord::failure("the VMM lost its threads"));
    if record.outcome.is_ok() {
        server.machine.devices.flush();
    }
    let _replied = server.replying.try_write_for(LAST_REPLIES);
    record.append_to(&files.exit).context("record why the VM ended")?;
    Ok(record.code().into())
}

/// Opens everything that has a path, and then applies the sandbox, after which no path can be
/// opened.
fn prepare(shape: MachineShape, has_seccomp: bool) -> Result<(Prepared, Vec<Protection>)> {
    let MachineShape { config, cpu, is_confined, options } = shape;
    let machine = without_admin(|| PreparedMachine::new(config, cpu, options))
        .context("lower a capability")??;
    let mapper = LazyMapper::prepared();
    let protections = match (is_confined, has_seccomp) {
        (true, true) => confine()?,
        (true, false) => confine_without_seccomp(),
        (false, _) => Vec::new(),
    };
    Ok((Prepared { machine, mapper, threads: MachineThreads::new(config)? }, protections))
}

/// Reads the `LoadRequest`, maps the bases, answers, and loads the vCPUs of a saved state.
fn load(setup: &Channel, prepared: Prepared, exit_file: Fd) -> Result<Loaded> {
    let Prepared { mut machine, mut mapper, threads } = prepared;
    let LoadRequest { source, disks, drives, fault_timeout, log } = setup.receive()?;
    let open_log = |LogFiles { log, index }| Console::new(owned(log)?, Some(owned(index)?));
    let inherited_console = log.map(open_log).transpose()?;
    if let Source::Restore { memory, .. } = &source {
        machine.ram().restore(memory.clone(), &mut mapper, fault_timeout, move |cause| {
            let record = ExitRecord::failure(format!("cannot load its memory: {cause}"));
            exit_at_once(&record, &exit_file)
        })?;
    } else if let Source::RestoreExternally { .. } = source {
        machine.ram().restore_externally(&mut mapper)?;
    }
    let disks = disks.into_iter().map(|disk| Disk::open(disk, &mut mapper));
    let disks = disks.collect::<Result<_>>()?;
    let drives =
        drives.into_iter().map(Drive::new).collect::<io::Result<_>>().context("open a drive")?;
    let lazy = mapper.finish()?;
    setup.reply(&lazy)?;
    let guest = match source {
        Source::Boot { kernel, initrd, cmdline, protocol, device_config } => {
            let (kernel, initrd) = (owned(kernel)?, initrd.map(owned).transpose()?);
            Guest::Boot(BootFiles { kernel, initrd, cmdline, protocol }, Box::new(device_config))
        }
        Source::Restore { state, .. } | Source::RestoreExternally { state } => {
            let state = Box::new(MachineState::decode(&state)?);
            machine.restore_vcpus(&state).map(|()| Guest::Restore(state))?
        }
    };
    Ok(Loaded { machine, threads, guest, disks, drives, lazy, inherited_console })
}

impl Loaded {
    /// Boots the machine, or finishes its restore. Its vCPUs do not run yet.
    fn build(self, console: Console, links: Links, exits: Sender<ExitRecord>) -> Result<Server> {
        let Self { machine, threads, guest, disks, drives, lazy, inherited_console } = self;
        let console = inherited_console.unwrap_or(console);
        let backends = Backends { console, disks, drives, links: links.clone() };
        let host = HostResources { backends, exits, threads };
        let machine = match guest {
            Guest::Boot(files, device_config) => machine.boot(files, *device_config, host)?,
            Guest::Restore(state) => machine.restore(*state, host)?,
        };
        Ok(Server::new(machine, lazy, links))
    }
}
