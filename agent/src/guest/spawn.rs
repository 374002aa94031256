//! Prepares a [`Command`] to run in a new session, with its user, environment and working directory.

#![allow(unsafe_code)]

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::fchown;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process;

use nix::errno::Errno;
use nix::libc;
use nix::sys::stat::{fstat, makedev};
use nix::unistd::{Gid, Uid, setgid, setgroups, setsid, setuid};
use serde::{Deserialize, Serialize};

use super::users::User;
use crate::protocol::Command;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Why a command did not start, with the exit status that a shell or Docker reports in that case.
#[derive(Serialize, Deserialize)]
pub(super) struct SpawnError {
    pub status: u8,
    pub message: String,
}

impl From<io::Error> for SpawnError {
    fn from(error: io::Error) -> Self {
        Self { status: 126, message: error.to_string() }
    }
}

impl From<SpawnError> for io::Error {
    fn from(failure: SpawnError) -> Self {
        Self::other(failure.message)
    }
}

impl Command {
    /// Fills in the user, the working directory and the environment from `defaults`. Values in this
    /// command take precedence.
    pub(super) fn with_defaults(self, defaults: &Self) -> Self {
        let base = Path::new("/").join(defaults.folder.clone().unwrap_or_default());
        Self {
            arguments: self.arguments,
            environment: [defaults.environment.clone(), self.environment].concat(),
            folder: Some(self.folder.map_or(base.clone(), |folder| base.join(folder))),
            user: self.user.or_else(|| defaults.user.clone()),
        }
    }

    /// Sets the command up with `streams` as its standard input, output and error. With
    /// `is_terminal`, the first stream becomes its controlling terminal. The new process calls
    /// `as_root` first, which must neither allocate nor lock.
    ///
    /// The caller must be in the workload's mount namespace.
    pub(super) fn prepare(
        &self,
        streams: [OwnedFd; 3],
        is_terminal: bool,
        as_root: impl Fn() -> io::Result<()> + Send + Sync + 'static,
    ) -> io::Result<process::Command> {
        let no_command = || io::Error::other("there is no command to run");
        let (program, arguments) = self.arguments.split_first().ok_or_else(no_command)?;
        let user = User::find(self.user.as_deref().unwrap_or_default())?;
        let folder = self.folder.as_deref().unwrap_or(Path::new("/"));
        if !folder.is_dir() {
            return Err(io::Error::other(format!("there is no folder {}", folder.display())));
        }
        // The user must own the streams, or the command could not open paths such as /dev/stdout.
        // /dev/null is shared, so it keeps its owner.
        let null = makedev(1, 3);
        for stream in
            streams.iter().filter(|stream| fstat(stream).is_ok_and(|file| file.st_rdev != null))
        {
            fchown(stream, Some(user.uid), None)?;
        }

        let mut command = process::Command::new(program);
        command.args(arguments).current_dir(folder).env_clear();
        command
            .env("PATH", DEFAULT_PATH)
            .env("HOME", &user.home)
            .envs(is_terminal.then_some(("TERM", "xterm")));
        let [input, output, error] = streams;
        command.envs(self.environment.iter().cloned()).stdin(input).stdout(output).stderr(error);
        let groups: Vec<Gid> =
            [user.gid].into_iter().chain(user.groups).map(Gid::from_raw).collect();
        let set_up_child = move || {
            as_root()?;
            setsid()?;
            if is_terminal {
                // SAFETY: the request takes a number.
                Errno::result(unsafe { libc::ioctl(0, libc::TIOCSCTTY, 0) })?;
            }
            setgroups(&groups)?;
            setgid(groups[0])?;
            Ok(setuid(Uid::from_raw(user.uid))?)
        };
        // SAFETY: `set_up_child` only makes system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(set_up_child) };
        Ok(command)
    }

    /// Says why the program could not be run. The caller must be in the workload's mount namespace.
    pub(super) fn explain(&self, cause: &io::Error) -> SpawnError {
        let program = self.arguments.first().map_or("", String::as_str);
        let path = self.folder.clone().unwrap_or_default().join(program);
        SpawnError {
            status: if cause.kind() == ErrorKind::NotFound { 127 } else { 126 },
            message: match cause.kind() {
                ErrorKind::NotFound if program.contains('/') && path.is_file() => {
                    format!(
                        "cannot run {program:?}: its interpreter is missing, or its first line ends in CRLF"
                    )
                }
                _ => format!("cannot run {program:?}: {cause}"),
            },
        }
    }
}
