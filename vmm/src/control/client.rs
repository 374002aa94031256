//! The caller's side of the control protocol. All calls block.

use std::io::{self, Write};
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
use crate::{BalloonStats, Limit};
use crate::{CaptureRequest, Captured, Forked, LazyMemory, Links, Overlay, Protection, RateLimits};
use crate::{CheckpointRequest, ConnectRequest, DiskChanges, DriveFile, Uplink, Usage};

/// How long a request may take. It is longer than the VMM waits for its vCPUs and devices to stop,
/// so that the VMM's own error arrives first.
const TIMEOUT: Duration = Duration::from_secs(60);
/// The same for a request that may write all of a disk's changes.
const DISK_TIMEOUT: Duration = Duration::from_secs(3600);

/// Runs `mvm-vmm` just to apply its sandbox, and returns the layers that it got on this host.
pub fn try_confinement(program: &Path) -> Result<Vec<Protection>, Error> {
    let output = Command::new(program).arg(TRY_CONFINEMENT).output()?;
    if !output.status.success() {
        let message = String::from_utf8_lossy(&output.stderr);
        return Err(Error::Refused(Refusal::new(FailureKind::Host, message.trim())));
    }
    frame::read(VERSION, &output.stdout[..])
}

/// The connection to a new VMM that does not run a machine yet. Dropping it before `detach` ends
/// the process.
///
/// The three setup messages can be sent without waiting, and are answered in order. An async caller
/// can poll the descriptor before it calls `answer`. A VMM that has failed reads no further
/// messages, and its answer says why.
pub struct Setup(Channel);

impl Setup {
    /// Starts `mvm-vmm` with `log` as its standard error, and returns its pid and a handle to it
    /// too. The VMM has its own process group, so it gets no signal from a terminal.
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

    /// Sends the first message, at any time before `load`. The answer is a [`super::Readiness`].
    pub fn prepare(&self, shape: &MachineShape, files: &VmFiles) -> Result<(), Error> {
        self.send(&(shape, files))
    }

    /// Sends the second message. The answer is an `Option<LazyMemory>`, which the caller must pass
    /// to a page handler.
    pub fn load(&self, request: &LoadRequest) -> Result<(), Error> {
        self.send(request)
    }

    /// Sends the third message. The answer comes once the machine is built, and it runs unless
    /// `paused`. Building may wait for a page, and then the handler's deadline applies.
    pub fn start(&self, links: Links, paused: bool) -> Result<(), Error> {
        self.send(&Start { links, paused })
    }

    /// Lets the VMM outlive this `Setup`, and so this process. Call it after `start`, and
    /// keep the `Setup` until `start` is answered.
    pub fn detach(&self) -> Result<(), Error> {
        match self.0.stream().write_all(&[0]).map_err(Error::from) {
            Err(Error::Closed) => Ok(()),
            other => other,
        }
    }

    /// Waits for the answer to the oldest message that has not been answered.
    pub fn answer<T: DeserializeOwned>(&self) -> Result<T, Error> {
        self.0.answer()
    }

    /// Sends a message. A closed socket is no error here, because `answer` then gives the VMM's
    /// reason.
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

/// A client of a running VMM. Each request opens a new connection to the control socket.
#[derive(Clone, Debug)]
pub struct Vmm {
    socket: PathBuf,
    timeout: Duration,
}

/// The open connection of a capture. Dropping it lets a machine that was held run on.
pub struct Capture(Channel);

impl Capture {
    /// Has the VMM remember this capture under `label`, so that the next can be relative to it.
    /// Call it once the capture is stored.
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

    /// Asks the guest to inflate or deflate its balloon to `pages`.
    pub fn set_balloon(&self, pages: u32) -> Result<(), Error> {
        self.request(&Request::SetBalloon(pages))
    }

    /// Frees the pages that a booting guest has only zeroed, which stops the guest briefly. Pass
    /// false for `is_booting` in the last call.
    pub fn trim_boot_memory(&self, is_booting: bool) -> Result<(), Error> {
        self.request(&Request::TrimBootMemory { is_booting })
    }

    /// Has a booted VM note where its memory has data, which shortens its first capture.
    pub fn survey_boot_memory(&self) -> Result<(), Error> {
        self.request(&Request::SurveyBootMemory)
    }

    /// Returns once a fork has all of its parent's pages, which each capture of it needs.
    pub fn wait_until_filled(&self) -> Result<(), Error> {
        self.request(&Request::WaitUntilFilled)
    }

    /// The I/O counters of the disks and the network.
    pub fn usage(&self) -> Result<Usage, Error> {
        self.request(&Request::Usage)
    }

    /// Puts another file behind a block device. `index` counts the disks and then the drives.
    pub fn swap_drive(&self, index: usize, drive: DriveFile) -> Result<(), Error> {
        self.request(&Request::SwapDrive(index, drive))
    }

    /// Joins a vsock connection that the guest has asked for to a stream socket, or refuses it for
    /// `None`.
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

    /// Queues input for the serial console. Returns false, and queues nothing, if it does not all
    /// fit.
    pub fn console_input(&self, bytes: Vec<u8>) -> Result<bool, Error> {
        self.request(&Request::ConsoleInput(bytes.into()))
    }

    /// An eventfd that is signalled after each write to the console's file. Watch it
    /// edge-triggered and never read it, so that any number of followers can share it.
    pub fn console_notifier(&self) -> Result<OwnedFd, Error> {
        Ok(self.request::<Fd>(&Request::ConsoleNotifier)?.into_owned()?)
    }

    /// The userfaultfd and the bases that a new page handler needs, if the VM has a stored base.
    pub fn lazy_memory(&self) -> Result<Option<LazyMemory>, Error> {
        self.request(&Request::LazyMemory)
    }

    /// Joins a stream socket to a vsock port in the guest, which receives `greeting` first. The
    /// connection waits while the guest has no driver. If nothing listens on the port, the VMM
    /// closes the socket.
    pub fn connect(&self, socket: Fd, port: u32, greeting: Vec<u8>) -> Result<(), Error> {
        self.request(&Request::Connect {
            socket,
            port,
            greeting: greeting.into(),
            is_client: false,
        })
    }

    /// Like `connect`, for a user's connection, which counts in `Status::clients`.
    pub fn connect_client(&self, socket: Fd, port: u32, greeting: Vec<u8>) -> Result<(), Error> {
        self.request(&Request::Connect { socket, port, greeting: greeting.into(), is_client: true })
    }

    /// Has the VMM append the output frames that the agent sends on `connection` to the log.
    pub fn record_output(&self, connection: Fd) -> Result<(), Error> {
        self.request(&Request::RecordOutput(connection))
    }

    /// From now on, joins each connection to a TCP listener to a vsock port, as `connect` does.
    pub fn forward(&self, listener: Fd, port: u32, greeting: Vec<u8>) -> Result<(), Error> {
        self.request(&Request::Forward { listener, port, greeting: greeting.into() })
    }

    /// From now on, relays the datagrams of a UDP socket over a connection to a vsock port, which
    /// receives `greeting` first.
    pub fn forward_datagrams(&self, socket: Fd, port: u32, greeting: Vec<u8>) -> Result<(), Error> {
        self.request(&Request::ForwardDatagrams { socket, port, greeting: greeting.into() })
    }

    /// Joins a stream socket to a TCP port of the guest, over its network device. Returns whether the
    /// guest has accepted. With `is_client`, the connection counts in `Status::clients`.
    pub fn connect_tcp(&self, socket: Fd, port: u16, is_client: bool) -> Result<bool, Error> {
        self.request(&Request::ConnectTcp { socket, port, is_client })
    }

    /// From now on, joins each connection to a TCP listener to a port, as `connect_tcp` does.
    pub fn forward_tcp(&self, listener: Fd, port: u16) -> Result<(), Error> {
        self.request(&Request::ForwardTcp { listener, port })
    }

    /// Replaces what the metadata service gives.
    pub fn set_metadata(&self, bytes: Vec<u8>) -> Result<(), Error> {
        self.request(&Request::SetMetadata(bytes.into()))
    }

    /// Sets the limits towards and from the guest, for one of `Links::more_interfaces`.
    pub fn set_interface_limits(&self, index: usize, limits: [Limit; 2]) -> Result<(), Error> {
        self.request(&Request::SetInterfaceLimits(index, limits))
    }

    pub fn balloon_stats(&self) -> Result<BalloonStats, Error> {
        self.request(&Request::BalloonStats)
    }

    /// Sets how often the guest is asked for the balloon's statistics, and asks it now.
    pub fn set_balloon_stats_interval(&self, seconds: u32) -> Result<(), Error> {
        self.request(&Request::SetBalloonStatsInterval(seconds))
    }

    pub fn press_ctrl_alt_del(&self) -> Result<(), Error> {
        self.request(&Request::PressCtrlAltDel)
    }

    /// The machine's links, and the sockets that it has been given to forward,
    /// in order. A VM that replaces this one takes them over.
    pub fn links(&self) -> Result<(Links, Vec<Fd>), Error> {
        self.request(&Request::Links)
    }

    /// Gives a paused machine a new identity and new links, as a restore would, and resumes it.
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

    /// Captures the machine for a snapshot. Keep the [`Capture`] until the pages have been read.
    pub fn capture(&self, request: CaptureRequest) -> Result<(Captured, Capture), Error> {
        let channel = self.channel()?;
        Ok((channel.call(&Request::Capture(request))?, Capture(channel)))
    }

    /// Does the part of a capture that needs no pause, which shortens the `capture` that follows.
    pub fn prepare_capture(&self) -> Result<(), Error> {
        self.request(&Request::PrepareCapture)
    }

    /// Makes all writes to the disks durable. That takes as long as the host's disk needs.
    pub fn flush_disks(self) -> Result<(), Error> {
        self.with_timeout(DISK_TIMEOUT).request(&Request::FlushDisks)
    }

    /// Seals one disk's overlay, and returns what the store lacks of that disk.
    pub fn checkpoint(self, request: CheckpointRequest) -> Result<DiskChanges, Error> {
        self.with_timeout(DISK_TIMEOUT).request(&Request::Checkpoint(request))
    }

    /// Captures the machine for a fork. `overlays` has a new overlay for each writable disk.
    pub fn fork(&self, overlays: Vec<Overlay>) -> Result<Forked, Error> {
        self.request(&Request::Fork(overlays))
    }

    fn request<T: DeserializeOwned>(&self, request: &Request) -> Result<T, Error> {
        self.channel()?.call(request)
    }

    fn channel(&self) -> Result<Channel, Error> {
        Channel::new(mvm_wire::connect(&self.socket)?, VERSION).with_timeout(self.timeout)
    }
}
