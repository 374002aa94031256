//! The kinds of thread, each with its own list of system calls.

use std::cell::Cell;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};

use super::seccomp;
use crate::error::{Context, Result};

/// A thread keeps its starter's filters, so it can only take a role whose list is part of that one's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// Builds the machine, and then takes the role of a device.
    Setup,
    /// Answers the service.
    Control,
    Vcpu,
    /// Does a device's I/O. Its list is part of each other's.
    Device,
}

thread_local! {
    static OWN: Cell<Role> = const { Cell::new(Role::Setup) };
}

type Job = Box<dyn FnOnce() + Send>;

/// A thread that is under its filter, and waits for its work. Both take time that a restore lacks.
pub(crate) struct Standby {
    jobs: Sender<Job>,
    thread: JoinHandle<()>,
}

impl Role {
    /// Gives the calling thread this role.
    pub fn take(self) -> Result<()> {
        if OWN.replace(self) == self { Ok(()) } else { seccomp::narrow(self) }
    }

    pub fn spawn(self, name: &str, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
        let inherited = OWN.get();
        let confined = move || {
            OWN.set(inherited);
            self.take().expect("no thread runs without its filter");
            body();
        };
        thread::Builder::new().name(name.to_owned()).spawn(confined).context("start a thread")
    }
}

impl Standby {
    pub fn new(role: Role, name: &str) -> Result<Self> {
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
