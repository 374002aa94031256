//! Bounded waiting: every wait in a benchmark ends at a time limit, or when the user interrupts.

use std::io::Read;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};

use crate::Context;

/// How long a wait may block before it checks for an interruption or its time limit.
pub const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// The bounds of the delay between two attempts. Within them the delay grows with the wait, so that
/// a short wait is not rounded up by much, and a long one takes little CPU time.
const MIN_RETRY_DELAY: Duration = Duration::from_micros(200);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(10);

/// The two timeouts that follow from `--timeout`.
#[derive(Clone)]
pub struct Timeouts {
    /// The timeout that the daemon is given for one step, such as a boot or a guest's answer.
    pub step: Duration,
    /// How long the benchmark itself waits for anything.
    pub wait_limit: WaitLimit,
}

/// The longest that one wait may last, and the flag that interrupts all waits.
#[derive(Clone)]
pub struct WaitLimit {
    limit: Duration,
    stop: Arc<AtomicBool>,
}

/// The clock of one wait that has begun.
pub struct Deadline<'a> {
    wait_limit: &'a WaitLimit,
    began: Instant,
}

impl Timeouts {
    pub fn new(timeout: Duration, context: &Context) -> Self {
        // One call may be several steps, and the daemon can better say which of them timed out.
        Self { step: timeout, wait_limit: WaitLimit::new(timeout * 3, context.stop.clone()) }
    }
}

impl WaitLimit {
    pub fn new(limit: Duration, stop: Arc<AtomicBool>) -> Self {
        Self { limit, stop }
    }

    /// Returns a limit for cleaning up. It ignores interruptions and lasts at least a minute,
    /// because cleanup must still work after an interruption or after a short timeout.
    pub fn for_cleanup(&self) -> Self {
        Self::new(self.limit.max(Duration::from_secs(60)), Arc::default())
    }

    pub fn start(&self) -> Deadline<'_> {
        Deadline { wait_limit: self, began: Instant::now() }
    }

    /// Sleeps for `time`, unless the user interrupts.
    pub fn sleep(&self, time: Duration) -> Result<()> {
        let deadline = self.start();
        while let Some(left) = time.checked_sub(deadline.began.elapsed()) {
            deadline.check()?;
            thread::sleep(left.min(CHECK_INTERVAL));
        }
        Ok(())
    }

    /// Calls `attempt` repeatedly, until it returns a value or an error.
    pub fn poll_until<T>(&self, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        let deadline = self.start();
        loop {
            deadline.check()?;
            match attempt()? {
                Some(value) => return Ok(value),
                None => {
                    let delay = deadline.began.elapsed() / 4;
                    thread::sleep(delay.clamp(MIN_RETRY_DELAY, MAX_RETRY_DELAY));
                }
            }
        }
    }
}

impl Deadline<'_> {
    /// Fails if the user has interrupted, or the wait has lasted too long.
    pub fn check(&self) -> Result<()> {
        let WaitLimit { limit, stop } = self.wait_limit;
        ensure!(!stop.load(Relaxed), "the benchmark was interrupted");
        ensure!(self.began.elapsed() < *limit, "gave up after {limit:?}; try a longer --timeout");
        Ok(())
    }

    /// Waits until `source` is readable, and appends what it has to `buffer`. End of file is an
    /// error.
    pub fn read(&self, source: &mut (impl Read + AsFd), buffer: &mut Vec<u8>) -> Result<()> {
        let interval = u16::try_from(CHECK_INTERVAL.as_millis())?;
        loop {
            self.check()?;
            match poll(&mut [PollFd::new(source.as_fd(), PollFlags::POLLIN)], interval) {
                Ok(0) | Err(Errno::EINTR) => continue,
                ready => ready?,
            };
            let mut bytes = [0; 4096];
            let len = source.read(&mut bytes)?;
            ensure!(len > 0, "the other side ended before it had answered");
            buffer.extend(&bytes[..len]);
            return Ok(());
        }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use std::io;

    use super::*;

    pub fn generous_limit() -> WaitLimit {
        WaitLimit::new(Duration::from_secs(60), Arc::default())
    }

    #[test]
    fn silence_ends_at_the_deadline() {
        let (mut reader, _writer) = io::pipe().unwrap();
        let wait_limit = WaitLimit::new(Duration::from_millis(1), Arc::default());
        let error = wait_limit.start().read(&mut reader, &mut Vec::new()).unwrap_err();
        assert!(error.to_string().contains("--timeout"), "{error}");
    }

    #[test]
    fn an_interruption_ends_waits_but_not_the_cleanup() {
        let wait_limit = generous_limit();
        let interrupted = wait_limit.poll_until(|| {
            wait_limit.stop.store(true, Relaxed);
            Ok(None::<()>)
        });
        assert!(interrupted.unwrap_err().to_string().contains("interrupted"));
        assert_eq!(wait_limit.for_cleanup().poll_until(|| Ok(Some(7))).unwrap(), 7);
    }
}
