//! PID 1 in a guest that runs an image, and the protocol that the host speaks to it.
//!
//! The `mvm-agent` program is [`init`]. It is linked statically and uses nothing of the image, so
//! it runs in any root file system. It knows nothing of stores or of the service.

pub mod archive;
mod guest;
pub mod protocol;

use std::fmt::Display;
use std::io;

pub use guest::{ZeroingAllocator, init};

/// Says what a call was for. The agent's errors only ever travel to a user, as text.
trait Context<T> {
    fn context(self, action: impl Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: impl Display) -> io::Result<T> {
        self.map_err(Into::into)
            .map_err(|cause| io::Error::new(cause.kind(), format!("cannot {action}: {cause}")))
    }
}
