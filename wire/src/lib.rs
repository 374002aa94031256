//! What passes between mvm's processes: versioned messages, descriptors and exit records. Sizes
//! and times, which several of them read and print, are here too.
//!
//! It knows no message's meaning, and is blocking, so that the VMM can use it.

#![forbid(unsafe_code)]

mod acceptors;
mod channel;
mod exit;
mod fd;
pub mod frame;
pub mod mailbox;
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
