//! Connects to the daemon, and starts one in the background if none is running.

#![allow(unsafe_code)]

use std::fs::{self, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail};
use mvm_client::{Client, Endpoint};
use mvm_daemon::Home;
use nix::libc;

use crate::commands::{from_env, parse_switch};
use crate::remote;
use crate::store_choice::StoreChoice;

/// The variable that marks a daemon as started by a command. Such a daemon exits quietly if another
/// daemon already holds the home's lock.
pub const ON_DEMAND: &str = "MVM_ON_DEMAND";
/// The variable that, when off, makes a command fail instead of starting a daemon.
const AUTOSTART: &str = "MVM_AUTOSTART";
const START_TIMEOUT: Duration = Duration::from_secs(30);
const PROBE_TIMEOUT: Duration = Duration::from_secs(30);

/// Returns a client of the daemon that the user has chosen: the one that `MVM_HOST` names, or else
/// that of `home`.
pub fn connect(home: &Home, store: &StoreChoice) -> Result<Client> {
    Ok(remote::client(store)?.unwrap_or_else(|| client(home, store)))
}

/// Returns a client that starts the daemon of `home` whenever it finds none listening.
///
/// Each call gets a new connection. A command may outlive several daemons, and a call on an old
/// connection could be lost to a daemon that is just exiting.
pub fn client(home: &Home, store: &StoreChoice) -> Client {
    let home = home.clone();
    let endpoint = Endpoint::unix_with(move || {
        connect_or_start(&home).map_err(|error| io::Error::other(format!("{error:#}")))
    });
    Client::new(endpoint).with_store(&store.to_options()).without_reuse()
}

/// Makes one call to the daemon of `home` if there is one. It never starts a daemon, and it gives
/// up on a daemon that is silent.
pub async fn probe<T>(
    home: &Home,
    call: impl AsyncFnOnce(&Client) -> mvm_client::Result<T>,
) -> Result<T> {
    probe_client(&Client::new(Endpoint::unix(home.socket())), call).await
}

/// Like `probe`, for any daemon.
pub async fn probe_client<T>(
    client: &Client,
    call: impl AsyncFnOnce(&Client) -> mvm_client::Result<T>,
) -> Result<T> {
    let reply = tokio::time::timeout(PROBE_TIMEOUT, call(client)).await.ok();
    Ok(reply.with_context(|| format!("the daemon has not answered in {PROBE_TIMEOUT:?}"))??)
}

/// Connects to the daemon's socket, and starts a daemon if nothing listens there. Many commands may
/// do this at once: the daemons that they start race for a lock, and the losers exit.
fn connect_or_start(home: &Home) -> Result<UnixStream> {
    let (socket, began) = (home.socket(), Instant::now());
    let mut started: Option<Child> = None;
    loop {
        match mvm_wire::connect(&socket) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {}
            other => {
                return other
                    .with_context(|| format!("cannot reach the daemon at {}", socket.display()));
            }
        }
        match started.as_mut().map(Child::try_wait).transpose()? {
            Some(Some(status)) if !status.success() => {
                let log = fs::read_to_string(home.log()).unwrap_or_default();
                let cause = log.lines().last().unwrap_or("it left no message");
                bail!("the daemon did not start: {}", cause.trim_start_matches("mvm: "));
            }
            _ if began.elapsed() > START_TIMEOUT => {
                bail!("the daemon does not listen; see {}", home.log().display());
            }
            Some(None) => {}
            // A daemon that exited cleanly lost the lock to one that may be exiting, so retry.
            None | Some(Some(_)) => started = Some(start(home)?),
        }
        thread::sleep(
            (began.elapsed() / 4).clamp(Duration::from_millis(1), Duration::from_millis(100)),
        );
    }
}

/// Spawns `mvm serve` in its own session, with its messages going to the home's log file.
fn start(home: &Home) -> Result<Child> {
    if from_env(AUTOSTART, parse_switch)? == Some(false) {
        let socket = home.socket();
        bail!("no daemon listens at {}, and {AUTOSTART} is off; start it first", socket.display());
    }
    home.prepare()?;
    let log = OpenOptions::new().append(true).create(true).open(home.log());
    let log = log.with_context(|| format!("cannot open {}", home.log().display()))?;
    let mut command = Command::new(env::current_exe()?);
    command.arg("serve").current_dir("/").stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
    // The daemon serves other callers too, so it must not keep this one's store or credentials.
    let is_setting = |name: &str| name.starts_with("AWS_") || name.starts_with("MVM_");
    command
        .env_clear()
        .envs(env::vars_os().filter(|(name, _)| !is_setting(&name.to_string_lossy())));
    command.env(ON_DEMAND, "1").envs(home.root().map(|root| ("MVM_HOME", root)));
    // It does need a kernel, to boot a restored VM again.
    let linux = env::var_os("MVM_LINUX").and_then(|root| std::path::absolute(root).ok());
    command.envs(linux.map(|root| ("MVM_LINUX", root)));
    let detach = || {
        // A pipe or lock that the caller inherited must not stay open for as long as the daemon
        // runs. Every kernel that can restore a VM has `close_range`.
        // SAFETY: it takes no pointer, and closes nothing before the exec.
        unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
        Ok(nix::unistd::setsid().map(drop)?)
    };
    // SAFETY: `detach` makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(detach) }.spawn().context("cannot start the daemon")
}
