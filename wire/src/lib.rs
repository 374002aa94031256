//! Communication between mvm's processes: versioned messages that can carry file descriptors,
//! command streams, process handles and exit records. It also parses and prints sizes and times,
//! which several programs need.
//!
//! This crate must not know what any request means. It uses only blocking I/O, because the VMM has
//! no async runtime.

#![forbid(unsafe_code)]

mod acceptors;
mod channel;
pub mod datagram;
pub mod egress;
mod exit;
mod fd;
pub mod frame;
pub mod mailbox;
pub mod modules_disk;
mod process;
mod refusal;
mod socket;
pub mod stream;
pub mod units;

pub use acceptors::{ACCEPT_RETRY_DELAY, accept_all, accept_with_retry, is_listener_broken};
pub use channel::{Channel, FdReader};
pub use exit::ExitRecord;
pub use fd::Fd;
pub use frame::Error;
pub use process::{Process, abort_on_panic, raise_descriptor_limit};
pub use refusal::{FailureKind, Refusal};
pub use socket::{bind, connect};
