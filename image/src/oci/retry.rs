//! Decides whether and when a failed request to a registry is tried again.

use std::thread::sleep;
use std::time::{Duration, Instant};

use mvm_store::WaitGuard;

use crate::context::ImportContext;
use crate::{Error, Result};

/// How long a registry may be rate-limiting or failing before a pull gives up.
const MAX_BUSY: Duration = Duration::from_secs(120);
/// How often a broken connection is tried. A host that does not answer at all is more likely
/// misspelt, so it gets fewer attempts than a busy one.
const MAX_BROKEN_ATTEMPTS: u32 = 6;
/// How long a broken connection is tried.
const MAX_BROKEN: Duration = Duration::from_secs(40);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// The user is told of the wait once a pause is this long.
const REPORTED_PAUSE: Duration = Duration::from_millis(800);
/// How often a pause checks whether the pull was cancelled.
const CANCEL_INTERVAL: Duration = Duration::from_millis(100);

/// A failed request, by whether it is worth retrying.
pub(super) enum Failure {
    /// A 408, a 429 or a 5xx, with the pause that its `Retry-After` asks for.
    Busy(Error, Option<Duration>),
    /// The connection could not be made, broke or fell silent.
    Broken(Error),
    /// Another attempt would end the same way.
    Final(Error),
}

/// The failures in a row of one request or download.
#[derive(Default)]
pub(super) struct Retries {
    first: Option<Instant>,
    count: u32,
    broken: u32,
    waiting: Option<WaitGuard>,
}

impl Retries {
    /// Sleeps until the next attempt is due, or returns the error if there is to be none.
    pub fn pause_after(&mut self, failure: Failure, context: &ImportContext) -> Result<()> {
        let elapsed = self.first.get_or_insert_with(Instant::now).elapsed();
        let backoff = LONGEST_PAUSE.min(FIRST_PAUSE * 2u32.pow(self.count.min(16)));
        self.count += 1;
        let (error, pause, limit) = match failure {
            Failure::Busy(error, asked) => {
                (error, backoff.max(asked.unwrap_or_default()), MAX_BUSY)
            }
            Failure::Broken(error) if self.broken + 1 < MAX_BROKEN_ATTEMPTS => {
                self.broken += 1;
                (error, backoff, MAX_BROKEN)
            }
            Failure::Broken(error) | Failure::Final(error) => return Err(error),
        };
        if elapsed.saturating_add(pause) > limit {
            return Err(error);
        }
        if pause >= REPORTED_PAUSE && self.waiting.is_none() {
            tracing::warn!("waiting to try again: {error}");
            self.waiting = Some(context.progress.clone().waiting(error.to_string()));
        }
        // Add jitter, so that hosts that were refused together do not retry in step.
        let due = Instant::now() + pause.mul_f64(1.0 + fastrand::f64() / 4.0);
        while let Some(left) = due.checked_duration_since(Instant::now()) {
            if context.check_cancelled().is_err() {
                return Err(error);
            }
            sleep(left.min(CANCEL_INTERVAL));
        }
        Ok(())
    }
}
