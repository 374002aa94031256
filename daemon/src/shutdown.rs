//! The stages in which the daemon ends, for the routes that must know of them.

use std::sync::OnceLock;
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::Instant;

/// How far the daemon is on its way out.
pub(crate) struct ShutdownState {
    /// How long requests may take to finish once the drain has begun.
    pub drain_timeout: Duration,
    /// Set when the drain begins. From then on the health check fails, and services finish their requests.
    drain_deadline: OnceLock<Instant>,
    /// Signalled by the route that shuts the daemon down, once its own work is done.
    requested: Notify,
    /// Set last. The API then takes no more connections, and ends the calls that only wait.
    is_exiting: watch::Sender<bool>,
}

impl ShutdownState {
    pub fn new(drain_timeout: Duration) -> Self {
        let (drain_deadline, requested, is_exiting) = Default::default();
        Self { drain_timeout, drain_deadline, requested, is_exiting }
    }

    /// Begins the drain, and returns when it must be over. A second call does not put that off.
    pub fn begin_drain(&self) -> Instant {
        *self.drain_deadline.get_or_init(|| {
            tracing::info!("draining");
            Instant::now() + self.drain_timeout
        })
    }

    pub fn is_draining(&self) -> bool {
        self.drain_deadline.get().is_some()
    }

    /// Whether a drain has begun and used up its time.
    pub fn is_overdue(&self) -> bool {
        self.drain_deadline.get().is_some_and(|&deadline| deadline <= Instant::now())
    }

    pub fn request(&self) {
        self.requested.notify_one();
    }

    pub async fn requested(&self) {
        self.requested.notified().await;
    }

    pub fn begin_exit(&self) {
        self.is_exiting.send_replace(true);
    }

    pub async fn exiting(&self) {
        let _ = self.is_exiting.subscribe().wait_for(|&is_exiting| is_exiting).await;
    }
}
