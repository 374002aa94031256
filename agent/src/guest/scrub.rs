//! Keeps what the guest has freed out of its snapshots.
//!
//! The kernel boots with `init_on_free=1`, and so zeroes each page and object that it frees. This
//! module covers what that misses: the agent's own memory, and pages whose release is deferred.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::fs::File;
use std::io;

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

/// The agent's allocator, which zeroes what it frees. The arguments, input and output of `exec` and
/// the files of `cp` pass through the agent's heap, and the agent never exits.
pub struct ZeroingAllocator;

// SAFETY: it passes each call on to `System`, and writes only to a block that is being freed.
unsafe impl GlobalAlloc for ZeroingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: `System` has the same requirements, which the caller upholds.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the block came from `alloc` with this layout, and has no other user any more. The
        // compiler may not drop `explicit_bzero` as a dead store.
        unsafe {
            nix::libc::explicit_bzero(block.cast(), layout.size());
            System.dealloc(block, layout);
        }
    }
}

/// Zeroes the stack below the caller, where `io::copy` keeps its buffer. The kernel would not zero
/// that part: when a thread ends, glibc keeps the top 16 KiB of its stack for the next thread.
pub(super) fn clear_stack() {
    zeroize::zeroize_stack::<{ 24 << 10 }>();
}

/// Makes the kernel free the pages that only its per-CPU LRU batches still refer to.
///
/// A new page waits in its CPU's batch, which holds a reference to it. If the page's file is
/// deleted or its process exits on another CPU, the page keeps its content until that batch is
/// drained. `POSIX_FADV_DONTNEED` drains the calling CPU's batch, even for a range past the end of
/// `disk`, so this function makes that call once on each CPU.
pub(super) fn drain_page_batches(disk: &File) -> io::Result<()> {
    let this_thread = Pid::from_raw(0);
    let allowed = sched_getaffinity(this_thread)?;
    let drained =
        (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).try_for_each(|cpu| {
            let mut only = CpuSet::new();
            only.set(cpu)?;
            sched_setaffinity(this_thread, &only)?;
            posix_fadvise(disk, 1 << 60, 4096, PosixFadviseAdvice::POSIX_FADV_DONTNEED)
        });
    // A hook that this thread starts would inherit its affinity.
    Ok(drained.and(sched_setaffinity(this_thread, &allowed))?)
}
