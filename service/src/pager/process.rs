//! Finds the page handler's process, or starts one.

use std::fs::OpenOptions;
use std::io::{self, BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use mvm_uffd_handler::Handler;
use mvm_wire::Process;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::Home;
use crate::error::{Error, Result};
use crate::vm::Watched;

pub(crate) struct Program {
    pub path: PathBuf,
    pub environment: Vec<(&'static str, String)>,
}

/// A handler outlives its service, so there may be one already. Gives `None` if none stays up.
pub(super) async fn find_or_start(program: &Program, home: &Home) -> Result<Option<Watched>> {
    let handler = Handler::new(home.handler_socket());
    for attempt in 0..20 {
        if let Ok(pid) = handler.pid()
            && let Ok(process) = Process::open(pid)
            && !process.has_ended()
        {
            return Watched::new(pid, process).map(Some);
        }
        // One that is still starting, or still dying, holds the lock and does not listen.
        sleep(Duration::from_millis(5) * attempt).await;
        let command = command(program, home)?;
        spawn_blocking(move || start(command))
            .await?
            .map_err(Error::file("start", &program.path))?;
    }
    Ok(None)
}

fn command(program: &Program, home: &Home) -> Result<Command> {
    let log = OpenOptions::new().append(true).create(true).open(home.log());
    let log = log.map_err(Error::file("open", &home.log()))?;
    let mut command = Command::new(&program.path);
    command.envs(program.environment.iter().cloned());
    command.arg("--socket").arg(home.handler_socket()).arg("--cache").arg(home.chunk_cache());
    command.arg("--learned").arg(home.learned_cache());
    command.arg("--known-stores").arg(home.known_stores());
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log);
    command.current_dir("/").process_group(0);
    Ok(command)
}

/// Returns once the handler listens, or has exited.
fn start(mut command: Command) -> io::Result<()> {
    let mut child = command.spawn()?;
    let stdout = child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
    if BufReader::new(stdout).read_line(&mut String::new())? == 0 {
        child.wait()?;
    }
    Ok(())
}
