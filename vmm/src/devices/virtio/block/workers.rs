//! A disk's pool of worker threads. The threads exist only while the disk is busy, so an idle clone
//! pays for none.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::confine::ThreadRole;
use crate::error::Result;

const MAX_THREADS: usize = 16;
/// How long an idle thread waits for another job before it ends.
const LINGER: Duration = Duration::from_secs(5);

type Job = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub(super) struct Workers(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    queued: Condvar,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    threads: usize,
    idle: usize,
}

impl Workers {
    /// Queues `job`, and starts a thread if none is idle. Fails only if there is no thread, and
    /// none can be started.
    pub fn run(&self, job: Job) -> Result<()> {
        let mut state = self.0.state.lock();
        if state.jobs.len() >= state.idle && state.threads < MAX_THREADS {
            let shared = self.0.clone();
            match ThreadRole::Device.spawn("disk", move || shared.serve()) {
                Ok(_) => state.threads += 1,
                Err(error) if state.threads == 0 => return Err(error),
                Err(_) => {}
            }
        }
        state.jobs.push_back(job);
        self.0.queued.notify_one();
        Ok(())
    }
}

impl Shared {
    /// The body of a worker thread.
    fn serve(&self) {
        loop {
            let mut state = self.state.lock();
            state.idle += 1;
            self.queued.wait_while_for(&mut state, |state| state.jobs.is_empty(), LINGER);
            state.idle -= 1;
            let Some(job) = state.jobs.pop_front() else {
                state.threads -= 1;
                return;
            };
            drop(state);
            job();
        }
    }
}
