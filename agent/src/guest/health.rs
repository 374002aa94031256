//! Runs the image's health check by Docker's rules, and tells the host what it shows.

use std::io;
use std::thread::sleep;
use std::time::{Duration, Instant};

use mvm_wire::Channel;
use parking_lot::{Condvar, Mutex};

use super::server::is_closed;
use crate::protocol::{Health, HealthCheck};

/// How often a watch checks that the host is still there.
const HOST_RECHECK_INTERVAL: Duration = Duration::from_secs(30);

static HEALTH: Mutex<Health> = Mutex::new(Health::Starting);
static CHANGED: Condvar = Condvar::new();

/// What the checks have shown so far.
struct History<'a> {
    check: &'a HealthCheck,
    health: Health,
    failures_in_a_row: u32,
}

impl History<'_> {
    /// Whether failures are still forgiven, when the main command has run for `uptime`.
    fn is_in_start_period(&self, uptime: Duration) -> bool {
        self.health == Health::Starting && uptime < self.check.start_period
    }

    /// How long to wait before the next check.
    fn delay(&self, uptime: Duration) -> Duration {
        if self.is_in_start_period(uptime) {
            self.check.start_interval
        } else {
            self.check.interval
        }
    }

    /// Takes in the result of a check that began at `uptime`.
    fn record(&mut self, has_passed: bool, uptime: Duration) {
        if has_passed {
            (self.health, self.failures_in_a_row) = (Health::Healthy, 0);
        } else if !self.is_in_start_period(uptime) {
            self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
            if self.failures_in_a_row >= self.check.retries {
                self.health = Health::Unhealthy;
            }
        }
    }
}

/// Calls `passes` whenever a check is due, forever. The main command has just been started.
pub(super) fn monitor(check: &HealthCheck, passes: impl Fn() -> bool) -> ! {
    let mut history = History { check, health: Health::Starting, failures_in_a_row: 0 };
    let started = Instant::now();
    loop {
        sleep(history.delay(started.elapsed()));
        let uptime = started.elapsed();
        history.record(passes(), uptime);
        *HEALTH.lock() = history.health;
        CHANGED.notify_all();
    }
}

/// Sends the health to `host` now and at each change, until the connection ends.
pub(super) fn watch(host: &Channel) -> io::Result<()> {
    let mut sent = None;
    while !is_closed(host.stream()) {
        let mut health = HEALTH.lock();
        if sent == Some(*health) {
            CHANGED.wait_for(&mut health, HOST_RECHECK_INTERVAL);
        } else {
            let current = *sent.insert(*health);
            drop(health);
            host.reply(&current)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use Health::*;

    #[test]
    fn failures_count_in_a_row_and_not_before_the_first_success_of_the_start_period() {
        let [interval, timeout, start_period, start_interval] =
            [30, 9, 60, 5].map(Duration::from_secs);
        let arguments = Vec::new();
        let check =
            HealthCheck { arguments, interval, timeout, start_period, start_interval, retries: 2 };
        // The second at which a check begins, its result, and then the health and the next delay.
        let slow = [
            (5, false, Starting, 5),
            (55, false, Starting, 5),
            (60, false, Starting, 30),
            (90, false, Unhealthy, 30),
            (120, true, Healthy, 30),
        ];
        let quick = [
            (5, true, Healthy, 30),
            (6, false, Healthy, 30),
            (7, true, Healthy, 30),
            (8, false, Healthy, 30),
            (9, false, Unhealthy, 30),
        ];
        for checks in [slow, quick] {
            let mut history = History { check: &check, health: Starting, failures_in_a_row: 0 };
            for (second, has_passed, health, delay) in checks {
                let uptime = Duration::from_secs(second);
                history.record(has_passed, uptime);
                assert_eq!(
                    (history.health, history.delay(uptime).as_secs()),
                    (health, delay),
                    "{second}"
                );
            }
        }
    }
}
