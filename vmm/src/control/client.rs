//! The service's side of the protocol. Every call blocks.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use mvm_wire::{Channel, Error, Fds};
use serde::de::DeserializeOwned;

use super::{BootFiles, Captured, Order, Request, Start, VERSION, VmFiles};
use crate::{CpuModel, MachineConfig, PageRange, PageSet};

/// Longer than the VMM waits for its vCPUs to stop, so that its own error arrives.
const TIMEOUT: Duration = Duration::from_secs(60);

/// A VMM that has no machine yet. Dropping this before `start` ends the process.
pub struct Setup(Channel);

/// What a page handler needs to serve a VM.
pub struct LazyMemory {
    /// Where the memory starts in the VMM.
    pub address: u64,
    pub uffd: OwnedFd,
    pub base: File,
}

impl LazyMemory {
    fn new((address, mut fds): (u64, Fds)) -> Result<Self, Error> {
        Ok(Self { address, uffd: fds.take()?, base: fds.take()? })
    }
}

impl Setup {
    /// `stream` is the other end of the VMM's standard input.
    pub fn new(stream: UnixStream) -> Self {
        Self(Channel::new(stream, VERSION))
    }

    /// Any failure of the boot is reported by `start`.
    pub fn boot(
        &self,
        files: &VmFiles,
        config: MachineConfig,
        cpu: CpuModel,
        boot: &BootFiles,
        cmdline: String,
    ) -> Result<(), Error> {
        let sources = [&boot.kernel].into_iter().chain(&boot.initrd).map(File::as_fd);
        self.order(&Order::Boot { config, cpu, cmdline }, files, sources)
    }

    /// Hand the result to a page handler, then call `start`.
    pub fn restore(
        &self,
        files: &VmFiles,
        state: Vec<u8>,
        base: &File,
        holes: Vec<PageRange>,
    ) -> Result<LazyMemory, Error> {
        self.order(&Order::Restore { state: state.into(), holes }, files, [base.as_fd()])?;
        LazyMemory::new(self.0.answer()?)
    }

    /// Waits until the machine is built, and runs it. There is no timeout: the VMM may be waiting
    /// for a page, and then the handler's deadline applies.
    pub fn start(&self) -> Result<(), Error> {
        // A VMM that has failed takes no more, and its answer says why.
        let _ = self.0.send(&Start, &[]);
        self.0.answer().map(|((), _)| ())
    }

    fn order<'a>(
        &self,
        order: &Order,
        files: &'a VmFiles,
        more: impl IntoIterator<Item = BorrowedFd<'a>>,
    ) -> Result<(), Error> {
        let mut fds = vec![files.control.as_fd(), files.console.as_fd(), files.exit.as_fd()];
        fds.extend(more);
        self.0.send(order, &fds)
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
}

impl Vmm {
    pub fn new(socket: PathBuf) -> Self {
        Self { socket, timeout: TIMEOUT }
    }

    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    pub fn is_paused(&self) -> Result<bool, Error> {
        self.ask(&Request::IsPaused)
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
        self.connect()?.call::<()>(&Request::ConsoleBell, &[])?.1.take()
    }

    pub fn lazy_memory(&self) -> Result<LazyMemory, Error> {
        LazyMemory::new(self.connect()?.call(&Request::LazyMemory, &[])?)
    }

    pub fn capture(&self) -> Result<Capture, Error> {
        let channel = self.connect()?;
        let (Captured { state, pages }, _) = channel.call(&Request::Capture, &[])?;
        Ok(Capture { state: state.into_vec(), pages, stream: channel.into_stream() })
    }

    fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T, Error> {
        Ok(self.connect()?.call(request, &[])?.0)
    }

    fn connect(&self) -> Result<Channel, Error> {
        Channel::new(mvm_wire::connect(&self.socket)?, VERSION).with_timeout(self.timeout)
    }
}
