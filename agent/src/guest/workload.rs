//! The workload: the main command and all other processes of the image, in PID, mount and cgroup
//! namespaces of their own. The agent stays outside, and shares only the network, the host name and
//! System V IPC with them.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::sync::Arc;
use std::{process, thread};

use mvm_wire::{Channel, Fd};
use nix::sched::{CloneFlags, setns, unshare};
use parking_lot::Mutex;

use super::children::{Child, SignalTarget};
use super::first_process::{self, Launch, Root};
use super::spawn::SpawnError;
use super::{cgroup, freezer, processes, scrub, trust, vm_files};
use crate::Context;
use crate::protocol::{Boot, Command, VERSION};

/// The agent's handle on the workload.
pub(super) struct Workload {
    /// PID 1 of the workload. When it ends, the kernel kills the workload's other processes.
    first_process: Arc<Child>,
    stage: Mutex<Stage>,
    mount_namespace: File,
    pid_namespace: File,
    cgroup_namespace: File,
}

/// What the workload's PID 1 is.
enum Stage {
    /// The agent's [`first_process`], which waits for a command on this connection.
    Idle(Channel),
    /// The main command. Whoever started it ends the VM.
    Running,
    /// Gone, since the main command could not be started. The host is told, and stops the VM.
    Failed,
}

impl Workload {
    /// Starts the workload's first process, which builds the root that `boot` describes.
    pub fn create(boot: &Boot, is_first_boot: bool) -> io::Result<(Self, Root)> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = process::Command::new(super::PROGRAM);
        command.arg0(first_process::NAME).env_clear().stdin(OwnedFd::from(theirs));
        let first_process = on_new_thread(|| {
            unshare(CloneFlags::CLONE_NEWPID).context("make a PID namespace")?;
            Child::spawn(command, SignalTarget::Process)
        })?;
        let channel = Channel::new(ours, VERSION);
        let root = channel.call(&(boot, is_first_boot))?;
        let namespace = |kind| File::open(format!("/proc/{}/ns/{kind}", first_process.pid()));
        let workload = Self {
            mount_namespace: namespace("mnt")?,
            pid_namespace: namespace("pid")?,
            cgroup_namespace: namespace("cgroup")?,
            first_process: Arc::new(first_process),
            stage: Mutex::new(Stage::Idle(channel)),
        };
        Ok((workload, root))
    }

    pub fn first_process(&self) -> &Child {
        &self.first_process
    }

    /// Whether no main command has been started.
    pub fn is_idle(&self) -> bool {
        matches!(*self.stage.lock(), Stage::Idle(_))
    }

    /// Whether the main command was started successfully.
    pub fn has_main_command(&self) -> bool {
        matches!(*self.stage.lock(), Stage::Running)
    }

    /// Whether the workload's PID 1 is exiting or has ended, so that the VM is about to end.
    pub fn is_ending(&self) -> bool {
        processes::is_exiting(self.first_process.pid())
    }

    /// Calls `work` on a thread for which paths mean what they mean to the workload.
    pub fn with_files<T: Send, E: From<io::Error> + Send>(
        &self,
        work: impl FnOnce() -> Result<T, E> + Send,
    ) -> Result<T, E> {
        on_new_thread(|| {
            // Threads share their root until they ask for one of their own.
            unshare(CloneFlags::CLONE_FS)
                .and_then(|()| setns(&self.mount_namespace, CloneFlags::CLONE_NEWNS))
                .context("enter the workload's mounts")?;
            vm_files::restore_link();
            work()
        })
    }

    /// Starts a command beside the main one. See [`Command::prepare`] for the arguments.
    pub fn spawn(
        &self,
        command: &Command,
        streams: [OwnedFd; 3],
        is_terminal: bool,
    ) -> Result<Arc<Child>, SpawnError> {
        let command = &with_trust(command);
        let cgroup = cgroup::CgroupProcs::open(Some(self.first_process.pid()))?;
        let cgroup_namespace = self.cgroup_namespace.try_clone()?;
        let enter_cgroup = move || {
            cgroup.enter()?;
            Ok(setns(&cgroup_namespace, CloneFlags::CLONE_NEWCGROUP)?)
        };
        self.with_files(|| {
            setns(&self.pid_namespace, CloneFlags::CLONE_NEWPID).context("enter the workload")?;
            let child = Child::spawn(
                command.prepare(streams, is_terminal, enter_cgroup)?,
                SignalTarget::Group,
            );
            child.map(Arc::new).map_err(|cause| command.explain(&cause))
        })
    }

    /// Makes `command` the workload's PID 1. See [`Command::prepare`] for the arguments.
    pub fn start_main(
        &self,
        command: &Command,
        streams: [OwnedFd; 3],
        is_terminal: bool,
    ) -> Result<Arc<Child>, SpawnError> {
        let launch =
            Launch { command: with_trust(command), streams: streams.map(Fd::new), is_terminal };
        freezer::while_thawed(|| {
            let mut stage = self.stage.lock();
            let Stage::Idle(channel) = &*stage else {
                return Err(io::Error::other("the VM's command has been started already").into());
            };
            let answer = channel.send(&launch).map(|()| channel.receive::<SpawnError>());
            *stage = Stage::Failed;
            match answer {
                // A successful `exec` closes the connection.
                Ok(Err(mvm_wire::Error::Closed)) => *stage = Stage::Running,
                Ok(Ok(error)) => return Err(error),
                Ok(Err(error)) | Err(error) => return Err(io::Error::from(error).into()),
            }
            Ok(self.first_process.clone())
        })
    }
}

/// Adds the variables by which `command` trusts the host's authority. Its own take precedence.
fn with_trust(command: &Command) -> Command {
    let environment = [trust::variables(), command.environment.clone()].concat();
    Command { environment, ..command.clone() }
}

/// Calls `work` on a thread of its own, which may then join namespaces for good.
fn on_new_thread<T: Send, E: From<io::Error> + Send>(
    work: impl FnOnce() -> Result<T, E> + Send,
) -> Result<T, E> {
    thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, || {
            let result = work();
            scrub::clear_stack();
            result
        });
        thread?.join().map_err(|_| io::Error::other("a thread of the agent has panicked"))?
    })
}
