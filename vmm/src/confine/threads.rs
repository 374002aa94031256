//! The roles of the VMM's threads. Each role has its own seccomp filter.

use std::cell::Cell;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};

use super::seccomp;
use crate::error::{Context, Result};

/// What a thread does, which decides the system calls that it may make.
///
/// A thread inherits the filters of the thread that started it. So it can only enter a role whose
/// calls are a subset of that thread's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ThreadRole {
    /// Builds the machine. The main thread starts in this role, and then enters `Device`.
    Setup,
    /// Answers requests on the control socket.
    Control,
    /// Runs a vCPU, and handles its exits.
    Vcpu,
    /// Does a device's I/O. Every other role allows these calls too.
    Device,
}

thread_local! {
    static CURRENT_ROLE: Cell<ThreadRole> = const { Cell::new(ThreadRole::Setup) };
}

type Job = Box<dyn FnOnce() + Send>;

/// A thread that has been started and confined, and waits for its one job. Starting and confining a
/// thread take time, so a spare VMM does both before the restore.
pub(crate) struct ParkedThread {
    jobs: Sender<Job>,
    thread: JoinHandle<()>,
}

impl ThreadRole {
    /// Gives the calling thread this role, and applies the role's filter.
    pub fn enter(self) -> Result<()> {
        if CURRENT_ROLE.replace(self) == self { Ok(()) } else { seccomp::add_role_filter(self) }
    }

    /// Starts a thread that enters this role before it runs `body`.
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
    /// Returns once the thread is under its filter.
    pub fn new(role: ThreadRole, name: &str) -> Result<Self> {
        let ((jobs, job), (is_ready, ready)) = (mpsc::channel::<Job>(), mpsc::channel::<()>());
        let thread = role.spawn(name, move || {
            drop(is_ready);
            job.recv().into_iter().for_each(|job| job());
        })?;
        let _ = ready.recv();
        Ok(Self { jobs, thread })
    }

    /// Hands the thread its job.
    pub fn run(self, job: impl FnOnce() + Send + 'static) -> JoinHandle<()> {
        self.jobs.send(Box::new(job)).expect("the thread waits for this");
        self.thread
    }
}
