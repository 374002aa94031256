//! Starts a command as the image and the caller ask, in a session of its own.

#![allow(unsafe_code)]

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::fchown;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process;

use nix::errno::Errno;
use nix::libc;
use nix::sys::stat::{fstat, stat};
use nix::unistd::{Gid, Uid, setgid, setgroups, setsid, setuid};

use super::children::Child;
use super::users::User;
use crate::protocol::Command;

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Why a command did not start, with the status that a shell or Docker gives for that.
pub(super) struct NotStarted {
    pub status: u8,
    pub message: String,
}

impl From<io::Error> for NotStarted {
    fn from(error: io::Error) -> Self {
        Self { status: 126, message: error.to_string() }
    }
}

impl From<NotStarted> for io::Error {
    fn from(failure: NotStarted) -> Self {
        Self::other(failure.message)
    }
}

impl Command {
    /// Fills in what this leaves open from `defaults`.
    pub(super) fn over(self, defaults: &Self) -> Self {
        let base = Path::new("/").join(defaults.folder.clone().unwrap_or_default());
        Self {
            arguments: self.arguments,
            environment: [defaults.environment.clone(), self.environment].concat(),
            folder: Some(self.folder.map_or(base.clone(), |folder| base.join(folder))),
            user: self.user.or_else(|| defaults.user.clone()),
        }
    }

    /// With `is_terminal`, the first of the `streams` becomes its controlling terminal.
    pub(super) fn spawn(
        &self,
        streams: [OwnedFd; 3],
        is_terminal: bool,
    ) -> Result<Child, NotStarted> {
        let no_command = || io::Error::other("there is no command to run");
        let (program, arguments) = self.arguments.split_first().ok_or_else(no_command)?;
        let user = User::find(self.user.as_deref().unwrap_or_default())?;
        let folder = self.folder.as_deref().unwrap_or(Path::new("/"));
        if !folder.is_dir() {
            return Err(io::Error::other(format!("there is no folder {}", folder.display())).into());
        }
        // Otherwise it could not open /dev/stdout and its like. /dev/null is everyone's.
        let null = stat("/dev/null").map_err(io::Error::from)?.st_rdev;
        for stream in
            streams.iter().filter(|stream| fstat(stream).is_ok_and(|file| file.st_rdev != null))
        {
            fchown(stream, Some(user.uid), None)?;
        }

        let mut command = process::Command::new(program);
        command.args(arguments).current_dir(folder).env_clear();
        command
            .env("PATH", PATH)
            .env("HOME", &user.home)
            .envs(is_terminal.then_some(("TERM", "xterm")));
        let [input, output, error] = streams;
        command.envs(self.environment.iter().cloned()).stdin(input).stdout(output).stderr(error);
        let groups: Vec<Gid> =
            [user.gid].into_iter().chain(user.groups).map(Gid::from_raw).collect();
        let enter = move || {
            setsid()?;
            if is_terminal {
                // SAFETY: the request takes a number.
                Errno::result(unsafe { libc::ioctl(0, libc::TIOCSCTTY, 0) })?;
            }
            setgroups(&groups)?;
            setgid(groups[0])?;
            Ok(setuid(Uid::from_raw(user.uid))?)
        };
        // SAFETY: `enter` makes system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(enter) };
        Child::spawn(command).map_err(|cause| NotStarted {
            status: if cause.kind() == ErrorKind::NotFound { 127 } else { 126 },
            message: match cause.kind() {
                ErrorKind::NotFound if program.contains('/') && folder.join(program).is_file() => {
                    format!("cannot run {program:?}: its interpreter is missing, or its first line ends in CRLF")
                }
                _ => format!("cannot run {program:?}: {cause}"),
            },
        })
    }
}
