//! Pipes, terminals and other descriptors that tasks wait for.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use tokio::io::unix::AsyncFd;

#[allow(unsafe_code)]
pub(crate) fn register(fd: impl Into<OwnedFd>) -> io::Result<AsyncFd<File>> {
    let file = File::from(fd.into());
    fcntl(&file, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    // SAFETY: a `File` stays open, and the same, for as long as the `AsyncFd` owns it.
    Ok(unsafe { AsyncFd::register(file) }?)
}
