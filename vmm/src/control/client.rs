//! The service's side of the protocol. Its calls block.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use mvm_wire::{Channel, Error, FailureKind, Fd, Process, Refusal, frame};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{
    LoadRequest, MachineShape, NO_SECCOMP, Request, Start, Status, TRY_CONFINEMENT, VERSION,
    VmFiles,
};
use crate::{CaptureRequest, Captured, Forked, LazyMemory, Links, Overlay, Protection, RateLimits};
use crate::{ConnectRequest, DriveFile, Uplink, Usage};

/// Longer than the VMM waits for its vCPUs and devices to stop, so that its own error arrives.
const TIMEOUT: Duration = Duration::from_secs(60);

/// The layers that `mvm-vmm` would have, if this process started it.
pub fn try_confinement(program: &Path) -> Result<Vec<Protection>, Error> {
    let output = Command::new(program).arg(TRY_CONFINEMENT).output()?;
    if !output.status.success() {
        let message = String::from_utf8_lossy(&output.stderr);
        return Err(Error::Refused(Refusal::new(FailureKind::Host, message.trim())));
    }
    frame::read(VERSION, &output.stdout[..])
}

/// A VMM that has no machine yet. Dropping this before `start` ends the process.
///
/// Its three messages can be sent without a wait, and are answered in order. So an answer can be
/// awaited by the descriptor. A VMM that has failed takes no more, and its answer says why.
pub struct Setup(Channel);

impl Setup {
    /// Starts `mvm-vmm`, with `log` as its standard error. It gets no signal from a terminal.
    pub fn spawn(program: &Path, log: impl Into<Stdio>) -> io::Result<(Self, u32, Process)> {
        Self::spawn_command(&mut Command::new(program), log.into())
    }

    /// Like `spawn`, but the VMM's sandbox has no system call filter. Its other layers stay.
    pub fn spawn_without_seccomp(
        program: &Path,
        log: impl Into<Stdio>,
    ) -> io::Result<(Self, u32, Process)> {
        Self::spawn_command(Command::new(program).arg(NO_SECCOMP), log.into())
    }

    fn spawn_command(command: &mut Command, log: Stdio) -> io::Result<(Self, u32, Process)> {
        let (ours, theirs) = UnixStream::pair()?;
        command.env_clear().current_dir("/").process_group(0);
        let pid =
            command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(log).spawn()?.id();
        Ok((Self(Channel::new(ours, VERSION)), pid, Process::open(pid)?))
    }

    /// Comes first, at any time before `load`. Answered with its [`super::Readiness`].
    pub fn prepare(&self, shape: &MachineShape, files: &VmFiles) -> Result<(), Error> {
        self.send(&(shape, files))
    }

    /// Answered with an `Option<LazyMemory>`, which a page handler must get.
    pub fn load(&self, request: &LoadRequest) -> Result<(), Error> {
        self.send(request)
    }

    /// Answered once the machine is built, and runs unless `paused`. That may wait for a page, and
    /// then the handler's deadline applies.
    pub fn start(&self, paused: bool) -> Result<(), Error> {
        self.send(&Start { paused, is_tied: false })
    }

    /// Like `start`, but the VMM ends with this `Setup`, and so with this process.
    pub fn start_tied(&self, paused: bool) -> Result<(), Error> {
        self.send(&Start { paused, is_tied: true })
    }

    pub fn answer<T: DeserializeOwned>(&self) -> Result<T, Error> {
        self.0.answer()
    }

    fn send(&self, message: &impl Serialize) -> Result<(), Error> {
        match self.0.send(message) {
            Err(Error::Closed) => Ok(()),
            other => other,
        }
    }
}

impl AsFd for Setup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.stream().as_fd()
    }
}

/// A running VMM, known by its control socket.
#[derive(Clone, Debug)]
pub struct Vmm {
    socket: PathBuf,
    timeout: Duration,
}

/// A capture that is being read. A machine that it holds goes on when this is dropped.
pub struct Capture(Channel);

impl Capture {
    /// Call it once the capture is stored, so that the next can be relative to it.
    pub fn keep(&self, label: &str) -> Result<(), Error> {
        self.0.call(&label)
    }
}

impl Vmm {
    pub fn new(socket: PathBuf) -> Self {
        Self { socket, timeout: TIMEOUT }
    }

    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    pub fn status(&self) -> Result<Status, Error> {
        self.request(&Request::Status)
    }

    pub fn set_limits(&self, limits: RateLimits) -> Result<(), Error> {
        self.request(&Request::SetLimits(limits))
    }

    /// Asks the guest to do without so many pages.
    pub fn set_balloon(&self, pages: u32) -> Result<(), Error> {
        self.request(&Request::SetBalloon(pages))
    }

    /// Gives the host back the pages that a booting guest has only zeroed. It stops the guest briefly.
    /// The last call has `is_booting` false.
    pub fn trim_boot_memory(&self, is_booting: bool) -> Result<(), Error> {
        self.request(&Request::TrimBootMemory { is_booting })
    }

    pub fn usage(&self) -> Result<Usage, Error> {
        self.request(&Request::Usage)
    }

    /// `index` is its place among the disks and drives.
    pub fn swap_drive(&self, index: usize, drive: DriveFile) -> Result<(), Error> {
        self.request(&Request::SwapDrive(index, drive))
    }

    /// Joins the guest's call to a stream socket, or else refuses it.
    pub fn complete_connect(
        &self,
        connect_request: ConnectRequest,
        socket: Option<Fd>,
    ) -> Result<(), Error> {
        self.request(&Request::CompleteConnect(connect_request, socket))
    }

    pub fn pause(&self) -> Result<(), Error> {
        self.request(&Request::Pause)
    }

    pub fn resume(&self) -> Result<(), Error> {
        self.request(&Request::Resume)
    }

    /// Says whether there was room for all of it. If not, none was taken.
    pub fn console_input(&self, bytes: Vec<u8>) -> Result<bool, Error> {
        self.request(&Request::ConsoleInput(bytes.into()))
    }

    /// An eventfd that is signalled after each write to the console's file. Watch it
    /// edge-triggered and never read it, so that any number of followers can share it.
    pub fn console_notifier(&self) -> Result<OwnedFd, Error> {
        Ok(self.request::<Fd>(&Request::ConsoleNotifier)?.into_owned()?)
    }

    pub fn lazy_memory(&self) -> Result<Option<LazyMemory>, Error> {
        self.request(&Request::LazyMemory)
    }

    /// Joins a stream socket to a vsock port in the guest, which gets `greeting` first. That waits
    /// while the guest has no driver. If nothing listens there, the VMM closes the socket.
    pub fn connect(&self, socket: Fd, port: u32, greeting: Vec<u8>) -> Result<(), Error> {
        self.request(&Request::Connect { socket, port, greeting: greeting.into() })
    }

    /// Does the same from now on with each connection to a TCP listener.
    pub fn forward(&self, listener: Fd, port: u32, greeting: Vec<u8>) -> Result<(), Error> {
        self.request(&Request::Forward { listener, port, greeting: greeting.into() })
    }

    /// Also gives the listeners of `forward`, in order.
    pub fn links(&self) -> Result<(Links, Vec<Fd>), Error> {
        self.request(&Request::Links)
    }

    /// Makes a paused machine a new instance, as a restore would, and runs it.
    pub fn relink(&self, links: Links) -> Result<(), Error> {
        self.request(&Request::Relink(links))
    }

    /// Plugs the network device into another link. The guest is not told.
    pub fn replace_uplink(&self, uplink: Uplink) -> Result<(), Error> {
        self.request(&Request::ReplaceUplink(uplink))
    }

    /// Tells the filter on outbound traffic which addresses the host has now.
    pub fn set_host_addresses(&self, addresses: Vec<Ipv4Addr>) -> Result<(), Error> {
        self.request(&Request::SetHostAddresses(addresses))
    }

    pub fn capture(&self, request: CaptureRequest) -> Result<(Captured, Capture), Error> {
        let channel = self.channel()?;
        Ok((channel.call(&Request::Capture(request))?, Capture(channel)))
    }

    /// Shortens the `capture` that follows. The machine runs on meanwhile.
    pub fn prepare_capture(&self) -> Result<(), Error> {
        self.request(&Request::PrepareCapture)
    }

    /// Returns once the instant is fixed, with a call that waits until the written pages are copied.
    /// `overlays` has a new one for each writable disk.
    pub fn begin_fork(
        &self,
        overlays: Vec<Overlay>,
    ) -> Result<Box<dyn FnOnce() -> Result<Forked, Error> + Send>, Error> {
        let channel = self.channel()?;
        match channel.call(&Request::BeginFork(overlays.clone())) {
            Ok(()) => Ok(Box::new(move || channel.answer())),
            // A VMM of 0.1.0 that has outlived an upgrade knows neither this request nor kinds.
            Err(Error::Refused(Refusal { kind: FailureKind::Unspecified, .. })) => {
                let forked: Forked = self.request(&Request::Fork(overlays))?;
                Ok(Box::new(move || Ok(forked)))
            }
            Err(error) => Err(error),
        }
    }

    fn request<T: DeserializeOwned>(&self, request: &Request) -> Result<T, Error> {
        self.channel()?.call(request)
    }

    fn channel(&self) -> Result<Channel, Error> {
        Channel::new(mvm_wire::connect(&self.socket)?, VERSION).with_timeout(self.timeout)
    }
}
