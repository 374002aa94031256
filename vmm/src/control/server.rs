//! The `mvm-vmm` program.

use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread;

use mvm_wire::{Channel, ExitRecord, Fd};

use super::{Captured, Order, Request, Source, Start, VERSION};
use crate::boot::BootFiles;
use crate::devices::{Backends, Console, Forward};
use crate::disk::Disk;
use crate::error::{Context, Result};
use crate::machine::{Host, Machine};
use crate::memory::{LazyMapper, Ram};
use crate::{LazyMemory, MachineState};

struct Server {
    machine: Machine,
    lazy: Option<LazyMemory>,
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
    let order: Order = setup.receive().inspect_err(|_| {
        eprintln!("mvm-vmm is started by `mvm serve`, and has no use by itself");
    })?;
    let (files, (exits, exit)) = (order.files.clone(), mpsc::channel());
    let server =
        Arc::new(build(&setup, order, exits.clone()).inspect_err(|e| drop(setup.refuse(e)))?);
    let listener = owned(files.control)?;
    let Start = setup.receive()?;
    server.machine.vcpus.resume();
    // The VM is on record by now, so it goes on even if its service has just died.
    let _ = setup.reply(&());
    let devices = server.machine.devices.clone();
    spawn("control", move || server.accept(&listener, &exits))?;

    let record = exit.recv().unwrap_or_else(|_| ExitRecord::failure("the VMM lost its threads"));
    if record.status.is_some() {
        devices.flush();
    }
    record.append_to(&files.exit).context("record why the VM ended")?;
    Ok(record.code().into())
}

fn build(setup: &Channel, order: Order, exits: Sender<ExitRecord>) -> Result<Server> {
    let Order { source, files, disks, mac, uplink, metadata } = order;
    // Maps the disks after whatever `mapper` has, and passes them all on to the page handler.
    let connect = |mut mapper: LazyMapper| -> Result<_> {
        let disks = disks.into_iter().map(|disk| Disk::open(disk, &mut mapper));
        let (disks, console) =
            (disks.collect::<Result<_>>()?, Console::new(owned(files.console)?)?);
        let lazy = mapper.finish()?;
        setup.reply(&lazy)?;
        Ok((Host { backends: Backends { console, disks, mac, uplink, metadata }, exits }, lazy))
    };
    let mut mapper = LazyMapper::default();
    match source {
        Source::Boot { config, cpu, kernel, initrd, cmdline, has_agent } => {
            let (kernel, initrd) = (owned(kernel)?, initrd.map(owned).transpose()?);
            let (files, (host, lazy)) = (BootFiles { kernel, initrd, cmdline }, connect(mapper)?);
            Ok(Server { machine: Machine::boot(config, cpu, files, has_agent, host)?, lazy })
        }
        Source::Restore { state, base, holes } => {
            let state = MachineState::decode(&state)?;
            let region = mapper.map(base, state.config.memory_bytes())?;
            let (ram, (host, lazy)) = (Ram::lazy(state.config, region, &holes)?, connect(mapper)?);
            Ok(Server { machine: Machine::restore(state, ram, host)?, lazy })
        }
    }
}

impl Server {
    /// Each request gets a thread, so that a long capture holds no other up.
    fn accept(self: Arc<Self>, listener: &UnixListener, exits: &Sender<ExitRecord>) {
        let failure = loop {
            let (channel, server) = match listener.accept() {
                Ok((stream, _)) => (Channel::new(stream, VERSION), self.clone()),
                Err(cause) => break cause,
            };
            // If the caller has gone, there is no one to tell.
            let answer = move || {
                let _ = server.answer(&channel).or_else(|error| channel.refuse(&error));
            };
            if let Err(error) = spawn("request", answer) {
                eprintln!("mvm-vmm: {error}");
            }
        };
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
                let (listener, greeting) = (owned(listener)?, greeting.into_vec());
                channel.reply(&devices.forward(Forward { listener, port, greeting })?)
            }
            Request::Capture => return self.capture(channel),
        };
        Ok(replied?)
    }

    fn capture(&self, channel: &Channel) -> Result<()> {
        let (still, ram) = (self.machine.freeze()?, self.machine.ram());
        let (state, disks) = (still.save()?.encode().into(), still.devices.disk_changes()?);
        let captured = Captured { state, pages: ram.private_pages()?, writable_disks: disks.len() };
        channel.reply(&captured)?;
        // From here on a failure must cut the stream short, and never add a message to it.
        let mut stream = channel.stream();
        if disks.iter().all(|disk| channel.send(disk).is_ok())
            && ram.send(&captured.pages, stream).is_ok()
        {
            let _ = stream.read_to_end(&mut Vec::new());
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
