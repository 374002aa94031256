//! Starts a command as a user, in a session of its own, on pipes or on a terminal.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::fchown;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Stdio;

use nix::fcntl::{OFlag, open};
use nix::pty::{posix_openpt, ptsname_r, unlockpt};
use nix::sys::stat::Mode;
use nix::unistd::{Gid, Uid, gethostname, setgid, setgroups, setsid, setuid, write};
use rustix::termios::{Winsize, tcsetwinsize};
use serde::{Deserialize, Serialize};
use tokio::io::unix::AsyncFd;
use tokio::process::{Child, Command};

use crate::caller::Caller;
use crate::error::{Code, Result};
use crate::nonblocking::register;

pub(crate) const OOM_SCORE: &str = "/proc/self/oom_score_adj";
const BASH: &str = "/bin/bash";
/// The variables by which programs trust the host's proxy. The file exists in a VM with a bound secret.
const TRUST_VARIABLES: &str = "/run/mvm/ca.env";

/// The `ProcessConfig`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Config {
    pub cmd: String,
    pub args: Vec<String>,
    pub envs: BTreeMap<String, String>,
    pub cwd: Option<String>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
pub(super) struct Size {
    cols: u16,
    rows: u16,
}

impl Size {
    pub fn apply(self, terminal: &File) -> io::Result<()> {
        Ok(tcsetwinsize(
            terminal,
            Winsize { ws_row: self.rows, ws_col: self.cols, ws_xpixel: 0, ws_ypixel: 0 },
        )?)
    }
}

/// A command that runs, with this process's ends of its streams.
pub(super) struct Spawned {
    pub child: Child,
    pub input: Option<AsyncFd<File>>,
    /// Each with its name in the protocol.
    pub outputs: Vec<(&'static str, AsyncFd<File>)>,
    pub terminal: Option<File>,
}

/// The SDKs ask for Bash, which an image such as Alpine lacks.
pub(crate) fn shell() -> &'static str {
    if Path::new(BASH).exists() { BASH } else { "/bin/sh" }
}

/// Replaces this process with a login shell that runs `script`.
pub(crate) fn exec_shell(script: &str) -> io::Error {
    let mut command = std::process::Command::new(shell());
    command
        .args(["-l", "-c", script])
        .envs(std::env::var_os("PATH").map(|path| ("MVM_PATH", path)))
        .exec()
}

pub(super) fn spawn(
    config: &Config,
    caller: &Caller,
    terminal: Option<Size>,
    has_input: bool,
) -> Result<Spawned> {
    let folder = caller.resolve(config.cwd.as_deref().unwrap_or_default());
    if !folder.is_dir() {
        return Err(Code::InvalidArgument.error(format!("there is no folder {}", folder.display())));
    }
    let mut command = Command::new(if config.cmd == BASH { shell() } else { &config.cmd });
    command.args(&config.args).current_dir(folder).envs(environment(config, caller));
    // The user must own the streams, or the command could not open paths such as /dev/stdout.
    let theirs =
        |end: OwnedFd| fchown(&end, Some(caller.user.uid), None).map(|()| Stdio::from(end));
    let (input, outputs, master) = match terminal {
        Some(size) => {
            let (master, slave) = open_terminal()?;
            size.apply(&master)?;
            command.stdin(theirs(slave.try_clone()?)?).stdout(slave.try_clone()?).stderr(slave);
            (
                Some(register(master.try_clone()?)?),
                vec![("pty", register(master.try_clone()?)?)],
                Some(master),
            )
        }
        None => {
            let (input, output, error) =
                (has_input.then(io::pipe).transpose()?.unzip(), io::pipe()?, io::pipe()?);
            command.stdin(input.0.map_or(Ok(Stdio::null()), |end| theirs(end.into()))?);
            command.stdout(theirs(output.1.into())?).stderr(theirs(error.1.into())?);
            (
                input.1.map(register).transpose()?,
                vec![("stdout", register(output.0)?), ("stderr", register(error.0)?)],
                None,
            )
        }
    };
    let (uid, groups) = (
        Uid::from_raw(caller.user.uid),
        Vec::from_iter(caller.user.groups().into_iter().map(Gid::from_raw)),
    );
    let become_user = move || {
        // It would inherit this server's protection from the OOM killer.
        let _ = open(OOM_SCORE, OFlag::O_WRONLY, Mode::empty()).and_then(|file| write(file, b"0"));
        setsid()?;
        if terminal.is_some() {
            rustix::process::ioctl_tiocsctty(io::stdin())?;
        }
        setgroups(&groups)?;
        setgid(groups[0])?;
        Ok(setuid(uid)?)
    };
    // SAFETY: `become_user` only makes system calls, and neither allocates nor locks. The server has
    // set `io::stdin` up before.
    unsafe { command.pre_exec(become_user) };
    let child = command.spawn().map_err(|cause| {
        Code::InvalidArgument.error(format!("cannot run {:?}: {cause}", config.cmd))
    })?;
    Ok(Spawned { child, input, outputs, terminal: master })
}

/// What a command gets besides the image's variables, which this process has too.
fn environment(config: &Config, Caller { settings, user }: &Caller) -> BTreeMap<String, String> {
    let own = [
        ("HOME", user.home.display().to_string()),
        ("USER", user.name.clone()),
        ("LOGNAME", user.name.clone()),
        ("E2B_SANDBOX", "true".to_owned()),
        ("E2B_SANDBOX_ID", gethostname().unwrap_or_default().display().to_string()),
    ];
    let mut all = BTreeMap::from(own.map(|(name, value)| (name.to_owned(), value)));
    let trust = fs::read_to_string(TRUST_VARIABLES).unwrap_or_default();
    all.extend(
        trust
            .lines()
            .filter_map(|line| line.split_once('='))
            .map(|(name, value)| (name.into(), value.into())),
    );
    all.extend(settings.env.clone().into_iter().chain(config.envs.clone()));
    let path = all.get("PATH").cloned().or_else(|| std::env::var("PATH").ok());
    all.extend(path.map(|path| ("MVM_PATH".to_owned(), path)));
    all
}

/// Returns the master and the slave, neither of which a command inherits by accident.
fn open_terminal() -> io::Result<(File, OwnedFd)> {
    let flags = OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
    let master = posix_openpt(flags)?;
    unlockpt(&master)?;
    let slave = open(ptsname_r(&master)?.as_str(), flags, Mode::empty())?;
    Ok((OwnedFd::from(master).into(), slave))
}
