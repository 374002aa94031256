//! The service's side of the protocol. Every call blocks.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use mvm_wire::{Channel, Error, Fd};
use serde::de::DeserializeOwned;

use super::{Activity, Captured, Order, Request, Start, VERSION};
use crate::{DiskChanges, LazyMemory, PageSet};

/// Longer than the VMM waits for its vCPUs and devices to stop, so that its own error arrives.
const TIMEOUT: Duration = Duration::from_secs(60);

/// A VMM that has no machine yet. Dropping this before `start` ends the process.
pub struct Setup(Channel);

impl Setup {
    /// `stream` is the other end of the VMM's standard input.
    pub fn new(stream: UnixStream) -> Self {
        Self(Channel::new(stream, VERSION))
    }

    /// Hand the result to a page handler, then call `start`.
    pub fn order(&self, order: &Order) -> Result<Option<LazyMemory>, Error> {
        self.0.call(order)
    }

    /// Waits until the machine is built, and runs it. There is no timeout: the VMM may be waiting
    /// for a page, and then the handler's deadline applies.
    pub fn start(&self) -> Result<(), Error> {
        // A VMM that has failed takes no more, and its answer says why.
        let _ = self.0.send(&Start);
        self.0.answer()
    }
}

/// A running VMM, known by its control socket.
#[derive(Clone, Debug)]
pub struct Vmm {
    socket: PathBuf,
    timeout: Duration,
}

/// A frozen machine, which goes on when this is dropped.
pub struct Capture {
    /// An encoded [`crate::MachineState`].
    pub state: Vec<u8>,
    /// The pages that may differ from the VM's base, or from zero if it has none.
    pub pages: PageSet,
    /// Their bytes, in ascending order.
    pub stream: UnixStream,
    /// One for each writable disk, in order.
    pub disks: Vec<DiskChanges>,
}

impl Vmm {
    pub fn new(socket: PathBuf) -> Self {
        Self { socket, timeout: TIMEOUT }
    }

    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    pub fn activity(&self) -> Result<Activity, Error> {
        self.ask(&Request::Activity)
    }

    pub fn pause(&self) -> Result<(), Error> {
        self.ask(&Request::Pause)
    }

    pub fn resume(&self) -> Result<(), Error> {
        self.ask(&Request::Resume)
    }

    /// Says whether there was room for all of it. If not, none was taken.
    pub fn console_input(&self, bytes: Vec<u8>) -> Result<bool, Error> {
        self.ask(&Request::ConsoleInput(bytes.into()))
    }

    /// An eventfd that is signalled after each write to the console's file. Watch it
    /// edge-triggered and never read it, so that any number of followers can share it.
    pub fn console_bell(&self) -> Result<OwnedFd, Error> {
        Ok(self.ask::<Fd>(&Request::ConsoleBell)?.into_owned()?)
    }

    pub fn lazy_memory(&self) -> Result<Option<LazyMemory>, Error> {
        self.ask(&Request::LazyMemory)
    }

    /// Joins a stream socket to a vsock port in the guest, which gets `greeting` first. That waits
    /// while the guest has no driver. If nothing listens there, the VMM closes the socket.
    pub fn connect(&self, socket: Fd, port: u32, greeting: Vec<u8>) -> Result<(), Error> {
        self.ask(&Request::Connect { socket, port, greeting: greeting.into() })
    }

    /// Does the same from now on with each connection to a TCP listener.
    pub fn forward(&self, listener: Fd, port: u32, greeting: Vec<u8>) -> Result<(), Error> {
        self.ask(&Request::Forward { listener, port, greeting: greeting.into() })
    }

    pub fn capture(&self) -> Result<Capture, Error> {
        let channel = self.channel()?;
        let Captured { state, pages, writable_disks } = channel.call(&Request::Capture)?;
        let disks = (0..writable_disks).map(|_| channel.receive()).collect::<Result<_, _>>()?;
        Ok(Capture { state: state.into_vec(), pages, stream: channel.into_stream(), disks })
    }

    fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T, Error> {
        self.channel()?.call(request)
    }

    fn channel(&self) -> Result<Channel, Error> {
        Channel::new(mvm_wire::connect(&self.socket)?, VERSION).with_timeout(self.timeout)
    }
}
