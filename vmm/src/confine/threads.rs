//! The kinds of thread, each with its own list of system calls.

use std::cell::Cell;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};

use super::seccomp;
use crate::error::{Context, Result};

/// A thread keeps its starter's filters, so it can only take a role whose list is part of that one's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ThreadRole {
    /// Builds the machine, and then takes the role of a device.
    Setup,
    /// Answers the service.
    Control,
    Vcpu,
    /// Does a device's I/O. Its list is part of each other's.
    Device,
}

thread_local! {
    static CURRENT_ROLE: Cell<ThreadRole> = const { Cell::new(ThreadRole::Setup) };
}

type Job = Box<dyn FnOnce() + Send>;

/// A thread that is under its filter, and waits for its work. Both take time that a restore lacks.
pub(crate) struct ParkedThread {
    jobs: Sender<Job>,
    thread: JoinHandle<()>,
}

impl ThreadRole {
    /// Gives the calling thread this role.
    pub fn enter(self) -> Result<()> {
        if CURRENT_ROLE.replace(self) == self { Ok(()) } else { seccomp::add_role_filter(self) }
    }

    pub fn spawn(self, name: &str, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
        let inherited = CURRENT_ROLE.get();
        let confined = move || {
            CURRENT_ROLE.set(inherited);
            self.enter().expect("no thread runs without its filter");
            body();
        };
        thread::Builder::new().name(name.to_owned()).spawn(confined).context("start a thread")
    }
}

impl ParkedThread {
    pub fn new(role: ThreadRole, name: &str) -> Result<Self> {
        let ((jobs, job), (is_ready, ready)) = (mpsc::channel::<Job>(), mpsc::channel::<()>());
        let thread = role.spawn(name, move || {
            drop(is_ready);
            job.recv().into_iter().for_each(|job| job());
        })?;
        let _ = ready.recv();
        Ok(Self { jobs, thread })
    }

    pub fn run(self, job: impl FnOnce() + Send + 'static) -> JoinHandle<()> {
        self.jobs.send(Box::new(job)).expect("the thread waits for this");
        self.thread
    }
}
