//! Runs other programs as child processes, each of which is killed when its handle is dropped.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Seek};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use regex::Regex;
use tempfile::NamedTempFile;

use crate::console::Console;
use crate::wait::WaitLimit;

/// A child process with a log file. Dropping it kills the process.
pub struct ChildProcess {
    pub child: Child,
    name: String,
    log: PathBuf,
}

impl ChildProcess {
    /// Spawns `command` in its own process group, with its standard error going to `log`.
    pub fn start(command: &mut Command, log: PathBuf) -> Result<Self> {
        let name = Path::new(command.get_program()).display().to_string();
        let file =
            File::create(&log).with_context(|| format!("cannot create {}", log.display()))?;
        // Keep Ctrl-C from the child: a daemon that got the signal would leave its VMs running.
        let child = match command.stderr(file).process_group(0).spawn() {
            Err(error) if error.kind() == ErrorKind::NotFound && !name.contains('/') => {
                bail!("there is no `{name}` on the PATH")
            }
            child => child.with_context(|| format!("cannot start {name}"))?,
        };
        Ok(Self { child, name, log })
    }

    pub fn has_ended(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }

    /// Polls `attempt` until it returns a value. If the child exits first, the error quotes its
    /// log.
    pub fn wait_for<T>(
        &mut self,
        wait_limit: &WaitLimit,
        mut attempt: impl FnMut() -> Option<T>,
    ) -> Result<T> {
        let ready = wait_limit.poll_until(|| {
            if let Some(status) = self.child.try_wait()? {
                bail!("{} ({status})", self.last_log_line());
            }
            Ok(attempt())
        });
        ready.with_context(|| format!("{} did not start", self.name))
    }

    /// Reads the child's standard output, which must be a pipe, up to a line that matches. Returns
    /// all that was read. It can be called only once.
    pub fn expect(&mut self, pattern: &Regex, wait_limit: &WaitLimit) -> Result<String> {
        let pipe = self
            .child
            .stdout
            .take()
            .context("its standard output is not a pipe, or was already read")?;
        let text = Console::new(pipe).expect(pattern, wait_limit);
        text.with_context(|| format!("{} did not start ({})", self.name, self.last_log_line()))
    }

    pub fn last_log_line(&self) -> String {
        let log = fs::read_to_string(&self.log).unwrap_or_default();
        log.lines().last().unwrap_or("it left no message").to_owned()
    }
}

/// Runs a command to its end, which must be a success, and returns what it printed.
pub fn output_of(command: &mut Command, wait_limit: &WaitLimit) -> Result<String> {
    let (mut output, log) = (tempfile::tempfile()?, NamedTempFile::new()?);
    command.stdin(Stdio::null()).stdout(output.try_clone()?);
    let mut program = ChildProcess::start(command, log.path().to_owned())?;
    let status = wait_limit.poll_until(|| Ok(program.child.try_wait()?));
    let status = status.with_context(|| format!("{} did not end", program.name))?;
    ensure!(status.success(), "{} failed: {} ({status})", program.name, program.last_log_line());
    let mut text = String::new();
    output.rewind().and_then(|()| output.read_to_string(&mut text))?;
    Ok(text)
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        // These calls fail only if the child is gone already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wait::tests::generous_limit;

    #[test]
    fn a_program_that_fails_to_start_is_quoted() {
        let folder = tempfile::tempdir().unwrap();
        let mut command = Command::new("sh");
        command.args(["-c", "echo no KVM here >&2; exit 3"]);
        let mut program = ChildProcess::start(&mut command, folder.path().join("log")).unwrap();
        let error = program.wait_for(&generous_limit(), || None::<()>).unwrap_err();
        assert_eq!(format!("{error:#}"), "sh did not start: no KVM here (exit status: 3)");
    }

    #[test]
    fn a_dropped_program_is_gone() {
        let folder = tempfile::tempdir().unwrap();
        let program =
            ChildProcess::start(Command::new("sleep").arg("600"), folder.path().join("log"));
        let entry = format!("/proc/{}", program.unwrap().child.id());
        assert!(!Path::new(&entry).exists());
    }
}
