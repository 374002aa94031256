//! The part that runs inside the lab, as PID 1. It runs one command for the host, and relays the
//! command's input and output over a virtio serial port.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::process::{self, Command, Stdio};
use std::thread::{self, sleep};
use std::time::Duration;

use nix::errno::Errno;
use nix::pty::{Winsize, openpty};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitStatus, wait};
use nix::unistd::{Pid, sync};
use parking_lot::Mutex;
use serde_bytes::ByteBuf;

use crate::Error;
use crate::protocol::{self, Input, Job, Output};
use crate::tunnel::{End, Tunnel};

/// A running command's pid, and this process's ends of its input and outputs.
struct Streams {
    pid: Pid,
    input: File,
    outputs: Vec<(File, ToMessage)>,
}

/// Wraps bytes in the message for one output stream.
type ToMessage = fn(ByteBuf) -> Output;

/// Receives a job from the host, runs it, and reports its status. It then waits for the host to
/// kill QEMU, so it returns only on failure.
pub fn serve_inside() -> Result<(), Error> {
    if process::id() != 1 {
        // This function later kills every process that it can, which must never happen outside the
        // lab.
        return Err(Error::system("serve")(io::Error::other(
            "this is not the lab's first process",
        )));
    }
    let port = open_port("p1").map_err(Error::system("open the port to the host"))?;
    let sender = Mutex::new(&port);
    protocol::send(&sender, &Output::Ready)?;
    let job: Job = protocol::receive(&port)?;
    forward_ports(&job).map_err(Error::system("forward the ports"))?;
    let status = match spawn(&job) {
        Ok(streams) => {
            let port = port.try_clone().map_err(Error::system("copy the port"))?;
            relay(streams, port, &sender)
        }
        Err(cause) => {
            let message = format!("mvm: cannot run {:?} in the lab: {cause}\n", job.command[0]);
            protocol::send(&sender, &Output::Stderr(message.into_bytes().into()))?;
            if cause.kind() == ErrorKind::NotFound { 127 } else { 126 }
        }
    };
    sync();
    protocol::send(&sender, &Output::Exit(status))?;
    loop {
        thread::park();
    }
}

/// Starts the lab's end of the tunnel, which listens on each port that leads to the host.
fn forward_ports(job: &Job) -> io::Result<()> {
    let tunnel = Tunnel::start(open_port("p2")?, End::Lab, job.published.clone())?;
    job.forwards.iter().try_for_each(|&port| tunnel.clone().listen(port))
}

/// Opens the virtio serial port whose device name ends in `suffix`. It retries, because the device
/// appears a moment after the driver has loaded.
fn open_port(suffix: &str) -> io::Result<File> {
    let matches_port = |name: &str| name.starts_with("vport") && name.ends_with(suffix);
    for _ in 0..1000 {
        let mut ports = fs::read_dir("/dev")?.flatten();
        if let Some(port) = ports.find(|entry| entry.file_name().to_str().is_some_and(matches_port))
        {
            return OpenOptions::new().read(true).write(true).open(port.path());
        }
        sleep(Duration::from_millis(10));
    }
    Err(ErrorKind::NotFound.into())
}

/// Starts the job's command, on a pseudo-terminal or on pipes.
fn spawn(job: &Job) -> io::Result<Streams> {
    if !fs::exists(&job.folder)? {
        let folder = job.folder.display();
        return Err(io::Error::other(format!("the current folder, {folder}, is not there")));
    }
    // `setsid` makes the terminal the command's own, so that Ctrl-C and job control work.
    let prefix = job.terminal.iter().flat_map(|_| ["setsid".into(), "--ctty".into()]);
    let mut words = prefix.chain(job.command.iter().cloned());
    let mut command = Command::new(words.next().ok_or(ErrorKind::InvalidInput)?);
    command.args(words).env_clear().envs(job.environment.iter().cloned()).current_dir(&job.folder);

    let file = |fd: OwnedFd| File::from(fd);
    let (input, outputs): (File, Vec<(File, ToMessage)>) = match job.terminal {
        Some((ws_row, ws_col)) => {
            let pty = openpty(&Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }, None)?;
            let end = || pty.slave.try_clone().map(Stdio::from);
            command.stdin(end()?).stdout(end()?).stderr(end()?);
            (file(pty.master.try_clone()?), vec![(file(pty.master.try_clone()?), Output::Stdout)])
        }
        None => {
            let (stdin, stdout, stderr) = (io::pipe()?, io::pipe()?, io::pipe()?);
            command.stdin(stdin.0).stdout(stdout.1).stderr(stderr.1);
            let (stdout, stderr) = (file(stdout.0.into()), file(stderr.0.into()));
            (file(stdin.1.into()), vec![(stdout, Output::Stdout), (stderr, Output::Stderr)])
        }
    };
    Ok(Streams { pid: Pid::from_raw(command.spawn()?.id().cast_signed()), input, outputs })
}

/// Relays the command's input and output, and returns its status once all output has been sent.
fn relay(streams: Streams, port: File, sender: &Mutex<&File>) -> u8 {
    let Streams { pid, input, outputs } = streams;
    thread::spawn(move || write_input(port, input));
    thread::scope(|scope| {
        for (output, to_message) in outputs {
            scope.spawn(move || protocol::forward(output, sender, to_message));
        }
        let status = reap_until(pid);
        // Background processes would hold the output pipes open, so kill them. The call fails if
        // there are none.
        let _ = kill(Pid::from_raw(-1), Signal::SIGKILL);
        status
    })
}

/// Writes the host's input to the command, until that input ends.
fn write_input(mut port: impl Read, mut input: File) {
    while let Ok(Input::Data(bytes)) = protocol::receive(&mut port) {
        // A command may close its input and go on.
        let _ = input.write_all(&bytes);
    }
}

/// Reaps children, including orphans, until `command` ends. Returns its status as a shell would
/// report it.
fn reap_until(command: Pid) -> u8 {
    loop {
        let status = match wait() {
            Ok(WaitStatus::Exited(pid, code)) if pid == command => code,
            Ok(WaitStatus::Signaled(pid, signal, _)) if pid == command => 128 + signal as i32,
            Err(Errno::ECHILD) => 1,
            _ => continue,
        };
        return status.try_into().unwrap_or(1);
    }
}
