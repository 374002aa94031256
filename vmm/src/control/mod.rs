//! The protocol with which the daemon, or `mvm firecracker`, controls a VMM.
//!
//! A new VMM reads three messages from its standard input, which is a socket: a `MachineShape` with
//! its `VmFiles`, a `LoadRequest`, and `Start`. One more byte then tells it that the daemon has
//! recorded the VM. It exits if the socket closes without that byte or before the machine is built,
//! so a daemon that dies halfway leaves no process behind. Otherwise the VMM runs on its own, and
//! serves one `Request` on each connection to its control socket.
//!
//! A VMM opens no path but `/dev/kvm`, the userfaultfd and its page map. All other files are sent
//! to it as descriptors.
//!
//! A VMM can outlive an upgrade, and messages carry the names of fields and variants. So a renamed
//! field or variant keeps its old name with `serde(rename)`.

mod client;
mod output;
mod prefault;
mod server;
mod setup;
mod tie;

use std::net::Ipv4Addr;
use std::time::Duration;

use mvm_wire::Fd;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

pub use self::client::{Capture, Setup, Vmm, try_confinement};
pub use self::setup::serve;
use crate::{Backing, CaptureRequest, Clients, CpuModel, DiskFiles, Links, MachineConfig, Overlay};
use crate::{
    BootProtocol, CheckpointRequest, ConnectRequest, DeviceConfig, DriveFile, Limit,
    MachineOptions, Protection, RateLimits, Uplink,
};

/// The version of the protocol, which each message carries.
pub const VERSION: u32 = 1;
/// Counts the compatible additions to `VERSION`. Revision 1 added `ReplaceUplink` and
/// `SetHostAddresses`. Revision 2 added `Uplink::OffloadTap`, `SurveyBootMemory` and
/// `WaitUntilFilled`. Revision 3 added `RecordOutput`, `ForwardDatagrams`, `FlushDisks`, `Checkpoint`,
/// `Status::clients` and the log's index. Revision 4 added `Links::local`, `ConnectTcp`, `ForwardTcp` and
/// the requests after those.
pub const REVISION: u32 = 4;
/// With this argument, the program only confines itself, and prints the layers that it got.
const TRY_CONFINEMENT: &str = "--try-confinement";
/// With this argument, a confined VMM has every layer but the system call filter.
const NO_SECCOMP: &str = "--no-seccomp";

/// The first setup message: all that a VMM needs to build a machine before it knows what will run
/// on it.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MachineShape {
    pub config: MachineConfig,
    pub cpu: CpuModel,
    /// Whether the VMM applies its sandbox.
    pub is_confined: bool,
    #[serde(default)]
    pub options: MachineOptions,
}

/// The answer to a `MachineShape`.
#[derive(Serialize, Deserialize)]
pub struct Readiness {
    /// The layers of the sandbox that are in force.
    pub protections: Vec<Protection>,
    /// Whether the VMM can restore from a stored base. A confined VMM cannot open a userfaultfd
    /// later.
    pub has_userfaultfd: bool,
}

/// The second setup message: what to run.
///
/// The VMM answers with an `Option<LazyMemory>` as soon as the bases are mapped. It does so before
/// it restores the vCPUs, because that can cause a page fault which the handler must serve.
#[derive(Serialize, Deserialize)]
pub struct LoadRequest {
    pub source: Source,
    /// The disks that snapshots include.
    pub disks: Vec<DiskFiles>,
    /// Host files that are written in place. The guest sees them after `disks`.
    pub drives: Vec<DriveFile>,
    /// How long a fork may wait for a page of its parent's.
    #[serde(default)]
    pub fault_timeout: Option<Duration>,
    /// The log of the VM's earlier VMM, which takes the place of the one in [`VmFiles`].
    #[serde(default)]
    pub log: Option<LogFiles>,
}

/// A log and its index, both open for appending.
#[derive(Clone, Serialize, Deserialize)]
pub struct LogFiles {
    pub log: Fd,
    pub index: Fd,
}

/// Whether a machine boots a kernel or continues from a saved state.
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
    /// Like `Restore`, but the caller finds a page handler for `LazyMemory::external_ram`.
    RestoreExternally {
        #[serde(with = "serde_bytes")]
        state: Vec<u8>,
    },
}

/// The files through which a VMM is reached and reports. They come with the `MachineShape`.
#[derive(Clone, Serialize, Deserialize)]
pub struct VmFiles {
    /// The control socket: a Unix socket that is listening already.
    pub control: Fd,
    /// The file to which the guest's output is appended.
    pub console: Fd,
    /// The file to which a [`crate::LogEntry`] is appended for each run of that output.
    #[serde(default)]
    pub console_index: Option<Fd>,
    /// The file to which an [`mvm_wire::ExitRecord`] is appended when the VM ends.
    pub exit: Fd,
}

/// Whether a machine's vCPUs run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Activity {
    Running,
    Paused,
    /// A capture has stopped the machine, which will run again when the capture ends.
    Frozen,
}

/// The answer to `Request::Status`.
#[derive(Serialize, Deserialize)]
pub struct Status {
    pub activity: Activity,
    pub limits: RateLimits,
    /// The balloon's target size in pages, or `None` if the machine has no balloon.
    pub balloon: Option<u32>,
    /// The VMM's [`REVISION`], which tells which requests it knows. A VMM of 0.1.0 sends none,
    /// which reads as 0.
    #[serde(default)]
    pub revision: u32,
    /// Whether the VM is a fork that has waited over a second for a page of its parent's.
    #[serde(default)]
    pub is_stalled_on_parent: bool,
    /// A VMM before revision 3 does not count its clients, and seems to have none.
    #[serde(default)]
    pub clients: Clients,
}

impl Status {
    /// Whether the VMM knows `ReplaceUplink` and `SetHostAddresses`, and tells remote clients apart.
    pub fn has_changeable_links(&self) -> bool {
        self.revision >= 1
    }

    pub fn has_offload_taps(&self) -> bool {
        self.revision >= 2
    }

    /// Whether a fork may start before it has all its pages, and knows `WaitUntilFilled`.
    pub fn fills_lazily(&self) -> bool {
        self.revision >= 2
    }

    pub fn relays_datagrams(&self) -> bool {
        self.revision >= 3
    }

    pub fn has_local_services(&self) -> bool {
        self.revision >= 4
    }
}

/// The third setup message, which may come long after the second. The guest's clocks start from
/// their saved values only now. The VMM answers once the machine is built, or with the reason why
/// it could not be.
#[derive(Serialize, Deserialize)]
pub struct Start {
    pub links: Links,
    /// Whether the vCPUs wait for a `Request::Resume`.
    pub paused: bool,
}

/// A request on the control socket. The methods of [`Vmm`] describe each one.
#[derive(Serialize, Deserialize)]
pub enum Request {
    Status,
    SetLimits(RateLimits),
    SetBalloon(u32),
    TrimBootMemory {
        is_booting: bool,
    },
    SurveyBootMemory,
    Usage,
    /// Replaces the drive at this index among the disks and drives.
    SwapDrive(usize, DriveFile),
    /// Accepts a vsock connection that the guest has asked for, or refuses it if there is no
    /// socket.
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
        #[serde(default)]
        is_client: bool,
    },
    Forward {
        listener: Fd,
        port: u32,
        greeting: ByteBuf,
    },
    ForwardDatagrams {
        socket: Fd,
        port: u32,
        greeting: ByteBuf,
    },
    RecordOutput(Fd),
    /// Answered with the `Links`, and the listeners that are forwarded.
    Links,
    /// Gives a paused machine a new identity and new links, and resumes it.
    Relink(Links),
    /// Connects the network device to another link. The machine may be running.
    ReplaceUplink(Uplink),
    /// Replaces `Egress::host_addresses`.
    SetHostAddresses(Vec<Ipv4Addr>),
    /// Answered with `Captured`. The caller may then send a label to keep the capture under, which
    /// is answered too. With `hold`, the machine stays frozen until the caller closes the
    /// connection or dies.
    Capture(CaptureRequest),
    /// Answered with `Forked`.
    Fork(Vec<Overlay>),
    /// Does the part of a snapshot's work that needs no pause.
    PrepareCapture,
    /// Answered once a fork has all of its parent's pages.
    WaitUntilFilled,
    /// Does for each writable disk what a flush by the guest does. The machine may be frozen.
    FlushDisks,
    /// Answered with `DiskChanges`.
    Checkpoint(CheckpointRequest),
    /// Answered with whether the guest has accepted.
    ConnectTcp {
        socket: Fd,
        port: u16,
        is_client: bool,
    },
    ForwardTcp {
        listener: Fd,
        port: u16,
    },
    SetMetadata(ByteBuf),
    /// Sets the limits of one of `Links::more_interfaces`.
    SetInterfaceLimits(usize, [Limit; 2]),
    /// Answered with `BalloonStats`.
    BalloonStats,
    SetBalloonStatsInterval(u32),
    PressCtrlAltDel,
}
