//! Enters a preloaded VMM's working set into KVM's page tables, while the VMM waits for its start.
//!
//! The page handler maps the working set into this process. KVM has page tables of its own, so the
//! guest would still exit once for each of those pages.

use std::os::fd::BorrowedFd;

use nix::poll::{PollFd, PollFlags, poll};

use crate::error::{Context, Result};
use crate::machine::PreparedMachine;
use crate::memory::PageSet;

/// The waits before each look for newly mapped pages, in milliseconds. The handler does not tell
/// the VMM when it has mapped them. A VMM that is not preloaded gets its start within the first.
const WAITS_MS: [u16; 7] = [25, 50, 100, 200, 400, 800, 1600];
/// The most pages that are entered at once, and that a start can therefore have to wait for.
const BATCH_PAGES: u32 = 64;

/// Returns when `setup` has a message, or once the handler has had its time.
pub(super) fn until_readable(machine: &PreparedMachine, setup: BorrowedFd) -> Result<()> {
    if !machine.can_prefault() {
        return Ok(());
    }
    let is_readable = |wait_ms: u16| {
        let ready = poll(&mut [PollFd::new(setup, PollFlags::POLLIN)], wait_ms);
        ready.map(|count| count > 0).context("wait for the start")
    };
    let mut entered = PageSet::default();
    for wait_ms in WAITS_MS {
        if is_readable(wait_ms)? {
            break;
        }
        let mapped = machine.ram().mapped_pages()?;
        for run in (&mapped - &entered).runs(BATCH_PAGES) {
            if is_readable(0)? {
                return Ok(());
            }
            machine.prefault(run)?;
        }
        entered = mapped;
    }
    Ok(())
}
