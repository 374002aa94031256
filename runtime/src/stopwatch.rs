//! Times the steps of a request, for the `phases` in its reply.

use std::time::Instant;

use mvm_api::{Phase, millis};

/// Times the steps of a request, from its arrival.
#[derive(Clone)]
pub struct Stopwatch {
    began: Instant,
    last: Instant,
    pub(crate) phases: Vec<Phase>,
}

impl Stopwatch {
    pub fn start() -> Self {
        let now = Instant::now();
        Self { began: now, last: now, phases: Vec::new() }
    }

    /// Names the step that has just ended.
    pub(crate) fn lap(&mut self, name: &str) {
        let since = std::mem::replace(&mut self.last, Instant::now());
        self.phases.push(Phase { name: name.to_owned(), ms: millis(self.last - since) });
    }

    /// The time from the start to the last lap.
    pub(crate) fn total_ms(&self) -> f64 {
        millis(self.last - self.began)
    }
}
