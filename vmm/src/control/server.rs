//! The `mvm-vmm` program.

use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use mvm_wire::{Channel, ExitRecord, Fd};
use parking_lot::Mutex;

use super::{Order, Request, Shell, Source, Start, VERSION, VmFiles};
use crate::boot::BootFiles;
use crate::capture::Captures;
use crate::devices::{Backends, Console, Forward};
use crate::disk::Disk;
use crate::error::{Context, Result};
use crate::machine::{Blank, Host, Machine};
use crate::memory::LazyMapper;
use crate::{CaptureOrder, LazyMemory, Links, MachineState};

/// Freeing the last fork's layers takes a core, which this one's children need first.
const FREEING_DELAY: Duration = Duration::from_millis(20);

struct Server {
    machine: Machine,
    lazy: Option<LazyMemory>,
    captures: Captures,
    /// With the listeners, for a VM that takes this one's place.
    links: Mutex<(Links, Vec<Fd>)>,
}

/// Builds the machine that standard input orders, and runs it to its end.
pub fn serve() -> ExitCode {
    mvm_wire::abort_on_panic();
    run().unwrap_or_else(|error| {
        eprintln!("mvm-vmm: {error}");
        ExitCode::FAILURE
    })
}

fn run() -> Result<ExitCode> {
    let stdin = io::stdin().as_fd().try_clone_to_owned().context("use standard input")?;
    let setup = Channel::new(stdin.into(), VERSION);
    let (Shell { config, cpu }, files): (_, VmFiles) = setup.receive().inspect_err(|_| {
        eprintln!("mvm-vmm is started by `mvm serve`, and has no use by itself");
    })?;
    let blank = Blank::new(config, cpu).inspect_err(|error| drop(setup.refuse(error)))?;
    let (console, listener) = (Console::new(owned(files.console)?)?, owned(files.control)?);
    let (exits, exit) = mpsc::channel();
    let server = build(&setup, blank, console, exits.clone());
    let server = Arc::new(server.inspect_err(|error| drop(setup.refuse(error)))?);
    let Start { paused } = setup.receive()?;
    if !paused {
        server.machine.vcpus.resume();
    }
    // The VM is on record by now, so it goes on even if its service has just died.
    let _ = setup.reply(&());
    let devices = server.machine.devices.clone();
    spawn("control", move || server.accept(listener, &exits))?;

    let record = exit.recv().unwrap_or_else(|_| ExitRecord::failure("the VMM lost its threads"));
    if record.status.is_some() {
        devices.flush();
    }
    record.append_to(&files.exit).context("record why the VM ended")?;
    Ok(record.code().into())
}

fn build(
    setup: &Channel,
    blank: Blank,
    console: Console,
    exits: Sender<ExitRecord>,
) -> Result<Server> {
    let mut mapper = LazyMapper::prepared();
    setup.reply(&())?;
    let Order { source, disks, links } = setup.receive()?;
    if let Source::Restore { memory, .. } = &source {
        blank.ram().restore(memory.clone(), &mut mapper)?;
    }
    let disks = disks.into_iter().map(|disk| Disk::open(disk, &mut mapper));
    let backends = Backends { console, disks: disks.collect::<Result<_>>()?, links: links.clone() };
    let (host, lazy) = (Host { backends, exits }, mapper.finish()?);
    setup.reply(&lazy)?;
    let machine = match source {
        Source::Boot { kernel, initrd, cmdline, has_agent } => {
            let (kernel, initrd) = (owned(kernel)?, initrd.map(owned).transpose()?);
            blank.boot(BootFiles { kernel, initrd, cmdline }, has_agent, host)?
        }
        Source::Restore { state, .. } => blank.restore(MachineState::decode(&state)?, host)?,
    };
    Ok(Server {
        machine,
        lazy,
        captures: Captures::default(),
        links: Mutex::new((links, Vec::new())),
    })
}

impl Server {
    /// Each request gets a thread, so that a long capture holds no other up.
    fn accept(self: Arc<Self>, listener: UnixListener, exits: &Sender<ExitRecord>) {
        let failure = mvm_wire::accept_all(listener, move |stream| {
            let channel = Channel::new(stream, VERSION);
            // If the caller has gone, there is no one to tell.
            let _ = self.answer(&channel).or_else(|error| channel.refuse(&error));
        });
        let _ =
            exits.send(ExitRecord::failure(format!("the VMM's control socket failed: {failure}")));
    }

    fn answer(&self, channel: &Channel) -> Result<()> {
        let Machine { vcpus, devices, console, .. } = &self.machine;
        let replied = match channel.receive()? {
            Request::Activity => channel.reply(&vcpus.activity()),
            Request::Pause => channel.reply(&vcpus.pause()?),
            Request::Resume => channel.reply(&vcpus.resume()),
            Request::ConsoleInput(bytes) => channel.reply(&devices.console_input(&bytes)),
            Request::ConsoleBell => channel.reply(&console.bell()),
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
            Request::Capture(order) => return self.capture(channel, order),
            Request::Fork(overlays) => {
                let (forked, _outdated) = self.captures.fork(&self.machine, overlays)?;
                let replied = channel.reply(&forked);
                thread::sleep(FREEING_DELAY);
                replied
            }
        };
        Ok(replied?)
    }

    fn capture(&self, channel: &Channel, order: CaptureOrder) -> Result<()> {
        let (captured, reading) = self.captures.snapshot(&self.machine, order)?;
        let replied = channel.reply(&captured);
        // The holder ends when its stream has no reader left.
        drop(captured);
        if replied.is_ok()
            && let Ok(label) = channel.receive()
        {
            channel.reply(&self.captures.keep(label, &reading))?;
            let _ = channel.stream().read(&mut [0]);
        }
        Ok(())
    }
}

fn owned<T: From<OwnedFd>>(fd: Fd) -> Result<T> {
    fd.into_owned().context("copy a descriptor")
}

fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
    thread::Builder::new().name(name.to_owned()).spawn(body).map(drop).context("start a thread")
}
