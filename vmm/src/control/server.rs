//! The `mvm-vmm` program: it reads the setup messages, builds the machine, and then answers
//! requests on the control socket until the machine ends.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;
use std::{env, process, thread};

use mvm_wire::{Channel, ExitRecord, Fd, frame};
use parking_lot::{Mutex, RwLock};

use super::{LoadRequest, MachineShape, Readiness, Request, Source, Start, Status, VmFiles};
use super::{NO_SECCOMP, REVISION, TRY_CONFINEMENT, VERSION};
use crate::boot::BootFiles;
use crate::capture::CaptureState;
use crate::confine::{ParkedThread, ThreadRole, confine, confine_without_seccomp, without_admin};
use crate::devices::{Backends, Console, Forward};
use crate::disk::{Disk, Drive};
use crate::error::{Context, Error, Result};
use crate::machine::{HostResources, Machine, MachineThreads, PreparedMachine};
use crate::memory::LazyMapper;
use crate::{CaptureRequest, LazyMemory, Links, MachineState, Overlay, Protection};

/// How long a fork waits before it frees the previous fork's layers. Freeing takes a core, which
/// the new children need first.
const FREEING_DELAY: Duration = Duration::from_millis(20);
/// How long the end of the process waits for replies that are due.
const LAST_REPLIES: Duration = Duration::from_secs(1);

/// A running machine, with what the requests on its control socket need.
struct Server {
    machine: Machine,
    /// Kept for a new page handler, if the first one dies.
    lazy: Option<LazyMemory>,
    captures: CaptureState,
    /// The machine's links and forwarded listeners, kept for a VM that replaces this one.
    links: Mutex<(Links, Vec<Fd>)>,
    /// Read-locked by each request that may make the guest end, until its reply is sent. The
    /// process takes the write lock before it exits, so those callers see their success.
    replying: RwLock<()>,
}

/// What a VMM builds from the `MachineShape`, before it is told what to run.
struct Prepared {
    machine: PreparedMachine,
    mapper: LazyMapper,
    threads: MachineThreads,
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
    let (console, listener) = (Console::new(owned(files.console)?)?, owned(files.control)?);
    setup.reply(&Readiness { protections, has_userfaultfd: prepared.mapper.is_open() })?;

    let (exits, exit) = mpsc::channel();
    let server = Arc::new(
        build(&setup, prepared, console, exits.clone(), files.exit.clone()).inspect_err(refuse)?,
    );
    let Start { paused, is_tied } = setup.receive()?;
    if is_tied {
        let exits = exits.clone();
        ParkedThread::new(ThreadRole::Device, "tie")?.run(move || {
            let _ = io::stdin().read(&mut [0]);
            let _ = exits.send(ExitRecord::failure("the program that started it has ended"));
        });
    }
    if !paused {
        server.machine.vcpus.resume();
    }
    // The daemon has recorded the VM by now, so the VM runs on even if the daemon has just died.
    let _ = setup.reply(&());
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
    let MachineShape { config, cpu, is_confined } = shape;
    let machine =
        without_admin(|| PreparedMachine::new(config, cpu)).context("lower a capability")??;
    let mapper = LazyMapper::prepared();
    let protections = match (is_confined, has_seccomp) {
        (true, true) => confine()?,
        (true, false) => confine_without_seccomp(),
        (false, _) => Vec::new(),
    };
    Ok((Prepared { machine, mapper, threads: MachineThreads::new(config)? }, protections))
}

/// Reads the `LoadRequest`, maps the bases, answers, and boots or restores the machine.
fn build(
    setup: &Channel,
    Prepared { machine, mut mapper, threads }: Prepared,
    console: Console,
    exits: Sender<ExitRecord>,
    exit_file: Fd,
) -> Result<Server> {
    let LoadRequest { source, disks, drives, links } = setup.receive()?;
    if let Source::Restore { memory, .. } = &source {
        machine.ram().restore(memory.clone(), &mut mapper, move |cause| {
            // The main thread cannot be asked to do this, since it may be waiting for the page.
            let record = ExitRecord::failure(format!("cannot load its memory: {cause}"));
            let _ = record.append_to(&exit_file);
            process::exit(record.code().into())
        })?;
    }
    let disks = disks.into_iter().map(|disk| Disk::open(disk, &mut mapper));
    let drives =
        drives.into_iter().map(Drive::new).collect::<io::Result<_>>().context("open a drive")?;
    let backends =
        Backends { console, disks: disks.collect::<Result<_>>()?, drives, links: links.clone() };
    let (host, lazy) = (HostResources { backends, exits, threads }, mapper.finish()?);
    setup.reply(&lazy)?;
    let machine = match source {
        Source::Boot { kernel, initrd, cmdline, protocol, device_config } => {
            let (kernel, initrd) = (owned(kernel)?, initrd.map(owned).transpose()?);
            machine.boot(BootFiles { kernel, initrd, cmdline, protocol }, device_config, host)?
        }
        Source::Restore { state, .. } => machine.restore(MachineState::decode(&state)?, host)?,
    };
    Ok(Server {
        machine,
        lazy,
        captures: CaptureState::default(),
        links: Mutex::new((links, Vec::new())),
        replying: RwLock::default(),
    })
}

impl Server {
    /// Serves the control socket. Each request gets a thread, so that a long capture holds up no
    /// other request.
    fn accept(self: Arc<Self>, listener: UnixListener, exits: &Sender<ExitRecord>) {
        let failure = mvm_wire::accept_all(listener, move |stream| {
            let channel = Channel::new(stream, VERSION);
            // If the caller has gone, there is no one to tell.
            let _ = self.answer(&channel).or_else(|error| channel.refuse(error.kind(), &error));
        });
        let _ =
            exits.send(ExitRecord::failure(format!("the VMM's control socket failed: {failure}")));
    }

    /// Reads one request from `channel`, and answers it.
    fn answer(&self, channel: &Channel) -> Result<()> {
        let Machine { vcpus, devices, console, .. } = &self.machine;
        let request = channel.receive()?;
        let moves_guest =
            matches!(request, Request::ConsoleInput(_) | Request::Resume | Request::Relink(_));
        let _replying = moves_guest.then(|| self.replying.read());
        let replied = match request {
            Request::Status => channel.reply(&Status {
                activity: vcpus.activity(),
                limits: devices.limits(),
                balloon: devices.balloon(),
                revision: REVISION,
            }),
            Request::SetLimits(limits) => channel.reply(&devices.set_limits(&limits)),
            Request::SetBalloon(pages) => channel.reply(&devices.set_balloon(pages)?),
            Request::TrimBootMemory { is_booting } => channel
                .reply(&self.machine.ram().trim_boot_memory(is_booting, || self.machine.freeze())?),
            Request::Usage => channel.reply(&devices.usage()),
            Request::SwapDrive(index, drive) => channel
                .reply(&devices.swap_drive(index, Drive::new(drive).context("open a drive")?)?),
            Request::CompleteConnect(connect_request, socket) => channel
                .reply(&devices.complete_connect(connect_request, socket.map(owned).transpose()?)),
            Request::Pause => channel.reply(&vcpus.pause()?),
            Request::Resume => channel.reply(&vcpus.resume()),
            Request::ConsoleInput(bytes) => channel.reply(&devices.console_input(&bytes)),
            Request::ConsoleNotifier => channel.reply(&console.notifier()),
            Request::LazyMemory => channel.reply(&self.lazy),
            Request::Connect { socket, port, greeting } => {
                channel.reply(&devices.connect(owned(socket)?, port, greeting.into_vec())?)
            }
            Request::Forward { listener, port, greeting } => {
                self.links.lock().1.push(listener.clone());
                let (listener, greeting) = (owned(listener)?, greeting.into_vec());
                channel.reply(&devices.forward(Forward { listener, port, greeting })?)
            }
            Request::Links => channel.reply(&self.links.lock().clone()),
            Request::Relink(links) => {
                devices.relink(links.clone())?;
                self.links.lock().0 = links;
                channel.reply(&vcpus.resume())
            }
            Request::ReplaceUplink(uplink) => {
                devices.replace_uplink(uplink.clone())?;
                self.links.lock().0.uplink = Some(uplink);
                channel.reply(&())
            }
            Request::SetHostAddresses(addresses) => {
                channel.reply(&devices.set_host_addresses(addresses))
            }
            Request::Capture(request) => return self.capture(channel, request),
            Request::Fork(overlays) => return self.fork(channel, overlays),
            Request::PrepareCapture => channel.reply(&self.captures.prepare(&self.machine)?),
        };
        Ok(replied?)
    }

    fn fork(&self, channel: &Channel, overlays: Vec<Overlay>) -> Result<()> {
        // If the caller has gone, there is no one to tell.
        let share = |forked| drop(channel.reply(&forked));
        let _cleanup = self.captures.fork(&self.machine, overlays, share)?;
        thread::sleep(FREEING_DELAY);
        Ok(())
    }

    /// Serves a capture, which lasts until the caller closes the connection.
    fn capture(&self, channel: &Channel, request: CaptureRequest) -> Result<()> {
        let (captured, active) = self.captures.snapshot(&self.machine, request)?;
        let replied = channel.reply(&captured);
        // This closes the VMM's copy of the page stream, so the holder process ends when the
        // caller's copy closes.
        drop(captured);
        if replied.is_ok()
            && let Ok(label) = channel.receive()
        {
            channel.reply(&self.captures.keep(label, &active))?;
            let _ = channel.stream().read(&mut [0]);
        }
        Ok(())
    }
}

fn owned<T: From<OwnedFd>>(fd: Fd) -> Result<T> {
    fd.into_owned().context("copy a descriptor")
}
