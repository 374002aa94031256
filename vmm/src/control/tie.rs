//! Ends a VMM whose starter has gone, unless the starter has detached it.
//!
//! This has a thread of its own, because the main thread can wait for a page while it builds the
//! machine. Without the starter, no page handler would ever be given that fault.

use std::io::Read;
use std::os::unix::net::UnixStream;
use std::process;
use std::sync::mpsc::Sender;
use std::sync::{Arc, OnceLock};

use mvm_wire::{ExitRecord, Fd};
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

use crate::confine::ThreadRole;
use crate::error::{Context, Result};

/// The watch on the setup socket. It holds the way to end the machine, once there is a machine.
pub(super) struct Tie(Arc<OnceLock<Sender<ExitRecord>>>);

impl Tie {
    pub fn new(setup: &UnixStream, exit_file: Fd) -> Result<Self> {
        let watch = || {
            let (socket, epoll) =
                (setup.try_clone()?, Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?);
            epoll.add(&socket, EpollEvent::new(EpollFlags::EPOLLRDHUP, 0))?;
            std::io::Result::Ok((socket, epoll))
        };
        let (mut socket, epoll) = watch().context("watch the setup socket")?;
        let tie = Self(Arc::default());
        let exits = tie.0.clone();
        ThreadRole::Device.spawn("tie", move || {
            while epoll.wait(&mut [EpollEvent::empty()], EpollTimeout::NONE) == Err(Errno::EINTR) {}
            let record = ExitRecord::failure("the program that started it has ended");
            match exits.get() {
                None => exit_at_once(&record, &exit_file),
                Some(_) if socket.read_exact(&mut [0]).is_ok() => {}
                Some(exits) => drop(exits.send(record)),
            }
        })?;
        Ok(tie)
    }

    /// Notes that the machine is built, and that only the detaching byte is left to read. Call it
    /// before the starter is told so.
    pub fn set_built(&self, exits: Sender<ExitRecord>) {
        self.0.get_or_init(|| exits);
    }
}

/// Ends the process without the main thread, which may be waiting for a page.
pub(super) fn exit_at_once(record: &ExitRecord, exit_file: &Fd) -> ! {
    let _ = record.append_to(exit_file);
    process::exit(record.code().into())
}
