//! Runs the commands that the agent itself starts: the image's hooks, and checks of readiness and
//! health.

use std::fs::File;
use std::io::{self, PipeReader, Read, Write};
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

use super::workload::Workload;
use crate::protocol::Command;

const FOLDER: &str = "/etc/mvm/hooks";
/// An upper limit for a readiness command. The daemon's own timeout is normally much shorter.
pub(super) const PROBE_TIMEOUT: Duration = Duration::from_secs(600);
/// How long to wait for the rest of a failed command's output. The wait needs a limit, because a
/// process that the command left running may hold the pipe open.
const OUTPUT_DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

/// Whether the image has the hook called `name`.
pub(super) fn exists(workload: &Workload, name: &str) -> io::Result<bool> {
    workload.with_files(|| Ok(Path::new(FOLDER).join(name).symlink_metadata().is_ok()))
}

/// Runs a hook as root, if the image has it. What it prints goes to the console.
pub(super) fn run(
    workload: &Workload,
    name: &str,
    main: &Command,
    timeout: Duration,
) -> io::Result<()> {
    if !exists(workload, name)? {
        return Ok(());
    }
    let (arguments, environment) = (vec![format!("{FOLDER}/{name}")], main.environment.clone());
    let hook = Command { arguments, environment, ..Command::default() };
    run_to_completion(workload, &hook, timeout, io::stdout())
        .map_err(|cause| io::Error::other(format!("the {name} hook failed: {cause}")))
}

/// Runs a check with the main command's user, folder and environment, and discards its output.
pub(super) fn check(
    workload: &Workload,
    arguments: Vec<String>,
    main: &Command,
    timeout: Duration,
) -> io::Result<()> {
    let command = Command { arguments, ..Command::default() }.with_defaults(main);
    run_to_completion(workload, &command, timeout, io::sink())
}

/// Runs a command until it ends or times out, and copies its output to `log`. If the command fails,
/// the error includes the last line that it printed.
fn run_to_completion(
    workload: &Workload,
    command: &Command,
    timeout: Duration,
    log: impl Write + Send + 'static,
) -> io::Result<()> {
    let ((reader, output), (copying, copied)) = (io::pipe()?, mpsc::channel::<()>());
    let tail = Arc::new(Mutex::new(Vec::new()));
    let shared_tail = tail.clone();
    thread::Builder::new().spawn(move || {
        copy_output(reader, log, &shared_tail);
        drop(copying);
    })?;
    let child = workload.spawn(
        command,
        [File::open("/dev/null")?.into(), output.try_clone()?.into(), output.into()],
        false,
    )?;
    let failure = match child.ends_within(timeout).then(|| child.wait()) {
        Some(0) => return Ok(()),
        Some(status) => format!("it exited with status {status}"),
        None => {
            child.kill();
            format!("it did not end in {} s", timeout.as_secs_f32())
        }
    };
    let _ = copied.recv_timeout(OUTPUT_DRAIN_TIMEOUT);
    let tail = String::from_utf8_lossy(&tail.lock()).into_owned();
    Err(io::Error::other(match tail.trim_end().lines().last() {
        Some(line) => format!("{failure} ({line})"),
        None => failure,
    }))
}

/// Copies `output` to `log` until every writer has closed it, and keeps the last bytes in `tail`.
fn copy_output(mut output: PipeReader, mut log: impl Write, tail: &Mutex<Vec<u8>>) {
    let mut buffer = [0; 512];
    while let Ok(len @ 1..) = output.read(&mut buffer) {
        let mut tail = tail.lock();
        tail.extend(&buffer[..len]);
        let excess = tail.len().saturating_sub(buffer.len());
        tail.drain(..excess);
        drop(tail);
        let _ = log.write_all(&buffer[..len]).and(log.flush());
    }
}
