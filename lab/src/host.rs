//! The part that runs outside the lab. It starts QEMU and runs one command in it, with the caller's
//! folder, environment and standard streams.

use std::collections::{BTreeSet, VecDeque};
use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, PipeReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs, thread};

use parking_lot::Mutex;

use crate::Error;
use crate::protocol::{self, Input, Job, Output};
use crate::qemu::Qemu;
use crate::terminal::{self, RawMode};
use crate::tunnel::{End, Tunnel};

/// How long to wait for the lab to boot. It normally takes seconds, even on a busy machine.
const BOOT_TIMEOUT: Duration = Duration::from_secs(300);
/// What a shell reports for a command that SIGPIPE ended.
const PIPE_CLOSED: u8 = 141;

/// Whether this machine's KVM uses VT-x or SVM. A KVM without them, such as PVM, emulates the
/// guest's kernel mode, and lacks instructions that Linux needs.
pub fn kvm_boots_linux() -> bool {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let flags = cpuinfo.lines().find(|line| line.starts_with("flags")).unwrap_or_default();
    flags.split_whitespace().any(|flag| matches!(flag, "vmx" | "svm"))
        && !fs::exists("/sys/module/kvm_pvm").unwrap_or(false)
}

/// The configuration of a lab.
pub struct Lab {
    /// The path of the `mvm` program, which also runs inside the lab as its first process.
    pub program: PathBuf,
    pub memory_bytes: u64,
    /// The canonical paths of the folders in which the lab's writes reach this machine.
    pub shares: Vec<PathBuf>,
    /// TCP ports on this machine's loopback that can be reached at the same port inside the lab.
    pub forwards: BTreeSet<u16>,
    /// TCP ports on the lab's loopback that can be reached at the same port on this machine's.
    pub published: BTreeSet<u16>,
    /// Whether the lab's CPU has XSAVE, which Firecracker needs. Linux guests then need `noxsave`.
    pub has_xsave: bool,
}

impl Lab {
    /// Runs `command` with this process's folder, environment and streams, and returns its status.
    pub fn run(&self, command: Vec<OsString>) -> Result<u8, Error> {
        let pair = || UnixStream::pair().map_err(Error::system("make a socket"));
        let ((port, qemu_port), (tunnel, qemu_tunnel)) = (pair()?, pair()?);
        let tunnel = Tunnel::start(OwnedFd::from(tunnel).into(), End::Host, self.forwards.clone())
            .map_err(Error::system("forward the ports"))?;
        for &port in &self.published {
            tunnel.clone().listen(port).map_err(Error::system(format!("listen on port {port}")))?;
        }
        tunnel.start_heartbeat();
        let (log, log_writer) = io::pipe().map_err(Error::system("make a pipe"))?;
        let qemu = Qemu::start(self, [qemu_port, qemu_tunnel], log_writer)?;
        let log = thread::spawn(move || last_lines(log));
        let result = run_job(port, command, self);
        drop(qemu);
        match result {
            Err(Error::Wire(_)) => Err(Error::Died(log.join().unwrap_or_default())),
            other => other,
        }
    }
}

/// Waits for the lab to boot, sends it the command, and relays the streams until the command exits.
fn run_job(port: UnixStream, command: Vec<OsString>, lab: &Lab) -> Result<u8, Error> {
    let folder = env::current_dir().map_err(Error::system("find the current folder"))?.into();
    let (forwards, published) = (lab.forwards.clone(), lab.published.clone());
    let (environment, terminal) = (environment(), terminal::size());
    let job = Job { command, environment, folder, terminal, forwards, published };
    let sender = Mutex::new(port.try_clone().map_err(Error::system("copy a socket"))?);

    port.set_read_timeout(Some(BOOT_TIMEOUT)).map_err(mvm_wire::Error::from)?;
    let _ready: Output = protocol::receive(&port)?;
    port.set_read_timeout(None).map_err(mvm_wire::Error::from)?;
    protocol::send(&sender, &job)?;

    let raw = job.terminal.map(|_| RawMode::enter()).transpose();
    let _raw = raw.map_err(Error::system("set up the terminal"))?;
    thread::spawn(move || {
        protocol::forward(io::stdin(), &sender, Input::Data);
        protocol::send(&sender, &Input::End)
    });
    loop {
        let written = match protocol::receive(&port)? {
            Output::Stdout(bytes) => io::stdout().write_all(&bytes).and(io::stdout().flush()),
            Output::Stderr(bytes) => io::stderr().write_all(&bytes),
            Output::Exit(status) => return Ok(status),
            Output::Ready => Ok(()),
        };
        match written {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(PIPE_CLOSED),
            other => other.map_err(Error::system("pass the command's output on"))?,
        }
    }
}

/// The caller's environment, with another `MVM_HOME`. The lab is a separate host, so it must not
/// use this machine's VM folders and sockets.
fn environment() -> Vec<(OsString, OsString)> {
    let overrides = [("MVM_HOME", "/run/mvm"), ("MVM_IN_LAB", "1")];
    env::vars_os().chain(overrides.map(|(name, value)| (name.into(), value.into()))).collect()
}

/// Reads the console to its end, and returns the last lines for an error message. It leaves out the
/// stack dump of the kernel panic that follows any failure.
fn last_lines(log: PipeReader) -> String {
    const LINES: usize = 8;
    let (mut lines, mut panicked) = (VecDeque::new(), false);
    for line in BufReader::new(log).split(b'\n').map_while(Result::ok) {
        if !panicked {
            let line = String::from_utf8_lossy(&line).trim_end().to_owned();
            panicked = line.contains("Kernel panic");
            lines.push_back(line);
            lines.drain(..lines.len().saturating_sub(LINES));
        }
    }
    Vec::from(lines).join("\n")
}
