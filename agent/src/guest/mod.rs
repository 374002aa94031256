//! The agent's entry point. It loads the kernel's modules, starts the thread that reaps child
//! processes, and then handles each vsock connection from the host on a new thread.

mod actions;
mod children;
mod forward;
mod freezer;
mod hooks;
mod identity;
mod mailbox;
mod metadata;
mod network;
mod root;
mod scrub;
mod server;
mod session;
mod shutdown;
mod spawn;
mod sys;
mod users;

use std::fs::{self, File};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{self, ExitCode};
use std::{io, thread};

use nix::kmod::{ModuleInitFlags, finit_module};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, VsockAddr};

pub use self::scrub::ZeroingAllocator;
use crate::Context;
use crate::protocol::{FORWARD_REMOTE, MODULES, PORT, REMOTE_PORT};

/// Runs the agent. It returns only on failure, and the kernel then panics, which ends the VM.
pub fn init() -> ExitCode {
    if process::id() != 1 && std::env::args_os().nth(1).is_some_and(|it| it == FORWARD_REMOTE) {
        let Err(error) = forward::serve_remote_in_background();
        eprintln!("mvm-agent: {error}");
    } else if process::id() != 1 {
        eprintln!("mvm-agent is the first process of a guest, and has no use on a host");
    } else {
        mvm_wire::abort_on_panic();
        let Err(error) = serve();
        eprintln!("mvm-agent: {error}");
    }
    ExitCode::FAILURE
}

fn serve() -> io::Result<std::convert::Infallible> {
    // Container runtimes give their processes the same limit.
    setrlimit(Resource::RLIMIT_NOFILE, 1 << 20, 1 << 20).context("raise the descriptor limit")?;
    root::mount_devices()?;
    load_modules()?;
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
            eprintln!("mvm-agent: cannot take a connection: {error}");
            thread::sleep(mvm_wire::ACCEPT_RETRY_DELAY);
        }
    }
}

/// Loads the kernel modules from the initramfs. Each file is deleted once it is loaded, because the
/// initramfs occupies the guest's RAM.
fn load_modules() -> io::Result<()> {
    let entries = fs::read_dir(MODULES).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    for path in paths {
        finit_module(File::open(&path)?, c"", ModuleInitFlags::empty())
            .context(format_args!("load {}", path.display()))?;
        fs::remove_file(path)?;
    }
    Ok(())
}
