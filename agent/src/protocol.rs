//! The messages between the host and the agent. Each vsock connection carries one request.
//!
//! Every snapshot contains the agent that its guest booted with. So later hosts must keep speaking
//! this version of the protocol: serialized names cannot change, and a new field needs a default.

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::time::Duration;

use ipnet::Ipv4Net;
use mvm_wire::stream::WindowSize;
use serde::{Deserialize, Serialize};

/// The protocol version in the header of every message.
pub const VERSION: u32 = 1;
/// Counts the backward-compatible additions to [`VERSION`]. The host and the agent exchange their
/// revisions during [`Request::Identify`]. A side that sends none has revision 0.
pub const REVISION: u32 = 3;
/// The vsock port on which the agent accepts requests.
pub const PORT: u32 = 1;
/// The vsock port for clients that are not on the host's loopback. It accepts only
/// [`Request::Connect`], [`Request::Datagrams`] and [`Probe::Port`], and connects from an address
/// that servers in the guest do not treat as local. The agent of 0.1.0 does not listen here.
pub const REMOTE_PORT: u32 = 2;
/// The argument that makes `mvm-agent` serve only [`REMOTE_PORT`]. The host starts such a process
/// in a guest whose own agent is too old to serve that port.
pub const FORWARD_REMOTE: &str = "forward-remote";

/// The folder of the initramfs that holds the kernel's modules. Their names sort in loading order.
pub const MODULES: &str = "modules";
/// The folder in a volume's file system that holds the volume's files.
pub const VOLUME_FOLDER: &str = "data";

/// A request from the host to the agent.
///
/// The reply is `()` unless the variant says otherwise. A request that is followed by
/// [frames](mvm_wire::stream) gets no reply, so that the host can connect a client's socket
/// directly to the guest.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Mounts the root file system. This is the first request after a boot.
    Boot(Boot),
    /// Takes the place of `Boot` on a writable layer that an earlier boot has left, cleanly or not.
    /// The agent reads that boot's settings from the layer, so the VM must have the same disks in
    /// the same order. From revision 2.
    BootAgain,
    /// Gives the guest its identity. This follows `Boot`, and is the first request to a clone. The
    /// agent replies with a series of [`Step`]s.
    Identify(Identity),
    /// Starts the main command, with its output in the log. The VM ends when the command ends.
    Start,
    /// Like `Start`, but the command's input and output travel as frames on this connection.
    Attach { terminal: Option<WindowSize> },
    /// Runs another command, whose input and output travel as frames on this connection.
    Exec(Exec),
    /// Runs a readiness check. If the check fails, the request is refused with the reason.
    Probe(Probe),
    /// Prepares the guest for a capture: runs the `pre-snapshot` hook and freezes its processes.
    ///
    /// The agent undoes this when the host sends `()`, which gets a reply, or when the connection
    /// ends. In a clone, `Identify` undoes it.
    #[serde(rename = "Seal")]
    Quiesce,
    /// Forwards the rest of this connection to a TCP port in the guest. There is no reply.
    Connect { port: u16 },
    /// Sends an [archive](crate::archive) of a path to the host, as frames.
    CopyOut { path: PathBuf },
    /// Receives an [archive](crate::archive) as frames, and unpacks it at `path`. If `path` is a
    /// folder, the copy is put inside it under `name`.
    CopyIn { path: PathBuf, name: Option<PathBuf> },
    /// Replies with [`Boot::image_config`], and then sends a tar of the root file system as frames.
    /// The guest's processes are frozen meanwhile.
    Export,
    /// Waits for the guest to ask for a [`GuestAction`], and replies with it. The host then sends
    /// the action's [`Outcome`].
    #[serde(rename = "Wishes")]
    NextAction,
    /// Sends a signal to the main command alone. `None` means the image's stop signal. If no main
    /// command runs, the VM ends cleanly: with status 0 for `None`, and otherwise with 128 plus the
    /// signal's number. From revision 2.
    Signal(Option<u8>),
    /// Replies with the current [`Health`] at once, and again at each change. It is refused if the
    /// image has no health check. From revision 2.
    WatchHealth,
    /// Carries [datagrams](mvm_wire::datagram) to and from a UDP port in the guest, on the rest of
    /// this connection. There is no reply. From revision 2.
    Datagrams { port: u16 },
    /// Sets [`Identity::authority`] in a guest that has its identity. From revision 3.
    Trust(String),
}

/// What the image's health check has shown so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Health {
    Starting,
    Healthy,
    Unhealthy,
}

/// Something that a guest can ask the host to do with the guest's own VM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum GuestAction {
    Snapshot,
    Fork,
}

/// The result of a [`GuestAction`]: the snapshot's id or the child's name, or an error message.
pub type Outcome = Result<String, String>;

/// The settings that a guest gets once, at boot, and that its clones inherit.
#[derive(Debug, Serialize, Deserialize)]
pub struct Boot {
    /// How to mount each added disk, in order. These follow the image and the writable layer, and
    /// the [modules disk](mvm_wire::modules_disk) follows them.
    pub mounts: Vec<Mount>,
    /// The main command. Its environment, folder and user are the defaults for other commands.
    pub main: Command,
    /// The image's configuration. The agent returns it at `Export`, so that a clone can be
    /// committed without its original image.
    pub image_config: String,
    /// The name or number of the signal that asks the main command to end. The default is SIGTERM.
    #[serde(default)]
    pub stop_signal: Option<String>,
    /// The paths that get an anonymous volume, unless one of `mounts` is there.
    #[serde(default)]
    pub volumes: Vec<PathBuf>,
    #[serde(default)]
    pub health_check: Option<HealthCheck>,
}

/// A command that shows whether the main command works, and Docker's settings for running it.
#[derive(Debug, Serialize, Deserialize)]
pub struct HealthCheck {
    pub arguments: Vec<String>,
    pub interval: Duration,
    pub timeout: Duration,
    pub start_period: Duration,
    pub start_interval: Duration,
    pub retries: u32,
}

/// Where and how an added disk is mounted.
#[derive(Debug, Serialize, Deserialize)]
pub struct Mount {
    /// The mount point. With `None`, the agent does not mount the disk.
    pub path: Option<PathBuf>,
    pub read_only: bool,
    /// Whether the disk is a named volume: an ext4 with a journal, of which the guest sees only the
    /// folder [`VOLUME_FOLDER`]. Its device must be writable even if the mount is not, so that the
    /// journal can be replayed.
    #[serde(default)]
    pub is_volume: bool,
}

/// A command to run in the guest.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Command {
    /// The program, followed by its arguments.
    pub arguments: Vec<String>,
    /// Environment variables. If a name is repeated, the last value is used.
    pub environment: Vec<(String, String)>,
    /// The working directory.
    pub folder: Option<PathBuf>,
    /// `USER[:GROUP]`, each a name or a number.
    pub user: Option<String>,
}

/// The arguments of [`Request::Exec`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Exec {
    pub command: Command,
    /// The size of the pseudo-terminal to run the command on. With `None`, it gets pipes.
    pub terminal: Option<WindowSize>,
    /// How long the command may run before it is killed.
    pub timeout: Option<Duration>,
}

/// A check of whether the guest is ready.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Probe {
    /// Passes if a TCP connection to this port succeeds.
    Port(u16),
    /// Passes if `/bin/sh -c` runs this script with exit status 0.
    Command(String),
}

/// The settings that belong to one VM, and that a clone must not inherit from its parent.
#[derive(Debug, Serialize, Deserialize)]
pub struct Identity {
    /// Random bytes with which to reseed the kernel's random number generator.
    #[serde(with = "serde_bytes")]
    pub entropy: Vec<u8>,
    pub host_name: String,
    pub network: Option<Network>,
    /// How long each hook may run.
    pub hook_timeout: Duration,
    /// The actions that this guest may ask the host for.
    pub allowed: Vec<GuestAction>,
    /// The host's [`REVISION`].
    #[serde(default)]
    pub revision: u32,
    /// Whether the host keeps this connection after [`Step::Done`], to record the main command's
    /// output. The agent then sends `Output` and `Error` [frames](mvm_wire::stream) on it. An empty
    /// `Output` asks the host for an `InputTaken`, once all that came before it is in the log.
    ///
    /// Without this, or once the connection has ended, the output goes to the serial console. From
    /// revision 2.
    #[serde(default)]
    pub records_output: bool,
    /// Whether this is the same VM waking from sleep, which keeps its `boot_id`. From revision 2.
    #[serde(default)]
    pub is_wake: bool,
    /// The certificate of the authority that the guest is to trust, in PEM form. From revision 3.
    #[serde(default)]
    pub authority: Option<String>,
}

/// The configuration of the guest's `eth0`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Network {
    pub mac: [u8; 6],
    pub mtu: u16,
    /// The address and its subnet. With `None`, the guest configures its address itself.
    pub address: Option<Ipv4Net>,
    pub gateway: Option<Ipv4Addr>,
    pub resolvers: Vec<Ipv4Addr>,
}

/// A message that the agent sends while it handles [`Request::Identify`].
#[derive(Debug, Serialize, Deserialize)]
pub enum Step {
    /// Asks for the time. The host answers with the `Duration` since the Unix epoch.
    WhatTime,
    /// The guest has its identity, and any `post-restore` hook has succeeded.
    Done,
    /// The agent's [`REVISION`]. From revision 1, this is the first step.
    Revision(u32),
    /// The `post-restore` hook is about to run. From revision 1.
    HookBegins,
}
