//! How the service drives a VMM.
//!
//! A VMM gets its `Order` on standard input, which is a socket, and exits if that closes before
//! `Start`. So a service that dies halfway leaves no process behind. From then on the VMM needs no
//! one, and serves one `Request` on each connection to its control socket.
//!
//! A VMM opens no path but `/dev/kvm`, the userfaultfd and its page map: the rest is sent to it.

mod client;
mod server;

use mvm_wire::Fd;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

pub use self::client::{Capture, Setup, Vmm};
pub use self::server::serve;
use crate::{CpuModel, DiskFiles, MachineConfig, PageRange, PageSet, Uplink};

const VERSION: u32 = 1;

/// Answered like `Request::LazyMemory` as soon as the bases are mapped, since restoring a vCPU can
/// fault.
#[derive(Serialize, Deserialize)]
pub struct Order {
    pub source: Source,
    pub files: VmFiles,
    pub disks: Vec<DiskFiles>,
    pub mac: [u8; 6],
    pub uplink: Option<Uplink>,
    /// For the agent. It is kept in the VMM's memory, and nowhere else on the host.
    #[serde(with = "serde_bytes")]
    pub metadata: Vec<u8>,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Source {
    Boot {
        config: MachineConfig,
        cpu: CpuModel,
        kernel: Fd,
        initrd: Option<Fd>,
        cmdline: String,
        has_agent: bool,
    },
    Restore {
        /// An encoded [`crate::MachineState`].
        #[serde(with = "serde_bytes")]
        state: Vec<u8>,
        base: Fd,
        /// Ranges of the base that are known to be zero.
        holes: Vec<PageRange>,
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

/// Answered once the machine runs, or with why it could not be built.
#[derive(Serialize, Deserialize)]
struct Start;

#[derive(Serialize, Deserialize)]
enum Request {
    Activity,
    Pause,
    Resume,
    ConsoleInput(ByteBuf),
    /// Answered with an eventfd that is signalled after each write to the console's file.
    ConsoleBell,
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
    /// Answered with `Captured`, a `DiskChanges` for each writable disk, and then the bytes of the
    /// memory's pages. The machine stays frozen until the caller closes the connection, or dies.
    Capture,
}

#[derive(Serialize, Deserialize)]
struct Captured {
    state: ByteBuf,
    pages: PageSet,
    writable_disks: usize,
}
