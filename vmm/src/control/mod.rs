//! How the service drives a VMM.
//!
//! A VMM gets its `MachineShape` and then its `LoadRequest` on standard input, which is a socket, and exits if
//! that closes before `Start`. So a service that dies halfway leaves no process behind. From then on
//! the VMM needs no one, and serves one `Request` on each connection to its control socket.
//!
//! A VMM opens no path but `/dev/kvm`, the userfaultfd and its page map: the rest is sent to it.

mod client;
mod server;

use std::net::Ipv4Addr;

use mvm_wire::Fd;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

pub use self::client::{Capture, Setup, Vmm, try_confinement};
pub use self::server::serve;
use crate::{Backing, CaptureRequest, CpuModel, DiskFiles, Links, MachineConfig, Overlay};
use crate::{
    BootProtocol, ConnectRequest, DeviceConfig, DriveFile, Protection, RateLimits, Uplink,
};

pub const VERSION: u32 = 1;
/// Counts the additions to this version. 1 added `ReplaceUplink` and `SetHostAddresses`.
pub const REVISION: u32 = 1;
/// With this argument, the program only confines itself, and prints the layers that it got.
const TRY_CONFINEMENT: &str = "--try-confinement";
/// With this argument, a confined VMM has every layer but the system call filter.
const NO_SECCOMP: &str = "--no-seccomp";

/// All of a machine that can be built before it is known what will run on it.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MachineShape {
    pub config: MachineConfig,
    pub cpu: CpuModel,
    pub is_confined: bool,
}

/// The answer to a `MachineShape`.
#[derive(Serialize, Deserialize)]
pub struct Readiness {
    pub protections: Vec<Protection>,
    /// If it has none, it cannot get one later.
    pub has_userfaultfd: bool,
}

/// Answered like `Request::LazyMemory` as soon as the bases are mapped, since restoring a vCPU can
/// fault.
#[derive(Serialize, Deserialize)]
pub struct LoadRequest {
    pub source: Source,
    pub disks: Vec<DiskFiles>,
    pub drives: Vec<DriveFile>,
    pub links: Links,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Source {
    Boot {
        kernel: Fd,
        initrd: Option<Fd>,
        cmdline: String,
        #[serde(default)]
        protocol: BootProtocol,
        #[serde(rename = "fittings")]
        device_config: DeviceConfig,
    },
    Restore {
        /// An encoded [`crate::MachineState`].
        #[serde(with = "serde_bytes")]
        state: Vec<u8>,
        memory: Backing,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub struct VmFiles {
    /// A listening Unix socket.
    pub control: Fd,
    /// The guest's serial output is appended to it.
    pub console: Fd,
    /// An [`mvm_wire::ExitRecord`] is appended to it.
    pub exit: Fd,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Activity {
    Running,
    Paused,
    /// It will run again when a capture lets go of it.
    Frozen,
}

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub activity: Activity,
    pub limits: RateLimits,
    /// How many pages the guest is asked to do without, if it has a balloon.
    pub balloon: Option<u32>,
    /// Which requests the VMM knows, since it can outlive an upgrade. The first release's reads as 0.
    #[serde(default)]
    pub revision: u32,
}

/// Answered once the machine is built and runs, or with why not.
#[derive(Serialize, Deserialize)]
pub struct Start {
    pub paused: bool,
    /// The VMM ends when its standard input does.
    pub is_tied: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    Status,
    SetLimits(RateLimits),
    SetBalloon(u32),
    TrimBootMemory {
        is_booting: bool,
    },
    Usage,
    /// By its place among the disks and drives.
    SwapDrive(usize, DriveFile),
    #[serde(rename = "Answer")]
    CompleteConnect(ConnectRequest, Option<Fd>),
    Pause,
    Resume,
    ConsoleInput(ByteBuf),
    /// Answered with an eventfd that is signalled after each write to the console's file.
    #[serde(rename = "ConsoleBell")]
    ConsoleNotifier,
    /// Answered with an `Option<LazyMemory>`.
    LazyMemory,
    Connect {
        socket: Fd,
        port: u32,
        greeting: ByteBuf,
    },
    Forward {
        listener: Fd,
        port: u32,
        greeting: ByteBuf,
    },
    /// Answered with the `Links`, and the listeners that are forwarded.
    Links,
    /// Makes a paused machine a new instance, and runs it.
    Relink(Links),
    /// Plugs the network device of a machine that may be running into another link.
    ReplaceUplink(Uplink),
    /// Renews `Egress::host_addresses`.
    SetHostAddresses(Vec<Ipv4Addr>),
    /// Answered with `Captured`. A label may follow, to keep the capture under, and is answered too.
    /// A machine that is held stays frozen until the caller closes the connection, or dies.
    Capture(CaptureRequest),
    /// Answered with `Forked`.
    Fork(Vec<Overlay>),
    /// Like `Fork`, but first answered with `()` when the machine runs again and the copying begins.
    BeginFork(Vec<Overlay>),
    /// Does the part of a snapshot's work that needs no pause.
    PrepareCapture,
}
