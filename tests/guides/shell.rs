//! A shell that runs one command at a time, and keeps its variables between commands.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::Instant;
use std::{env, thread};

use nix::sys::signal::killpg;
use nix::unistd::Pid;

use crate::support::*;

/// The shell prints this after each command, followed by the command's exit status.
const END_MARKER: &str = "-- exit status ";

pub struct Shell {
    process: Child,
    output: Receiver<String>,
}

impl Shell {
    /// Starts a shell in the folder and environment of `host`, with the built `mvm` on its `PATH`.
    pub fn on(host: &Host) -> Self {
        let programs = Path::new(MVM).parent().unwrap();
        let mut bash = Command::new("bash");
        bash.env_clear().envs(host.environment.clone()).current_dir(host.path(""));
        bash.env("PATH", format!("{}:{}", programs.display(), env::var("PATH").unwrap()));
        Self::start(bash)
    }

    /// Starts `bash`, a command that runs a shell which reads its standard input.
    pub fn start(mut bash: Command) -> Self {
        bash.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0);
        let mut process = bash.spawn().unwrap();
        let lines = BufReader::new(process.stdout.take().unwrap()).split(b'\n');
        let (sender, output) = mpsc::channel();
        thread::spawn(move || {
            for line in lines.map_while(Result::ok) {
                let _ = sender.send(String::from_utf8_lossy(&line).into_owned());
            }
        });
        Self { process, output }
    }

    /// Runs a command, and returns its exit status and its output, standard error included. There
    /// is no status if the command did not end in time, or ended the shell.
    pub fn run(&mut self, command: &str) -> (Option<u8>, String) {
        // The final `exit` restores `$?` for the next command.
        let script = format!(
            "{{ {command}\n}} </dev/null 2>&1\n\
             last_status=$?; echo \"{END_MARKER}$last_status\"; (exit $last_status)\n"
        );
        self.process.stdin.as_mut().unwrap().write_all(script.as_bytes()).unwrap();
        // This is longer than mvm's own time limits, whose errors say more.
        let deadline = Instant::now() + 2 * TIMEOUT;
        let mut output = String::new();
        while let Ok(line) =
            self.output.recv_timeout(deadline.saturating_duration_since(Instant::now()))
        {
            // The marker shares a line with output that has no final newline.
            if let Some((rest, status)) = line.split_once(END_MARKER) {
                return (Some(status.parse().unwrap()), output + rest);
            }
            output.extend([line.as_str(), "\n"]);
        }
        (None, output)
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        // The process group includes a command that hangs. The daemon is in another group.
        let _ = killpg(Pid::from_raw(self.process.id().cast_signed()), SIGKILL);
        self.process.wait().unwrap();
    }
}
