//! What passes between mvm's processes: versioned messages, descriptors and exit records.
//!
//! It knows no message's meaning, and is blocking, so that the VMM can use it.

#![forbid(unsafe_code)]

mod channel;
mod exit;
mod fd;
pub mod frame;
pub mod mailbox;
mod process;
mod socket;

pub use channel::Channel;
pub use exit::ExitRecord;
pub use fd::Fd;
pub use frame::Error;
pub use process::{Process, abort_on_panic, raise_descriptor_limit};
pub use socket::{bind, connect};
