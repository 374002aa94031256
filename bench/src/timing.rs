//! Helpers that time work, and that run it on several threads at once.

use std::sync::{Barrier, OnceLock};
use std::time::{Duration, Instant};
use std::{panic, thread};

use anyhow::{Context, Result, ensure};
use mvm_api::millis;

/// The pause before a sample. It is longer than the daemon waits before it replaces the spare VMM
/// that a restore has used.
pub const SETTLE_TIME: Duration = Duration::from_millis(300);

/// Calls `make` `count` times in sequence, and stops at the first error.
pub fn make_n<T>(count: usize, mut make: impl FnMut() -> Result<T>) -> Result<Vec<T>> {
    (0..count).map(|_| make()).collect()
}

/// Runs `work` on each item, each on its own thread. A barrier makes all start at the same moment.
pub fn concurrently<I: Send, T: Send>(
    items: &mut [I],
    work: impl Fn(&mut I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let (all_started, barrier) = (OnceLock::new(), Barrier::new(items.len()));
    let work = |item| {
        ensure!(*all_started.wait(), "the round was called off");
        barrier.wait();
        work(item)
    };
    thread::scope(|scope| {
        let start = |item| thread::Builder::new().spawn_scoped(scope, || work(item));
        let threads: Result<Vec<_>, _> = items.iter_mut().map(start).collect();
        all_started.get_or_init(|| threads.is_ok());
        let threads = threads.context("cannot start a thread for each")?;
        let results = threads.into_iter().map(|thread| thread.join());
        results.map(|result| result.unwrap_or_else(|cause| panic::resume_unwind(cause))).collect()
    })
}

/// Returns the result of `work`, and how many milliseconds it took.
pub fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let began = Instant::now();
    Ok((work()?, millis(began.elapsed())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_at_once_overlaps_and_keeps_its_order() {
        let meeting = Barrier::new(3);
        let doubled = concurrently(&mut [1, 2, 3], |n| {
            meeting.wait();
            Ok(*n * 2)
        });
        assert_eq!(doubled.unwrap(), [2, 4, 6]);
    }

    #[test]
    fn one_failure_fails_the_round() {
        let result = concurrently(&mut [1, 2, 3], |n| {
            ensure!(*n != 2, "no reply");
            Ok(())
        });
        assert_eq!(result.unwrap_err().to_string(), "no reply");
    }
}
