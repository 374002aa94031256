//! PID 1 of the workload's PID namespace, before it is the main command.
//!
//! The agent starts a second copy of its own program for this, at the boot. That process builds the
//! workload's root, and keeps the namespace alive for `exec` and hooks. When the main command is
//! started, it replaces itself with that command. In a VM without one, it stays.

use std::convert::Infallible;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;

use mvm_wire::{Channel, Fd};
use nix::libc::SIGCHLD;
use nix::sched::{CloneFlags, unshare};
use serde::{Deserialize, Serialize};

use super::mounts::{self, AddedPaths};
use super::spawn::SpawnError;
use super::{cgroup, root, sys};
use crate::Context;
use crate::protocol::{Boot, Command, VERSION};

/// The name under which the agent starts this process. Its standard input is a socket to the agent.
pub(super) const NAME: &str = "mvm-init";

/// The answer to the agent's first message, which is a [`Boot`] and whether it is the first boot.
#[derive(Serialize, Deserialize)]
pub(super) struct Root {
    pub added_paths: AddedPaths,
    /// An open folder of each writable volume.
    pub volumes: Vec<Fd>,
}

/// The agent's second message. The answer is a [`SpawnError`], or else the end of the connection.
#[derive(Serialize, Deserialize)]
pub(super) struct Launch {
    pub command: Command,
    pub streams: [Fd; 3],
    pub is_terminal: bool,
}

/// Runs the first process. It returns only on a failure, which the agent has then been told of.
pub(super) fn run() -> io::Result<()> {
    let agent = Channel::new(io::stdin().as_fd().try_clone_to_owned()?.into(), VERSION);
    let (boot, is_first_boot) = agent.receive()?;
    match set_up(&boot, is_first_boot) {
        Ok(root) => agent.reply(&root)?,
        Err(error) => return Ok(agent.refuse_without_kind(&error)?),
    }
    // The kernel then reaps this process's children, which are the orphans of the namespace.
    sys::set_ignored(SIGCHLD, true)?;
    let Err(error) = become_command(agent.receive()?);
    Ok(agent.send(&error)?)
}

fn set_up(boot: &Boot, is_first_boot: bool) -> io::Result<Root> {
    cgroup::CgroupProcs::open(None)?.enter()?;
    unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWCGROUP).context("make namespaces")?;
    let (added_paths, volumes) = root::enter(boot, is_first_boot)?;
    Ok(Root { added_paths, volumes: volumes.into_iter().map(Fd::new).collect() })
}

fn become_command(launch: Launch) -> Result<Infallible, SpawnError> {
    let Launch { command, streams: [input, output, error], is_terminal } = launch;
    let streams: [OwnedFd; 3] = [input.into_owned()?, output.into_owned()?, error.into_owned()?];
    if is_terminal {
        let (terminal, console) =
            (format!("/proc/self/fd/{}", streams[0].as_raw_fd()), "/dev/console");
        File::create(console)?;
        mounts::bind(Path::new(&terminal), Path::new(console))?;
    }
    // The C library has started this process with its own two signals ignored.
    [SIGCHLD, 32, 33].into_iter().try_for_each(|signal| sys::set_ignored(signal, false))?;
    Err(command.explain(&command.prepare(streams, is_terminal, || Ok(()))?.exec()))
}
