//! The lab's side: PID 1, which runs one job and passes its streams on.

use std::collections::BTreeSet;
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
use crate::tunnel::Tunnel;

/// A running command's streams.
struct Streams {
    pid: Pid,
    input: File,
    outputs: Vec<(File, Wrap)>,
}

type Wrap = fn(ByteBuf) -> Output;

/// Serves the host until that ends the lab.
pub fn serve_inside() -> Result<(), Error> {
    if process::id() != 1 {
        // It ends by killing every process that it can.
        return Err(Error::system("serve")(io::Error::other(
            "this is not the lab's first process",
        )));
    }
    let port = open_port("p1").map_err(Error::system("open the port to the host"))?;
    let sender = Mutex::new(&port);
    protocol::send(&sender, &Output::Ready)?;
    let job: Job = protocol::receive(&port)?;
    forward(&job.forwards).map_err(Error::system("forward the ports"))?;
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

fn forward(ports: &BTreeSet<u16>) -> io::Result<()> {
    let tunnel = Tunnel::start(open_port("p2")?, BTreeSet::new())?;
    ports.iter().try_for_each(|&port| tunnel.clone().listen(port))
}

/// The driver creates the device a moment after it loads.
fn open_port(suffix: &str) -> io::Result<File> {
    let is_it = |name: &str| name.starts_with("vport") && name.ends_with(suffix);
    for _ in 0..1000 {
        let mut ports = fs::read_dir("/dev")?.flatten();
        if let Some(port) = ports.find(|entry| entry.file_name().to_str().is_some_and(is_it)) {
            return OpenOptions::new().read(true).write(true).open(port.path());
        }
        sleep(Duration::from_millis(10));
    }
    Err(ErrorKind::NotFound.into())
}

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
    let (input, outputs): (File, Vec<(File, Wrap)>) = match job.terminal {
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

/// Returns the command's status, once all that it wrote is sent.
fn relay(streams: Streams, port: File, sender: &Mutex<&File>) -> u8 {
    let Streams { pid, input, outputs } = streams;
    thread::spawn(move || feed(port, input));
    thread::scope(|scope| {
        for (output, wrap) in outputs {
            scope.spawn(move || protocol::forward(output, sender, wrap));
        }
        let status = reap_until(pid);
        // What the command left running would hold its streams open. It fails if there is none.
        let _ = kill(Pid::from_raw(-1), Signal::SIGKILL);
        status
    })
}

fn feed(mut port: impl Read, mut input: File) {
    while let Ok(Input::Data(bytes)) = protocol::receive(&mut port) {
        // A command may close its input and go on.
        let _ = input.write_all(&bytes);
    }
}

/// Reaps orphans too, as PID 1 must. The status is the one that a shell would report.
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
