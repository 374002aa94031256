//! How the service drives a VMM.
//!
//! A VMM gets its `Order` on standard input, which is a socket, and exits if that closes before
//! `Start`. So a service that dies halfway leaves no process behind. From then on the VMM needs no
//! one, and serves one `Request` on each connection to its control socket.
//!
//! A VMM opens no path but `/dev/kvm`, the userfaultfd and its page map: the rest is sent to it.

mod client;
mod server;

use std::fs::File;
use std::os::unix::net::UnixListener;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

pub use self::client::{Capture, LazyMemory, Setup, Vmm};
pub use self::server::serve;
use crate::{CpuModel, MachineConfig, PageRange, PageSet};

const VERSION: u32 = 1;

/// Sent with every `Order`, in this order.
pub struct VmFiles {
    pub control: UnixListener,
    /// The guest's serial output is appended to it.
    pub console: File,
    /// An [`mvm_wire::ExitRecord`] is appended to it.
    pub exit: File,
}

pub struct BootFiles {
    pub kernel: File,
    pub initrd: Option<File>,
}

#[derive(Serialize, Deserialize)]
enum Order {
    /// Comes with [`BootFiles`].
    Boot { config: MachineConfig, cpu: CpuModel, cmdline: String },
    /// Comes with the base. Answered like `Request::LazyMemory` as soon as the memory is mapped,
    /// since restoring a vCPU can fault.
    Restore { state: ByteBuf, holes: Vec<PageRange> },
}

/// Answered once the machine runs, or with why it could not be built.
#[derive(Serialize, Deserialize)]
struct Start;

#[derive(Serialize, Deserialize)]
enum Request {
    IsPaused,
    Pause,
    Resume,
    ConsoleInput(ByteBuf),
    /// Answered with an eventfd that is signalled after each write to the console's file.
    ConsoleBell,
    /// Answered with the memory's address, its userfaultfd and its base.
    LazyMemory,
    /// Answered with `Captured`, and then those pages' bytes. The machine stays frozen until the
    /// caller closes the connection, or dies.
    Capture,
}

#[derive(Serialize, Deserialize)]
struct Captured {
    state: ByteBuf,
    pages: PageSet,
}
