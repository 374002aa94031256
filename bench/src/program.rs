//! A child process that does not outlive its owner.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Seek};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use regex::Regex;
use tempfile::NamedTempFile;

use crate::console::Console;
use crate::patience::Patience;

pub struct Program {
    pub child: Child,
    name: String,
    log: PathBuf,
}

impl Program {
    /// Its standard error goes to `log`.
    pub fn start(command: &mut Command, log: PathBuf) -> Result<Self> {
        let name = Path::new(command.get_program()).display().to_string();
        let file =
            File::create(&log).with_context(|| format!("cannot create {}", log.display()))?;
        // Ctrl-C must not reach it: a service that gets the signal leaves its VMs running.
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

    /// Waits for `attempt` to give a value, for as long as the program lives.
    pub fn wait_for<T>(
        &mut self,
        patience: &Patience,
        mut attempt: impl FnMut() -> Option<T>,
    ) -> Result<T> {
        let ready = patience.until(|| {
            if let Some(status) = self.child.try_wait()? {
                bail!("{} ({status})", self.last_words());
            }
            Ok(attempt())
        });
        ready.with_context(|| format!("{} did not start", self.name))
    }

    /// Waits for a line of its output, which must be a pipe, and returns all up to there.
    pub fn expect(&mut self, pattern: &Regex, patience: &Patience) -> Result<String> {
        let pipe = self.child.stdout.take().context("its output has been read")?;
        let text = Console::new(pipe).expect(pattern, patience);
        text.with_context(|| format!("{} did not start ({})", self.name, self.last_words()))
    }

    fn last_words(&self) -> String {
        let log = fs::read_to_string(&self.log).unwrap_or_default();
        log.lines().last().unwrap_or("it left no message").to_owned()
    }
}

/// Runs a command to its end, which must be a success, and returns what it printed.
pub fn output_of(command: &mut Command, patience: &Patience) -> Result<String> {
    let (mut output, log) = (tempfile::tempfile()?, NamedTempFile::new()?);
    command.stdin(Stdio::null()).stdout(output.try_clone()?);
    let mut program = Program::start(command, log.path().to_owned())?;
    let status = patience.until(|| Ok(program.child.try_wait()?));
    let status = status.with_context(|| format!("{} did not end", program.name))?;
    ensure!(status.success(), "{} failed: {} ({status})", program.name, program.last_words());
    let mut text = String::new();
    output.rewind().and_then(|()| output.read_to_string(&mut text))?;
    Ok(text)
}

impl Drop for Program {
    fn drop(&mut self) {
        // These fail only if it is gone already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::patience::tests::ample;

    #[test]
    fn a_program_that_fails_to_start_is_quoted() {
        let folder = tempfile::tempdir().unwrap();
        let mut command = Command::new("sh");
        command.args(["-c", "echo no KVM here >&2; exit 3"]);
        let mut program = Program::start(&mut command, folder.path().join("log")).unwrap();
        let error = program.wait_for(&ample(), || None::<()>).unwrap_err();
        assert_eq!(format!("{error:#}"), "sh did not start: no KVM here (exit status: 3)");
    }

    #[test]
    fn a_dropped_program_is_gone() {
        let folder = tempfile::tempdir().unwrap();
        let program = Program::start(Command::new("sleep").arg("600"), folder.path().join("log"));
        let entry = format!("/proc/{}", program.unwrap().child.id());
        assert!(!Path::new(&entry).exists());
    }
}
