//! The lab: an emulated host with a full KVM, for machines whose own KVM cannot boot Linux.
//!
//! QEMU's software emulation implements AMD's SVM with nested paging, so a stock kernel inside it
//! offers a standard `/dev/kvm`. The lab sees the caller's root file system under a writable layer
//! in RAM. It has no network. It can write only to the folders, and connect only to the loopback
//! ports, that the caller shares.
//!
//! [`Lab::run`] starts the lab from outside, and [`serve_inside`] is its first process. This crate
//! must not know about mvm's VMs, stores or daemon.

mod guest;
mod host;
mod protocol;
mod qemu;
mod terminal;
mod tunnel;

use std::io;

pub use guest::serve_inside;
pub use host::{Lab, kvm_boots_linux};
pub use qemu::check;
pub use terminal::{RawMode, size as terminal_size};

/// Why the lab could not run a command.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Linux(#[from] mvm_linux::Error),
    #[error("qemu-system-x86_64 is not installed; run `mvm setup`, or install qemu-system-x86")]
    NoQemu,
    #[error("cannot {action}: {cause}")]
    System { action: String, cause: io::Error },
    /// QEMU exited early. The string holds the last lines of the lab's console.
    #[error("the lab ended before its command did. Its last words:\n{0}")]
    Died(String),
    #[error(transparent)]
    Wire(#[from] mvm_wire::Error),
}

impl Error {
    /// Returns a function for `map_err` that names the action which failed.
    fn system<E: Into<io::Error>>(action: impl Into<String>) -> impl FnOnce(E) -> Self {
        move |cause| Self::System { action: action.into(), cause: cause.into() }
    }
}
