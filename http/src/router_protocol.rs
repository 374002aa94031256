//! What a router and a service say to each other, beyond plain HTTP.
//!
//! A router probes each of its hosts at intervals. A service that is about to drain fails those probes
//! for a while, and goes on answering requests. So when it closes its connections, no router is sending
//! a request on one.

use std::time::Duration;

/// The request header in which a router gives one of the two values below.
pub const HEADER: &str = "mvm-router";
/// The service itself answers: with 204, or with `shutting_down` once it is about to drain.
pub const PROBE: &str = "probe";
/// The service answers `queue_full` unless a VM has room, or one more can be started.
pub const NO_WAIT: &str = "no-wait";

pub const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// How long a service that routers are probing fails their probes before it drains.
pub const DRAIN_NOTICE: Duration = PROBE_INTERVAL.saturating_mul(3);
