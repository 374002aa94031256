//! The `mvm-vmm` program.

use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread;

use mvm_wire::{Channel, ExitRecord, Fds};

use super::{BootFiles, Captured, Order, Request, Start, VERSION, VmFiles};
use crate::MachineState;
use crate::devices::Console;
use crate::error::{Context, Error, Result};
use crate::machine::{Host, Machine};
use crate::memory::Ram;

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
    let (order, mut fds) = setup.receive().inspect_err(|_| {
        eprintln!("mvm-vmm is started by `mvm serve`, and has no use by itself");
    })?;
    let files = VmFiles { control: fds.take()?, console: fds.take()?, exit: fds.take()? };
    let (exits, exit) = mpsc::channel();
    let host = Host { console: Console::new(files.console)?, exits: exits.clone() };
    let machine = Arc::new(build(&setup, order, fds, host).inspect_err(|e| drop(setup.refuse(e)))?);
    let (Start, _) = setup.receive()?;
    machine.vcpus.resume();
    // The VM is on record by now, so it goes on even if its service has just died.
    let _ = setup.reply(&(), &[]);
    spawn("control", move || accept(&files.control, &machine, &exits))?;

    let record = exit.recv().unwrap_or_else(|_| ExitRecord::failure("the VMM lost its threads"));
    record.append_to(&files.exit).context("record why the VM ended")?;
    Ok(record.code.into())
}

fn build(setup: &Channel, order: Order, mut fds: Fds, host: Host) -> Result<Machine> {
    match order {
        Order::Boot { config, cpu, cmdline } => {
            let files = BootFiles { kernel: fds.take()?, initrd: fds.take().ok() };
            Machine::boot(config, cpu, files, &cmdline, host)
        }
        Order::Restore { state, holes } => {
            let state = MachineState::decode(&state)?;
            let ram = Ram::lazy(state.config, fds.take()?, &holes)?;
            send_lazy_memory(setup, &ram)?;
            Machine::restore(state, ram, host)
        }
    }
}

/// Each request gets a thread, so that a long capture holds no other up.
fn accept(listener: &UnixListener, machine: &Arc<Machine>, exits: &Sender<ExitRecord>) {
    let failure = loop {
        let (channel, machine) = match listener.accept() {
            Ok((stream, _)) => (Channel::new(stream, VERSION), machine.clone()),
            Err(cause) => break cause,
        };
        if let Err(error) = spawn("request", move || answer(&machine, channel)) {
            eprintln!("mvm-vmm: {error}");
        }
    };
    let _ = exits.send(ExitRecord::failure(format!("the VMM's control socket failed: {failure}")));
}

fn answer(machine: &Machine, channel: Channel) {
    if let Err(error) = try_answer(machine, &channel) {
        // If the caller has gone, there is no one to tell.
        let _ = channel.refuse(&error);
    }
}

fn try_answer(machine: &Machine, channel: &Channel) -> Result<()> {
    match channel.receive()?.0 {
        Request::IsPaused => return Ok(channel.reply(&machine.vcpus.is_paused(), &[])?),
        Request::ConsoleBell => return Ok(channel.reply(&(), &[machine.console.bell()])?),
        Request::LazyMemory => return send_lazy_memory(channel, machine.ram()),
        Request::Capture => return capture(machine, channel),
        Request::Pause => machine.vcpus.pause()?,
        Request::Resume => machine.vcpus.resume(),
        Request::ConsoleInput(bytes) => {
            return Ok(channel.reply(&machine.devices.console_input(&bytes), &[])?);
        }
    }
    Ok(channel.reply(&(), &[])?)
}

fn send_lazy_memory(channel: &Channel, ram: &Ram) -> Result<()> {
    let lazy =
        ram.lazy_parts().ok_or_else(|| Error::Limit("the VM was not restored".to_owned()))?;
    Ok(channel.reply(&ram.host_address(), &[lazy.uffd.as_fd(), lazy.base.as_fd()])?)
}

fn capture(machine: &Machine, channel: &Channel) -> Result<()> {
    let frozen = machine.vcpus.freeze()?;
    let state = machine.save(&frozen)?.encode().into();
    let captured = Captured { state, pages: machine.ram().private_pages()? };
    channel.reply(&captured, &[])?;
    // From here on the stream is raw, so a failure must cut it short and never add a message.
    let mut stream = channel.stream();
    if machine.ram().send(&captured.pages, stream).is_ok() {
        let _ = stream.read_to_end(&mut Vec::new());
    }
    Ok(())
}

fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
    thread::Builder::new().name(name.to_owned()).spawn(body).map(drop).context("start a thread")
}
