//! What the host asks of the agent: one request on each vsock connection.
//!
//! An agent lives on in every snapshot of its guest. So a later host must still speak this version,
//! and what it adds needs a default.

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::time::Duration;

use ipnet::Ipv4Net;
use mvm_wire::stream::WindowSize;
use serde::{Deserialize, Serialize};

pub const VERSION: u32 = 1;
/// Counts the additions to [`VERSION`]. Host and agent tell each other theirs during `Identify`, and
/// one that tells none has revision 0.
pub const REVISION: u32 = 1;
pub const PORT: u32 = 1;
/// Takes only [`Request::Connect`] and [`Probe::Port`], and makes the connection as a remote client.
/// The first release's agent does not listen here.
pub const REMOTE_PORT: u32 = 2;
/// With this argument, `mvm-agent` serves only [`REMOTE_PORT`], beside an agent that does not.
pub const FORWARD_REMOTE: &str = "forward-remote";

/// Where the initramfs has the kernel's modules, named so that they sort in loading order.
pub const MODULES: &str = "modules";

/// Each is answered with `()`, unless it says otherwise. Those that [frames](mvm_wire::stream) follow
/// get no answer, so the host can join a client's own socket to the guest and step aside.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Mounts the root. It is the first request after a boot.
    Boot(Boot),
    /// Answered with a [`Step`] at a time. It follows `Boot`, and is the first request to a clone.
    Identify(Identity),
    /// Starts the main command on the console. The VM ends when that does.
    Start,
    /// Like `Start`, with its streams as frames.
    Attach { terminal: Option<WindowSize> },
    /// Runs a command, with its streams as frames.
    Exec(Exec),
    /// Refused with the reason, unless the check passes.
    Probe(Probe),
    /// Prepares for a snapshot, and freezes the guest's processes. That is undone at the next message,
    /// which is `()` and is answered, or when the connection ends. In a clone, `Identify` undoes it.
    #[serde(rename = "Seal")]
    Quiesce,
    /// Not answered: from here on the connection leads to this TCP port.
    Connect { port: u16 },
    /// Sends an [archive](crate::archive) of a path as frames.
    CopyOut { path: PathBuf },
    /// Takes such an archive as frames.
    CopyIn { path: PathBuf, name: Option<PathBuf> },
    /// Answered with [`Boot::image_config`]. Then it sends a tar of the root as frames, while the
    /// guest's processes are frozen.
    Export,
    /// Answered with the guest's next [`GuestAction`]. The host sends what came of it, as an [`Outcome`].
    #[serde(rename = "Wishes")]
    NextAction,
}

/// What a guest can ask for itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum GuestAction {
    Snapshot,
    Fork,
}

/// The snapshot's id or the child's name, or else why there is none.
pub type Outcome = Result<String, String>;

#[derive(Debug, Serialize, Deserialize)]
pub struct Boot {
    /// For each disk after the image and the writable layer, in order.
    pub mounts: Vec<Mount>,
    /// All but its arguments is the default for other commands too.
    pub main: Command,
    /// Kept for `Export`, so that a clone needs no image.
    pub image_config: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Mount {
    /// `None` leaves the disk to the guest.
    pub path: Option<PathBuf>,
    pub read_only: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Command {
    pub arguments: Vec<String>,
    /// A later value of a name wins.
    pub environment: Vec<(String, String)>,
    pub folder: Option<PathBuf>,
    /// `USER[:GROUP]`, each a name or a number.
    pub user: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Exec {
    pub command: Command,
    pub terminal: Option<WindowSize>,
    pub timeout: Option<Duration>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Probe {
    Port(u16),
    /// For `/bin/sh -c`.
    Command(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Identity {
    #[serde(with = "serde_bytes")]
    pub entropy: Vec<u8>,
    pub host_name: String,
    pub network: Option<Network>,
    pub hook_timeout: Duration,
    /// The wishes that the host will listen to.
    pub allowed: Vec<GuestAction>,
    /// The host's [`REVISION`].
    #[serde(default)]
    pub revision: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Network {
    pub mac: [u8; 6],
    pub mtu: u16,
    /// `None` leaves that to the guest.
    pub address: Option<Ipv4Net>,
    pub gateway: Option<Ipv4Addr>,
    pub resolvers: Vec<Ipv4Addr>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Step {
    /// The host sends the `Duration` since the Unix epoch.
    WhatTime,
    Done,
    /// The agent's [`REVISION`]. From revision 1, this is the first step.
    Revision(u32),
    /// The `post-restore` hook is about to run. From revision 1.
    HookBegins,
}
