//! The agent, which is PID 1 in a guest that runs an image, and the protocol that the host speaks
//! to it.
//!
//! The agent mounts the image, runs its commands in namespaces of their own, and prepares the guest
//! for snapshots. The `mvm-agent` program only calls [`init`]. It is linked statically and stays in
//! the initramfs, so it needs nothing from the image. This crate must not know about stores or the
//! daemon.

pub mod archive;
mod guest;
pub mod protocol;
pub mod signals;

use std::fmt::Display;
use std::io;

pub use guest::{ZeroingAllocator, init};

/// Prefixes an error with the action that failed. The agent has no error enum, because its errors
/// are only ever shown to a user as text.
trait Context<T> {
    fn context(self, action: impl Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: impl Display) -> io::Result<T> {
        self.map_err(Into::into)
            .map_err(|cause| io::Error::new(cause.kind(), format!("cannot {action}: {cause}")))
    }
}
