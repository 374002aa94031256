//! A service's answers to the probes of routers.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use mvm_http::Refusal;
use mvm_http::router_protocol::DRAIN_NOTICE;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

#[derive(Default)]
pub(super) struct Probes {
    last: Mutex<Option<Instant>>,
    is_draining: AtomicBool,
}

impl Probes {
    pub fn answer(&self) -> Response {
        *self.last.lock() = Some(Instant::now());
        match self.is_draining.load(Relaxed) {
            true => Refusal::ShuttingDown.into_response(),
            false => StatusCode::NO_CONTENT.into_response(),
        }
    }

    /// Fails all probes from now on. If a router has been probing, this waits until it must have noticed.
    pub async fn announce_drain(&self) {
        self.is_draining.store(true, Relaxed);
        if self.last.lock().is_some_and(|then| then.elapsed() < DRAIN_NOTICE) {
            sleep(DRAIN_NOTICE).await;
        }
    }
}
