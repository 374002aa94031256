//! Carries out small requests on the thread that finds them, which is usually a vCPU's.
//!
//! The page cache answers such a request sooner than a worker could be woken, and the guest need
//! not halt and be woken in turn. But the vCPU stands still meanwhile, so a request that is known
//! to wait goes to a worker, and so do all requests for a while after one has turned out slow.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use vm_memory::VolatileSlice;

use super::{Chain, ProtocolError, request};
use crate::disk::BlockBackend;
use crate::memory::Ram;
use crate::vectored::ReadMode;

/// The most data that one notification moves inline. Each request counts as a page at least.
pub(super) const INLINE_BYTES: usize = 64 << 10;
/// A request that takes longer than this has waited for something.
const SLOW: Duration = Duration::from_millis(1);
/// After a slow request, the workers take over for this many times as long. So a slow host disk
/// costs a vCPU about a twentieth of its time at most.
const BACKOFF_FACTOR: u32 = 20;
const MAX_BACKOFF: Duration = Duration::from_secs(60);

/// What a block device has learnt about carrying out its requests inline.
pub(super) struct Inline {
    /// `CachedOnly`, until the file system has refused that.
    read_mode: ReadMode,
    /// No request is carried out inline before this.
    resumes_at: Instant,
}

impl Inline {
    pub fn new() -> Self {
        Self { read_mode: ReadMode::CachedOnly, resumes_at: Instant::now() }
    }

    /// Tries a request, and returns how many bytes it wrote to the chain. `None` leaves the request
    /// to a worker, which starts it afresh and reports any error.
    pub fn try_serve(
        &mut self,
        disk: &dyn BlockBackend,
        ram: &Ram,
        chain: &Chain,
    ) -> Result<Option<usize>, ProtocolError> {
        let began = Instant::now();
        if began < self.resumes_at {
            return Ok(None);
        }
        // A vCPU that waited for the store here could not be paused.
        let is_loaded = |slices: &[VolatileSlice]| !ram.may_wait_for(slices);
        let served = request::serve_directly(disk, ram.guest(), chain, self.read_mode, is_loaded)?;
        self.note_duration(began, Instant::now());
        if served.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unsupported) {
            self.read_mode = ReadMode::Blocking;
        }
        Ok(served.ok().flatten())
    }

    fn note_duration(&mut self, began: Instant, ended: Instant) {
        if ended - began > SLOW {
            self.resumes_at = ended + ((ended - began) * BACKOFF_FACTOR).min(MAX_BACKOFF);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_slow_request_hands_the_next_ones_to_the_workers_and_for_a_bounded_time() {
        let backoff = |duration: Duration| {
            let (mut inline, began) = (Inline::new(), Instant::now());
            inline.note_duration(began, began + duration);
            inline.resumes_at.saturating_duration_since(began + duration)
        };
        let durations = [SLOW, Duration::from_millis(50), Duration::from_secs(3600)];
        assert_eq!(durations.map(backoff), [Duration::ZERO, Duration::from_secs(1), MAX_BACKOFF]);
    }
}
