//! Commands that the agent runs for its own ends: the image's hooks, and readiness checks.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::path::Path;
use std::time::Duration;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::protocol::Command;

const FOLDER: &str = "/etc/mvm/hooks";
/// The service gives up sooner, unless it is told to be very patient.
const PROBE_TIMEOUT: Duration = Duration::from_secs(600);

/// Runs a hook as root, if the image has it. What it prints goes to the console.
pub(super) fn run(name: &str, main: &Command, timeout: Duration) -> io::Result<()> {
    let path = format!("{FOLDER}/{name}");
    if Path::new(&path).symlink_metadata().is_err() {
        return Ok(());
    }
    let (arguments, environment) = (vec![path], main.environment.clone());
    let hook = Command { arguments, environment, ..Command::default() };
    complete(&hook, timeout, io::stdout())
        .map_err(|cause| io::Error::other(format!("the {name} hook failed: {cause}")))
}

pub(super) fn probe(script: String, main: &Command) -> io::Result<()> {
    let arguments = vec!["/bin/sh".to_owned(), "-c".to_owned(), script];
    complete(&Command { arguments, ..Command::default() }.over(main), PROBE_TIMEOUT, io::sink())
}

/// A failure ends with the last line that the command printed.
fn complete(command: &Command, timeout: Duration, mut log: impl Write) -> io::Result<()> {
    // Unlike a pipe, this holds up neither the command nor what it leaves running.
    let mut output = File::from(memfd_create("output", MFdFlags::MFD_CLOEXEC)?);
    fcntl(&output, FcntlArg::F_SETFL(OFlag::O_APPEND))?;
    let streams = [File::open("/dev/null")?, output.try_clone()?, output.try_clone()?];
    let child = command.spawn(streams.map(Into::into), false)?;
    let failure = if child.ends_within(timeout) {
        Some(child.wait())
            .filter(|&status| status != 0)
            .map(|status| format!("it exited with status {status}"))
    } else {
        child.kill();
        Some(format!("it did not end in {} s", timeout.as_secs_f32()))
    };

    let mut printed = Vec::new();
    output.rewind()?;
    io::copy(&mut io::Read::take(output, 1 << 20), &mut printed)?;
    log.write_all(&printed).and(log.flush())?;
    let Some(failure) = failure else { return Ok(()) };
    Err(io::Error::other(match String::from_utf8_lossy(&printed).trim_end().lines().last() {
        Some(line) => format!("{failure} ({line})"),
        None => failure,
    }))
}
