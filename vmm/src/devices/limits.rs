//! Token buckets that limit the rates of the disks and the network, and counters of their I/O.
//!
//! A request is let through while no bucket is empty, and may take more tokens than are left. So a
//! request that is larger than the burst needs no special case: the requests after it wait until
//! the debt is paid.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::events::Events;
use crate::parts::StatePart;

const LONGEST_WAIT: Duration = Duration::from_secs(3600);

/// The settings of one token bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rate {
    /// How many tokens are added in each period.
    pub amount: NonZeroU64,
    pub period_ms: NonZeroU64,
    /// How many tokens the bucket holds.
    pub burst: NonZeroU64,
    /// Extra tokens at the start, which are never refilled.
    pub bonus: u64,
}

/// The rates of one disk, or of one direction of the network. `None` means unlimited.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limit {
    pub operations: Option<Rate>,
    pub bytes: Option<Rate>,
}

/// All limits of a machine. A snapshot holds them, and each clone starts with full buckets.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RateLimits {
    /// The limit of each disk, in order. Disks beyond the end of the list are unlimited.
    pub disks: Vec<Limit>,
    pub to_guest: Limit,
    pub from_guest: Limit,
}

impl StatePart for RateLimits {
    const KIND: &str = "rate-limits";
    const VERSION: u32 = 1;
}

impl RateLimits {
    pub(super) fn is_unlimited(&self) -> bool {
        self.disks
            .iter()
            .chain([&self.to_guest, &self.from_guest])
            .all(|it| *it == Limit::default())
    }
}

/// How many operations were done, and how many bytes they moved.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct IoCount {
    pub operations: u64,
    pub bytes: u64,
}

impl IoCount {
    pub(super) fn add(&mut self, operations: usize, bytes: usize) {
        self.operations = self.operations.saturating_add(operations as u64);
        self.bytes = self.bytes.saturating_add(bytes as u64);
    }
}

/// The I/O since the VMM started. In each pair, the first count is towards the guest, and the
/// second from it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    pub disks: Vec<[IoCount; 2]>,
    pub network: [IoCount; 2],
    /// The same for each further network device.
    #[serde(default)]
    pub more_networks: Vec<[IoCount; 2]>,
}

/// The rate limiters of one machine.
pub(super) struct Limiters {
    pub disks: Vec<Limiter>,
    pub network: NetworkLimiters,
}

/// The limiters of the two directions. The network device and the published ports share them.
#[derive(Clone)]
pub(super) struct NetworkLimiters {
    pub to_guest: Limiter,
    pub from_guest: Limiter,
}

/// Enforces one [`Limit`], and counts what passes. Copies of a limiter share their buckets.
#[derive(Clone)]
pub(super) struct Limiter {
    buckets: Arc<Mutex<Buckets>>,
    used: Arc<Mutex<IoCount>>,
    events: Arc<Events>,
}

/// The bucket for operations and the bucket for bytes.
#[derive(Default)]
struct Buckets([Option<Bucket>; 2]);

struct Bucket {
    rate: Rate,
    tokens: f64,
    bonus: f64,
    /// When `tokens` was last refilled.
    counted: Instant,
}

impl Limiters {
    pub fn new(disks: usize, events: &Arc<Events>) -> Self {
        let disks = (0..disks).map(|_| Limiter::new(Limit::default(), events)).collect();
        Self { disks, network: NetworkLimiters::new([Limit::default(); 2], events) }
    }

    pub fn limits(&self) -> RateLimits {
        let limit = |limiter: &Limiter| limiter.buckets.lock().limit();
        let NetworkLimiters { to_guest, from_guest } = &self.network;
        let disks = self.disks.iter().map(limit).collect();
        RateLimits { disks, to_guest: limit(to_guest), from_guest: limit(from_guest) }
    }

    pub fn set(&self, limits: &RateLimits) {
        for (index, disk) in self.disks.iter().enumerate() {
            disk.set(limits.disks.get(index).copied().unwrap_or_default());
        }
        self.network.set([limits.to_guest, limits.from_guest]);
    }
}

/// In each pair here, the first value is towards the guest, and the second from it.
impl NetworkLimiters {
    pub fn new(limits: [Limit; 2], events: &Arc<Events>) -> Self {
        let [to_guest, from_guest] = limits.map(|limit| Limiter::new(limit, events));
        Self { to_guest, from_guest }
    }

    pub fn set(&self, [to_guest, from_guest]: [Limit; 2]) {
        self.to_guest.set(to_guest);
        self.from_guest.set(from_guest);
    }

    pub fn used(&self) -> [IoCount; 2] {
        [self.to_guest.used(), self.from_guest.used()]
    }
}

impl Limiter {
    pub fn new(limit: Limit, events: &Arc<Events>) -> Self {
        let limiter =
            Self { buckets: Arc::default(), used: Arc::default(), events: events.clone() };
        limiter.set(limit);
        limiter
    }

    fn set(&self, limit: Limit) {
        self.buckets.lock().set(limit, Instant::now());
    }

    /// Whether a request may pass now. If not, this arms the timer, so that the event thread has
    /// the devices try again when one may.
    pub fn has_tokens(&self) -> bool {
        let wait = self.buckets.lock().wait(Instant::now());
        wait.inspect(|&wait| self.events.wake_after(wait)).is_none()
    }

    /// Blocks until a request may pass, for a thread that has nothing else to do.
    pub fn wait_for_tokens(&self) {
        // The limit may be raised meanwhile.
        const RECHECK: Duration = Duration::from_millis(100);
        loop {
            let Some(wait) = self.buckets.lock().wait(Instant::now()) else { return };
            std::thread::sleep(wait.min(RECHECK));
        }
    }

    /// Takes the tokens for one operation of `bytes`, and counts it.
    pub fn charge(&self, bytes: usize) {
        self.charge_many(1, bytes);
    }

    /// Like `charge`, for several operations that have `bytes` in all.
    pub fn charge_many(&self, operations: usize, bytes: usize) {
        self.buckets.lock().charge(operations, bytes);
        self.used.lock().add(operations, bytes);
    }

    pub fn used(&self) -> IoCount {
        *self.used.lock()
    }
}

impl Buckets {
    fn limit(&self) -> Limit {
        let [operations, bytes] = self.0.each_ref().map(|it| it.as_ref().map(|it| it.rate));
        Limit { operations, bytes }
    }

    /// Applies a new limit. A bucket whose rate is unchanged keeps its tokens.
    fn set(&mut self, limit: Limit, now: Instant) {
        for (bucket, rate) in self.0.iter_mut().zip([limit.operations, limit.bytes]) {
            let kept = bucket.take().filter(|old| Some(old.rate) == rate);
            *bucket = kept.or(rate.map(|rate| Bucket::full(rate, now)));
        }
    }

    fn wait(&mut self, now: Instant) -> Option<Duration> {
        self.0.iter_mut().flatten().filter_map(|bucket| bucket.wait(now)).max()
    }

    fn charge(&mut self, operations: usize, bytes: usize) {
        for (bucket, cost) in self.0.iter_mut().zip([operations as f64, bytes as f64]) {
            bucket.iter_mut().for_each(|bucket| bucket.charge(cost));
        }
    }
}

impl Bucket {
    fn full(rate: Rate, now: Instant) -> Self {
        Self { rate, tokens: rate.burst.get() as f64, bonus: rate.bonus as f64, counted: now }
    }

    /// Refills the bucket, and returns how long it will take to have a whole token, or `None` if it
    /// has one.
    fn wait(&mut self, now: Instant) -> Option<Duration> {
        let per_second = 1000.0 * self.rate.amount.get() as f64 / self.rate.period_ms.get() as f64;
        let earned = now.saturating_duration_since(self.counted).as_secs_f64() * per_second;
        self.tokens = (self.tokens + earned).min(self.rate.burst.get() as f64);
        self.counted = self.counted.max(now);
        let seconds = Some((1.0 - self.tokens) / per_second).filter(|&it| it > 0.0)?;
        Some(Duration::from_secs_f64(seconds.clamp(1e-6, LONGEST_WAIT.as_secs_f64())))
    }

    fn charge(&mut self, cost: f64) {
        let free = cost.min(self.bonus);
        (self.bonus, self.tokens) = (self.bonus - free, self.tokens - (cost - free));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn rate(per_second: u64, burst: u64) -> Option<Rate> {
        let [amount, period_ms, burst] = [per_second, 1000, burst].map(|it| it.try_into().unwrap());
        Some(Rate { amount, period_ms, burst, bonus: 0 })
    }

    /// A guest that always has a request, and a timer that is always a little late.
    struct Simulation {
        buckets: Buckets,
        now: Instant,
    }

    impl Simulation {
        fn new(operations: Option<Rate>, bytes: Option<Rate>) -> Self {
            let mut new = Self { buckets: Buckets::default(), now: Instant::now() };
            new.buckets.set(Limit { operations, bytes }, new.now);
            new
        }

        /// Returns the operations and the bytes that got through.
        fn run(&mut self, seconds: u64, sizes: &[usize]) -> (u64, u64) {
            let (end, mut done) = (self.now + Duration::from_secs(seconds), (0, 0));
            for &size in sizes.iter().cycle() {
                while let Some(wait) = self.buckets.wait(self.now) {
                    self.now += wait + Duration::from_micros(200);
                }
                if self.now > end {
                    break;
                }
                self.buckets.charge(1, size);
                done = (done.0 + 1, done.1 + size as u64);
            }
            done
        }
    }

    #[track_caller]
    fn assert_near(found: u64, wanted: u64) {
        assert!(found.abs_diff(wanted) * 20 <= wanted, "{found} is not within 5% of {wanted}");
    }

    #[test]
    fn a_rate_holds_whatever_the_sizes_of_the_requests() {
        for sizes in [&[512][..], &[64, 1500, 65_536], &[4 << 20]] {
            assert_near(Simulation::new(None, rate(MIB, MIB)).run(300, sizes).1, 300 * MIB);
            for per_second in [1, 100, 5000] {
                let mut simulation = Simulation::new(rate(per_second, per_second), None);
                assert_near(simulation.run(100, sizes).0, 100 * per_second);
            }
        }
    }

    #[test]
    fn of_two_limits_the_tighter_holds() {
        let both = || Simulation::new(rate(100, 100), rate(MIB, MIB));
        assert_near(both().run(100, &[512]).0, 100 * 100);
        assert_near(both().run(100, &[1 << 17]).1, 100 * MIB);
    }

    #[test]
    fn a_rest_earns_one_burst_and_a_bonus_comes_once() {
        let mut simulation =
            Simulation::new(rate(10, 500).map(|it| Rate { bonus: 70, ..it }), None);
        assert_eq!(simulation.run(0, &[1]).0, 570);
        simulation.now += Duration::from_secs(9999);
        assert_eq!(simulation.run(0, &[1]).0, 500);
    }

    #[test]
    fn a_new_rate_holds_at_once_and_the_same_one_refills_nothing() {
        let mut simulation = Simulation::new(rate(10, 500), None);
        simulation.run(1, &[1]);
        for (per_second, burst, expected) in [(10, 500, 100), (1000, 10, 10_000)] {
            let limit = Limit { operations: rate(per_second, burst), bytes: None };
            simulation.buckets.set(limit, simulation.now);
            assert_near(simulation.run(10, &[1]).0, expected);
        }
    }
}
