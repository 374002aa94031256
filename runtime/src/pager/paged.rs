//! One VM that needs a page handler, and what the daemon does for it while no handler serves it.

use std::time::{Duration, Instant};

use mvm_uffd_handler::{Attachment, Handler};
use mvm_wire::{Error as WireError, FailureKind};
use parking_lot::Mutex;

use super::{SILENCE_LIMIT, SharedCounters};

/// A VM that every new handler is given, for as long as this lives.
pub(crate) struct PagedVm {
    pub(super) attachment: Attachment,
    /// The last counts that a handler reported. The next handler counts on from them.
    pub(super) counters: SharedCounters,
    /// Set while no handler serves the VM.
    unserved: Mutex<Option<Unserved>>,
}

struct Unserved {
    cause: String,
    /// When the VM was first seen to have a fault that nobody answers.
    waiting_since: Option<Instant>,
}

impl PagedVm {
    pub(super) fn new(attachment: Attachment, counters: SharedCounters) -> Self {
        Self { attachment, counters, unserved: Mutex::default() }
    }

    pub(super) fn attach_to(&self, handler: &Handler, is_new: bool) -> Result<(), WireError> {
        let counters = *self.counters.lock();
        handler.begin_attach(&self.attachment, counters, is_new, SILENCE_LIMIT)?.wait()?;
        *self.unserved.lock() = None;
        Ok(())
    }

    /// Gives a VM that already runs to a handler. On any failure the VM is marked as unserved, so
    /// that it shows as stalled and is offered again. Only a failure of the handler as a whole is
    /// returned, and a refusal of this one VM is not.
    pub(super) fn hand_over(&self, handler: &Handler) -> Result<(), WireError> {
        match self.attach_to(handler, false).inspect_err(|error| self.mark_unserved(error)) {
            Err(WireError::Refused(_)) => Ok(()),
            other => other,
        }
    }

    /// Why no handler serves the VM, if none does.
    pub(super) fn unserved_cause(&self) -> Option<String> {
        self.unserved.lock().as_ref().map(|unserved| unserved.cause.clone())
    }

    /// Notes why no handler serves the VM, and enforces its fault timeout in the handler's place.
    /// Call it again after each failed attempt.
    pub(super) fn mark_unserved(&self, error: &impl std::fmt::Display) {
        let cause = format!("no handler can serve its memory: {error}");
        let mut unserved = self.unserved.lock();
        if unserved.is_none() {
            tracing::warn!(vmm = self.attachment.pid, "a VM stalls, since {cause}");
        }
        let mut waiting_since = unserved.take().and_then(|earlier| earlier.waiting_since);
        if let Some(limit) = self.attachment.fault_timeout {
            waiting_since = waiting_since.or_else(|| self.start_of_wait());
            let waited = waiting_since.map_or(Duration::ZERO, |since| since.elapsed());
            if waited > limit {
                self.attachment.stop(FailureKind::Host, &cause);
            }
        }
        *unserved = Some(Unserved { cause, waiting_since });
    }

    /// When the VM began to wait for a page, if it waits. The time under the last handler counts.
    fn start_of_wait(&self) -> Option<Instant> {
        let earlier = self.counters.lock().waited;
        self.attachment.is_waiting().then(|| Instant::now().checked_sub(earlier))?
    }
}
