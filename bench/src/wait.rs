//! Every wait ends at a deadline, or when the user interrupts.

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

/// How long a read may block before it looks for an interruption.
pub const CHECK_INTERVAL: Duration = Duration::from_millis(100);
const RETRY_DELAY: Duration = Duration::from_millis(5);

#[derive(Clone)]
pub struct Timeouts {
    /// What the daemon is told to allow for one step.
    pub step: Duration,
    pub wait_limit: WaitLimit,
}

#[derive(Clone)]
pub struct WaitLimit {
    limit: Duration,
    stop: Arc<AtomicBool>,
}

/// One wait, which has begun.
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

    /// For cleaning up, which must go on after an interruption, and after a short limit ran out.
    pub fn for_cleanup(&self) -> Self {
        Self::new(self.limit.max(Duration::from_secs(60)), Arc::default())
    }

    pub fn start(&self) -> Deadline<'_> {
        Deadline { wait_limit: self, began: Instant::now() }
    }

    /// Lets `time` pass.
    pub fn sleep(&self, time: Duration) -> Result<()> {
        let deadline = self.start();
        while let Some(left) = time.checked_sub(deadline.began.elapsed()) {
            deadline.check()?;
            thread::sleep(left.min(CHECK_INTERVAL));
        }
        Ok(())
    }

    /// Tries again and again, until `attempt` gives a value or fails.
    pub fn poll_until<T>(&self, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        let deadline = self.start();
        loop {
            deadline.check()?;
            match attempt()? {
                Some(value) => return Ok(value),
                None => thread::sleep(RETRY_DELAY),
            }
        }
    }
}

impl Deadline<'_> {
    pub fn check(&self) -> Result<()> {
        let WaitLimit { limit, stop } = self.wait_limit;
        ensure!(!stop.load(Relaxed), "the benchmark was interrupted");
        ensure!(self.began.elapsed() < *limit, "gave up after {limit:?}; try a longer --timeout");
        Ok(())
    }

    /// Adds to `buffer` as soon as `source` has anything. Its end is an error.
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
