//! The agent's entry point. It loads the kernel's modules, starts the thread that reaps child
//! processes, and then handles each vsock connection from the host on a new thread.
//!
//! The agent never leaves the initramfs, where it has its own `/proc`, `/sys` and `/dev`. The image
//! runs as the [workload], which sees none of that.

mod actions;
mod cgroup;
mod children;
mod datagrams;
mod deleted_data;
mod devices;
mod disks;
mod first_process;
mod forward;
mod freezer;
mod health;
mod hooks;
mod identity;
mod instance;
mod interrupts;
mod layer;
mod mailbox;
mod metadata;
mod modules;
mod mounts;
mod netlink;
mod network;
mod output;
mod processes;
mod root;
mod route;
mod scrub;
mod seed;
mod server;
mod session;
mod shutdown;
mod spawn;
mod state;
mod sys;
mod trust;
mod tuning;
mod users;
mod vm_files;
mod workload;

use std::fmt::Display;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{self, ExitCode};
use std::{env, fs, thread};

use nix::mount::MsFlags;
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, VsockAddr};

pub use self::scrub::ZeroingAllocator;
use crate::Context;
use crate::protocol::{FORWARD_REMOTE, PORT, REMOTE_PORT};

/// The agent's program in the initramfs.
const PROGRAM: &str = "/init";

/// Runs the agent, or the helper that the program's arguments name. The agent returns only on
/// failure, and the kernel then panics, which ends the VM.
pub fn init() -> ExitCode {
    let arguments = Vec::from_iter(env::args_os().map(|it| it.to_string_lossy().into_owned()));
    let result = match (&Vec::from_iter(arguments.iter().map(String::as_str))[..], process::id()) {
        ([first_process::NAME], 1) => first_process::run(),
        (_, 1) => {
            mvm_wire::abort_on_panic();
            serve().map(drop)
        }
        ([modules::HELPER, .., wanted], _) => {
            // The kernel asks for many modules that do not exist, and gives its helper no console.
            return modules::load(wanted).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
        }
        ([_, FORWARD_REMOTE, ..], _) => forward::serve_remote_in_background().map(drop),
        _ => {
            Err(io::Error::other("this is the first process of a guest, and has no use on a host"))
        }
    };
    result.unwrap_or_else(report);
    ExitCode::FAILURE
}

/// Prints a problem on the console. Unlike `eprintln!`, it does not panic if that fails.
fn report(problem: impl Display) {
    let _ = writeln!(io::stderr(), "mvm-agent: {problem}");
}

fn serve() -> io::Result<std::convert::Infallible> {
    for (path, kind) in [("/dev", "devtmpfs"), ("/proc", "proc"), ("/sys", "sysfs")] {
        fs::create_dir_all(path)?;
        mounts::mount_new(kind, path, kind, MsFlags::MS_NOSUID, "")?;
    }
    tuning::apply()?;
    modules::load_from_initramfs()?;
    mailbox::open()?;
    let (remote, listener) = (listen(REMOTE_PORT)?, listen(PORT)?);

    thread::Builder::new().spawn(children::reap).context("start a thread")?;
    let accept_remote = move || drop(accept_all(&remote, forward::handle_remote_connection));
    thread::Builder::new().spawn(accept_remote).context("start a thread")?;
    accept_all(&listener, server::handle_connection)
}

/// Listens on a vsock port.
fn listen(port: u32) -> io::Result<OwnedFd> {
    let listener =
        socket::socket(AddressFamily::Vsock, SockType::Stream, SockFlag::SOCK_CLOEXEC, None);
    let listener = listener.context("open a vsock; the kernel needs virtio-vsock")?;
    socket::bind(listener.as_raw_fd(), &VsockAddr::new(u32::MAX, port)).context("bind a vsock")?;
    socket::listen(&listener, Backlog::MAXCONN).context("listen on a vsock")?;
    Ok(listener)
}

/// Accepts connections forever, and calls `handle` for each one on a new thread.
fn accept_all(listener: &OwnedFd, handle: fn(UnixStream)) -> io::Result<std::convert::Infallible> {
    loop {
        // A vsock stream supports the same calls as a Unix socket, so `UnixStream` can wrap it.
        let served = socket::accept4(listener, SockFlag::SOCK_CLOEXEC)
            .map_err(io::Error::from)
            .and_then(|stream| thread::Builder::new().spawn(move || handle(stream.into())));
        if let Err(error) = served {
            report(format_args!("cannot take a connection: {error}"));
            thread::sleep(mvm_wire::ACCEPT_RETRY_DELAY);
        }
    }
}
