//! Copies pages out as they were at one instant, while the guest runs on.
//!
//! The *holder* is a child process made with `fork`, so the kernel's copy-on-write preserves its
//! view of the RAM. The guest never waits for the holder. If the holder dies, only its one copy
//! fails.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use nix::errno::Errno;
use nix::libc;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork};

use super::PageSet;
use super::mapping::Mapping;

/// A holder, or none if there was nothing to copy. Dropping this waits for the process, which ends
/// when it has written all pages or when its reader closes the stream.
pub(crate) struct HolderProcess(Option<Pid>);

impl HolderProcess {
    /// Starts a holder that writes `pages` to `target`, end to end.
    ///
    /// The child has no userfaultfd, and would read zeroes where a stored base has not been paged
    /// in. So each of `pages` must lie in a layer or a frozen base, or be this process's private
    /// copy.
    pub(super) fn start(
        mapping: &Mapping,
        pages: &PageSet,
        target: BorrowedFd,
    ) -> io::Result<Self> {
        if pages.is_empty() {
            return Ok(Self(None));
        }
        let mut runs = mapping.gather(pages)?;
        // SAFETY: the child only makes system calls. It neither allocates nor locks.
        if let ForkResult::Parent { child } = unsafe { fork() }? {
            return Ok(Self(Some(child)));
        }
        // Close all other descriptors, because the VM's sockets must close when the VM ends, even
        // if the holder is still at work.
        let own = target.as_raw_fd();
        for (first, last) in [(0, own - 1), (own + 1, -1)] {
            // SAFETY: nothing below uses another descriptor, and no destructor runs.
            unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) };
        }
        let copied = runs.write_to(target);
        let status = copied.map_or_else(|error| error.raw_os_error().unwrap_or(libc::EIO), |()| 0);
        // SAFETY: it takes no pointer.
        unsafe { libc::_exit(status) }
    }

    /// Waits for the process to end, and reports whether it wrote all pages.
    pub fn wait(&mut self) -> io::Result<()> {
        let Some(pid) = self.0.take() else { return Ok(()) };
        loop {
            return match waitpid(pid, None) {
                Err(Errno::EINTR) => continue,
                Ok(WaitStatus::Exited(_, 0)) => Ok(()),
                Ok(WaitStatus::Exited(_, errno)) => Err(io::Error::from_raw_os_error(errno)),
                Ok(_) => Err(io::Error::other("the process that held them was killed")),
                Err(errno) => Err(errno.into()),
            };
        }
    }
}

impl Drop for HolderProcess {
    fn drop(&mut self) {
        let _ = self.wait();
    }
}
