//! Copies pages out as they were at one instant, while the guest runs on.
//!
//! The *holder* is a child process made with `fork`, so the kernel's copy-on-write preserves its
//! view of the RAM. The guest never waits for the holder. If the holder dies, only its one copy
//! fails.

#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};

use nix::errno::Errno;
use nix::libc::{self, c_int};
use nix::sys::signal::SigSet;
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, Pid, fork};

use super::mapping::Mapping;
use super::{PageRange, PageSet};

/// A holder does not inherit a gap of at least this many pages between the pages that it needs.
const MIN_SKIPPED_PAGES: u32 = 4096;
const MAX_SKIPPED_GAPS: usize = 32;
/// The edges of a gap split the kernel's mapping. At multiples of 2 MiB, they split neither a huge
/// page nor a run that the page handler maps in one call.
const ALIGNMENT: u32 = 512;

/// A holder. Dropping this waits for the process to end.
pub(crate) struct HolderProcess(Pid);

impl HolderProcess {
    /// Starts a holder that runs `copy` with the RAM's `pages` as they are now. `copy` must neither
    /// allocate nor lock, and may use only the descriptors in `used`.
    ///
    /// The child has no userfaultfd, and would read zeroes where a stored base has not been paged
    /// in. So each of `pages` must lie in a layer or a frozen base, or be this process's private
    /// copy.
    pub(super) fn start<const N: usize>(
        mapping: &Mapping,
        pages: &PageSet,
        used: [BorrowedFd; N],
        copy: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<Self> {
        let mut used = used.map(|fd| fd.as_raw_fd());
        used.sort_unstable();
        let widen = |span: Range<u32>| {
            let end = span.end.next_multiple_of(ALIGNMENT).min(mapping.pages());
            PageRange::from(span.start - span.start % ALIGNMENT..end)
        };
        let spans = pages.spans(MIN_SKIPPED_PAGES, MAX_SKIPPED_GAPS);
        let needed: PageSet = spans.runs(u32::MAX).map(PageRange::numbers).map(widen).collect();
        let skipped = &PageSet::from(0..mapping.pages()) - &needed;
        needed.runs(u32::MAX).try_for_each(|run| mapping.set_inherited(run, true))?;
        // If this advice fails, the range is inherited, which costs only time.
        skipped.runs(u32::MAX).for_each(|run| drop(mapping.set_inherited(run, false)));
        // SAFETY: the child only makes system calls and copies memory.
        if let ForkResult::Parent { child } = unsafe { fork() }? {
            return Ok(Self(child));
        }
        // Forks may depend on this process, so no signal that can be ignored may end it.
        let _ = SigSet::all().thread_block();
        // Close all other descriptors, because the VM's sockets must close when the VM ends, even
        // if the holder is still at work.
        let mut first = 0;
        for kept in used.into_iter().chain([c_int::MAX]) {
            // SAFETY: nothing below uses another descriptor, and no destructor runs.
            unsafe { libc::syscall(libc::SYS_close_range, first, kept - 1, 0) };
            first = kept.saturating_add(1);
        }
        // SAFETY: it takes no pointer.
        unsafe { libc::_exit(copy().is_err().into()) }
    }
}

impl Drop for HolderProcess {
    fn drop(&mut self) {
        while waitpid(self.0, None) == Err(Errno::EINTR) {}
    }
}
