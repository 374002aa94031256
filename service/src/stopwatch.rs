use std::time::Instant;

use crate::types::{self, Phase};

/// Times the steps of a request, from its arrival.
#[derive(Clone)]
pub(crate) struct Stopwatch {
    began: Instant,
    last: Instant,
    pub phases: Vec<Phase>,
}

impl Stopwatch {
    pub fn start() -> Self {
        let now = Instant::now();
        Self { began: now, last: now, phases: Vec::new() }
    }

    /// Names the step that has just ended.
    pub fn lap(&mut self, name: &str) {
        let since = std::mem::replace(&mut self.last, Instant::now());
        self.phases.push(Phase { name: name.to_owned(), ms: types::millis(self.last - since) });
    }

    /// Up to the last lap.
    pub fn total_ms(&self) -> f64 {
        types::millis(self.last - self.began)
    }
}
