//! The page handler, which serves guests' page faults from a store through userfaultfd. One handler
//! process serves all the VMs of a host.
//!
//! All VMs that use one page map share its *base*, a sparse shared-memory file. The handler fills
//! the base with verified pages, and maps them into whichever VM faults. It keeps no state that a
//! later handler needs, so it can be killed at any time. This crate knows nothing of KVM.
//!
//! To follow a fault, start in `guest`, which reads it. `base` fetches the page, `mapping` picks
//! what to map, and `uffd` makes the system calls.

mod attachment;
mod base;
mod bases;
mod budget;
mod client;
mod cold_starts;
mod firecracker;
mod guest;
mod mapping;
mod masks;
mod meter;
mod prefetch;
mod protocol;
mod read_ahead;
mod server;
mod uffd;

pub use attachment::{Attachment, Prefetch, Region};
pub use client::{Attaching, Handler};
pub use firecracker::{FirecrackerHandler, Served, Serving};
pub use meter::{FaultTimes, Latencies};
pub use protocol::{CacheReport, Counters, Limits, OpenBases, Opened, VmStatus};
pub use server::serve;

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use mvm_api::ErrorCode;
use mvm_wire::FailureKind;

/// Why the handler could not carry out a request, or serve a fault.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Store(#[from] mvm_store::Error),
    #[error("cannot {action}: {cause}")]
    System { action: &'static str, cause: io::Error },
    #[error("the page handler was replaced while it recorded; try again")]
    NotRecording,
    #[error("cannot serve that VMM: {0}")]
    Handshake(String),
    #[error(transparent)]
    Wire(#[from] mvm_wire::Error),
}

impl Error {
    /// Where the cause lies, for the daemon to report.
    fn kind(&self) -> FailureKind {
        let Self::Store(error) = self else { return FailureKind::Host };
        match error.code() {
            ErrorCode::StoreDamaged => FailureKind::StoreDamaged,
            ErrorCode::Incompatible => FailureKind::Incompatible,
            _ => FailureKind::Store,
        }
    }

    fn system<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |cause| Self::System { action, cause: cause.into() }
    }
}

/// The path of a descriptor under `/proc`. Opening it reopens the file, and reading the link says
/// what kind of file it is.
fn proc_fd_path(fd: impl AsFd) -> String {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd())
}
