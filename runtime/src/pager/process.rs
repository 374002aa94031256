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

use crate::error::{Error, Result};
use crate::process::AsyncProcess;

/// How `mvm-uffd-handler` is started, and where its files are.
pub struct HandlerProgram {
    pub path: PathBuf,
    pub environment: Vec<(&'static str, String)>,
    pub socket: PathBuf,
    /// The file that its messages are appended to.
    pub log: PathBuf,
    pub chunk_cache: PathBuf,
    /// The folder for the working sets that it learns.
    pub learned_cache: PathBuf,
    pub known_stores: PathBuf,
}

/// Returns the handler that listens on the socket, which may have outlived an earlier daemon, or else
/// starts one. Returns `None` if no handler stays up.
pub(super) async fn find_or_start(program: &HandlerProgram) -> Result<Option<AsyncProcess>> {
    let handler = Handler::new(program.socket.clone());
    for attempt in 0..20 {
        if let Ok(pid) = handler.pid()
            && let Ok(process) = Process::open(pid)
            && !process.has_ended()
        {
            return AsyncProcess::new(pid, process).map(Some);
        }
        // A handler that is still starting, or still dying, holds the lock and does not listen.
        sleep(Duration::from_millis(5) * attempt).await;
        let command = command(program)?;
        spawn_blocking(move || start(command))
            .await?
            .map_err(Error::file("start", &program.path))?;
    }
    Ok(None)
}

fn command(program: &HandlerProgram) -> Result<Command> {
    let log = OpenOptions::new().append(true).create(true).open(&program.log);
    let log = log.map_err(Error::file("open", &program.log))?;
    let mut command = Command::new(&program.path);
    command.envs(program.environment.iter().cloned());
    command.arg("--socket").arg(&program.socket).arg("--cache").arg(&program.chunk_cache);
    command.arg("--learned").arg(&program.learned_cache);
    command.arg("--known-stores").arg(&program.known_stores);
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
