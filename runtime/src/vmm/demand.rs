//! Decides how many VMMs to keep ready, and when to make them.

use std::fs;
use std::time::{Duration, Instant};

use nix::unistd::{SysconfVar, sysconf};
use tokio::time::sleep;

/// Delay before a refill, which leaves the cores to the first reply of the VM that has just started.
/// Starts that follow each other more closely than this count as one burst.
const REFILL_DELAY: Duration = Duration::from_millis(200);
/// How many times that delay is repeated while every core is busy.
const MAX_REFILL_DELAYS: u32 = 10;
/// How long the largest burst is remembered.
pub(crate) const BURST_MEMORY: Duration = Duration::from_secs(60);

/// Waits for a good moment to make VMMs: one at which that takes no core from a guest.
pub(crate) async fn wait_for_idle_core() {
    for _ in 0..MAX_REFILL_DELAYS {
        sleep(REFILL_DELAY).await;
        if has_idle_core() != Some(false) {
            return;
        }
    }
}

/// Whether the host's runnable threads, of which the caller is one, all have a core.
fn has_idle_core() -> Option<bool> {
    let load = fs::read_to_string("/proc/loadavg").ok()?;
    let runnable: i64 = load.split([' ', '/']).nth(3)?.parse().ok()?;
    Some(runnable <= sysconf(SysconfVar::_NPROCESSORS_ONLN).ok()??)
}

/// The recent starts of one kind of machine.
pub(crate) struct Demand {
    pub last_used: Instant,
    /// How many starts the latest burst has had so far.
    burst: usize,
    /// The size of the largest recent burst, and when it was reached.
    peak: (usize, Instant),
}

impl Demand {
    pub fn new(now: Instant) -> Self {
        Self { last_used: now, burst: 0, peak: (0, now) }
    }

    pub fn note_start(&mut self, now: Instant) {
        self.burst = if now - self.last_used < REFILL_DELAY { self.burst + 1 } else { 1 };
        self.last_used = now;
        if self.burst >= self.peak(now) {
            self.peak = (self.burst, now);
        }
    }

    /// The size of the largest recent burst.
    pub fn peak(&self, now: Instant) -> usize {
        if now - self.peak.1 < BURST_MEMORY { self.peak.0 } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_peak_follows_a_burst_and_falls_back_to_the_later_demand() {
        let origin = Instant::now();
        let (mut demand, at) = (Demand::new(origin), |ms| origin + Duration::from_millis(ms));
        [0, 10, 20, 30, 40].into_iter().for_each(|ms| demand.note_start(at(ms)));
        [5000, 5010, 9000].into_iter().for_each(|ms| demand.note_start(at(ms)));
        assert_eq!([demand.peak(at(9000)), demand.peak(at(61_000))], [5, 0]);
        [61_000, 61_010].into_iter().for_each(|ms| demand.note_start(at(ms)));
        assert_eq!(demand.peak(at(62_000)), 2);
    }
}
