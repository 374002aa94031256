//! An emulated host with a full KVM, for machines whose own KVM cannot boot Linux.
//!
//! QEMU's software emulation implements AMD's SVM with nested paging, so a stock kernel inside it
//! offers a standard `/dev/kvm`. The lab's root is the caller's, under a layer in RAM. It has no
//! network, and reaches nothing outside but the folders and the loopback ports that it is given.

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

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Linux(#[from] mvm_linux::Error),
    #[error("qemu-system-x86_64 is not installed; run `mvm setup`, or install qemu-system-x86")]
    NoQemu,
    #[error("cannot {action}: {cause}")]
    System { action: String, cause: io::Error },
    #[error("the lab ended before its command did. Its last words:\n{0}")]
    Died(String),
    #[error(transparent)]
    Wire(#[from] mvm_wire::Error),
}

impl Error {
    fn system<E: Into<io::Error>>(action: impl Into<String>) -> impl FnOnce(E) -> Self {
        move |cause| Self::System { action: action.into(), cause: cause.into() }
    }
}
