//! Retries of requests that S3 or KMS throttles.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::{Error, Progress, Result};

/// The longest time for which one request is retried. S3 can take minutes to scale up for a busy
/// prefix.
const MAX_WAIT: Duration = Duration::from_secs(600);
/// The first and the longest backoff. Each pause is a random part of a span that doubles, so that
/// hosts do not retry in step.
const BACKOFF: Range<Duration> = Duration::from_millis(100)..Duration::from_secs(8);
/// A wait is logged and shown to the user once it has lasted this long. A shorter one is routine.
const REPORT_AFTER: Duration = Duration::from_secs(1);
const LOG_INTERVAL: Duration = Duration::from_secs(30);

tokio::task_local! {
    static DEADLINE: Instant;
}

/// Runs `work`, and lets its throttled requests retry for at most `limit` from now. This is for a
/// write that is safe only while a lease is valid.
pub(crate) async fn limit_throttling_wait<T>(limit: Duration, work: impl Future<Output = T>) -> T {
    DEADLINE.scope(Instant::now() + limit, work).await
}

/// How the requests of one handle on a store respond to throttling.
#[derive(Default)]
pub(crate) struct Throttling {
    /// Whether throttled requests are retried. If not, the caller gets `Error::Throttled`.
    waits: AtomicBool,
    /// When a request last gave up. The cleanup that follows a failure must not wait as long again.
    gave_up: Mutex<Option<Instant>>,
    logged: Mutex<Option<Instant>>,
    /// The progress of the operation that uses the handle. It is kept here because uploads run in
    /// tasks of their own, where `Progress::current` is not set.
    progress: Mutex<Weak<Progress>>,
}

impl Throttling {
    pub fn set_waits(&self, waits: bool) {
        self.waits.store(waits, Relaxed);
    }

    /// Repeats `request` for as long as it is throttled, up to a limit.
    pub async fn retry_while_throttled<T, F>(&self, request: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        if let Some(progress) = Progress::current() {
            *self.progress.lock() = Arc::downgrade(&progress);
        }
        let (began, mut span, mut notice) = (Instant::now(), BACKOFF.start, None);
        let deadline = DEADLINE.try_with(|it| *it).unwrap_or(began + MAX_WAIT);
        loop {
            let error = match request().await {
                Err(error @ Error::Throttled { .. }) if self.may_wait() => error,
                other => return other,
            };
            let pause = span.mul_f64(fastrand::f64());
            span = BACKOFF.end.min(2 * span);
            if Instant::now() + pause > deadline {
                *self.gave_up.lock() = Some(Instant::now());
                return Err(error);
            }
            if began.elapsed() >= REPORT_AFTER {
                self.log(&error, began.elapsed());
                let progress = self.progress.lock().upgrade();
                notice = notice.or_else(|| Some(progress?.waiting(error.to_string())));
            }
            sleep(pause).await;
        }
    }

    /// Whether a throttled request should be retried now.
    pub fn may_wait(&self) -> bool {
        self.waits.load(Relaxed) && self.gave_up.lock().is_none_or(|at| at.elapsed() > MAX_WAIT)
    }

    fn log(&self, error: &Error, waited: Duration) {
        let mut logged = self.logged.lock();
        if logged.is_none_or(|at| at.elapsed() >= LOG_INTERVAL) {
            *logged = Some(Instant::now());
            tracing::warn!("waiting to try again, for {} s so far: {error}", waited.as_secs());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes a request that is throttled for `seconds`. Returns how long it took, if it failed.
    async fn failure(throttling: &Throttling, seconds: u64) -> Option<u64> {
        let began = Instant::now();
        let request = || async {
            let (object, cause) = ("object".to_owned(), "SlowDown".to_owned());
            let is_over = began.elapsed().as_secs() >= seconds;
            if is_over { Ok(()) } else { Err(Error::Throttled { action: "write", object, cause }) }
        };
        throttling.retry_while_throttled(request).await.err().map(|_| began.elapsed().as_secs())
    }

    fn waiting() -> Throttling {
        Throttling { waits: true.into(), ..Throttling::default() }
    }

    #[tokio::test(start_paused = true)]
    async fn a_request_outlasts_nine_minutes_and_the_cleanup_after_a_failure_does_not_wait() {
        let throttling = waiting();
        assert_eq!(failure(&throttling, 540).await, None);
        assert!((590..=600).contains(&failure(&throttling, 3600).await.unwrap()));
        assert_eq!(failure(&throttling, 3600).await, Some(0));
        assert_eq!(failure(&Throttling::default(), 1).await, Some(0));
    }

    #[tokio::test(start_paused = true)]
    async fn no_attempt_begins_after_the_limit_that_a_lease_sets() {
        let throttling = waiting();
        let limited = limit_throttling_wait(Duration::from_secs(60), failure(&throttling, 61));
        assert!((50..=60).contains(&limited.await.unwrap()));
    }
}
