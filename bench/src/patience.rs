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
const TICK_MS: u8 = 100;
const RETRY: Duration = Duration::from_millis(5);

#[derive(Clone)]
pub struct Limits {
    /// What the service is told to allow for one step.
    pub timeout: Duration,
    pub patience: Patience,
}

#[derive(Clone)]
pub struct Patience {
    limit: Duration,
    stop: Arc<AtomicBool>,
}

/// One wait, which has begun.
pub struct Wait<'a> {
    patience: &'a Patience,
    began: Instant,
}

impl Limits {
    pub fn new(timeout: Duration, context: &Context) -> Self {
        // One call may be several steps, and the service can better say which of them timed out.
        Self { timeout, patience: Patience::new(timeout * 3, context.stop.clone()) }
    }
}

impl Patience {
    pub fn new(limit: Duration, stop: Arc<AtomicBool>) -> Self {
        Self { limit, stop }
    }

    /// For cleaning up, which must go on after an interruption, and after a short limit ran out.
    pub fn for_cleanup(&self) -> Self {
        Self::new(self.limit.max(Duration::from_secs(60)), Arc::default())
    }

    pub fn begin(&self) -> Wait<'_> {
        Wait { patience: self, began: Instant::now() }
    }

    /// Lets `time` pass.
    pub fn rest(&self, time: Duration) -> Result<()> {
        let wait = self.begin();
        while let Some(left) = time.checked_sub(wait.began.elapsed()) {
            wait.check()?;
            thread::sleep(left.min(Duration::from_millis(TICK_MS.into())));
        }
        Ok(())
    }

    /// Tries again and again, until `attempt` gives a value or fails.
    pub fn until<T>(&self, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        let wait = self.begin();
        loop {
            wait.check()?;
            match attempt()? {
                Some(value) => return Ok(value),
                None => thread::sleep(RETRY),
            }
        }
    }
}

impl Wait<'_> {
    pub fn check(&self) -> Result<()> {
        let Patience { limit, stop } = self.patience;
        ensure!(!stop.load(Relaxed), "the benchmark was interrupted");
        ensure!(self.began.elapsed() < *limit, "gave up after {limit:?}; try a longer --timeout");
        Ok(())
    }

    /// Adds to `buffer` as soon as `source` has anything. Its end is an error.
    pub fn read(&self, source: &mut (impl Read + AsFd), buffer: &mut Vec<u8>) -> Result<()> {
        loop {
            self.check()?;
            match poll(&mut [PollFd::new(source.as_fd(), PollFlags::POLLIN)], TICK_MS) {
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

    pub fn ample() -> Patience {
        Patience::new(Duration::from_secs(60), Arc::default())
    }

    #[test]
    fn silence_ends_at_the_deadline() {
        let (mut reader, _writer) = io::pipe().unwrap();
        let patience = Patience::new(Duration::from_millis(1), Arc::default());
        let error = patience.begin().read(&mut reader, &mut Vec::new()).unwrap_err();
        assert!(error.to_string().contains("--timeout"), "{error}");
    }

    #[test]
    fn an_interruption_ends_waits_but_not_the_cleanup() {
        let patience = ample();
        let interrupted = patience.until(|| {
            patience.stop.store(true, Relaxed);
            Ok(None::<()>)
        });
        assert!(interrupted.unwrap_err().to_string().contains("interrupted"));
        assert_eq!(patience.for_cleanup().until(|| Ok(Some(7))).unwrap(), 7);
    }
}
