//! Runs users' commands in a guest, and copies files in and out.

use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use mvm_agent::protocol::{self, Command, PORT, Request};
use mvm_api::{Attach, ConnectToPort, CopyFiles, Exec, ExecResult, Process, Terminal};
use mvm_wire::stream::{CommandOutput, Frame, WindowSize};
use mvm_wire::{Channel, Error as WireError, FailureKind, Fd, Refusal};

use super::agent::AgentConnection;
use super::{Agent, encode_request};
use crate::error::{Error, Result};
use crate::settings::optional_duration;

/// A checked request to the agent, after which its connection carries frames.
pub struct StreamRequest(Request);

impl StreamRequest {
    pub fn exec(request: Exec) -> Result<Self> {
        let Process { command: arguments, env, workdir: folder, user } = request.process;
        if arguments.is_empty() {
            return Err(Error::Invalid("give a command".to_owned()));
        }
        let command = Command { arguments, environment: env.into_iter().collect(), folder, user };
        let timeout = optional_duration("timeout_ms", request.timeout_ms)?;
        let terminal = request.terminal.map(window_size);
        Ok(Self(Request::Exec(protocol::Exec { command, terminal, timeout })))
    }

    pub fn attach(request: Attach) -> Self {
        Self(Request::Attach { terminal: request.terminal.map(window_size) })
    }

    /// What follows this request is the bytes of a TCP connection, and not frames.
    pub fn connect(request: ConnectToPort) -> Self {
        Self(Request::Connect { port: request.port.get() })
    }

    pub fn copy_in(request: CopyFiles) -> Self {
        Self(Request::CopyIn { path: request.path, name: request.name })
    }

    pub fn copy_out(request: CopyFiles) -> Self {
        Self(Request::CopyOut { path: request.path })
    }
}

impl Agent {
    /// Runs a command with no input, and collects all of its output.
    pub async fn run_to_end(&self, request: &StreamRequest) -> Result<ExecResult> {
        let output = self.connect(&request.0).await?.run(collect_output).await?;
        let CommandOutput { status, stdout, stderr, error } = output;
        Ok(ExecResult { exit_code: status, stdout, stderr, error })
    }

    /// Starts a command with no input. Its output and its status follow on the connection, as frames.
    pub(crate) async fn start_command(&self, command: Vec<String>) -> Result<AgentConnection> {
        let process = Process { command, ..Process::default() };
        let request = StreamRequest::exec(Exec { process, ..Exec::default() })?;
        let connection = self.connect(&request.0).await?;
        end_input(&connection.stream()?);
        Ok(connection)
    }

    /// Sends the agent `request` and then `received`, and has the VMM connect it to `socket`. The
    /// stream does not pass through this process, and so outlives it.
    pub async fn hand_over(
        &self,
        socket: OwnedFd,
        request: &StreamRequest,
        received: &[u8],
    ) -> Result<()> {
        let bytes = [&encode_request(&request.0)?[..], received].concat();
        self.vmm.call("reach", move |vmm| vmm.connect_client(Fd::new(socket), PORT, bytes)).await
    }
}

fn window_size(Terminal { rows, columns }: Terminal) -> WindowSize {
    WindowSize { rows, columns }
}

fn end_input(agent: &UnixStream) {
    // This fails if the command has ended already, and its output can still be read.
    let _ = Frame::Input(Vec::new()).write_to(agent);
}

fn collect_output(agent: &Channel) -> Result<CommandOutput, WireError> {
    end_input(agent.stream());
    CommandOutput::collect(|| Frame::read_from(agent.stream())).map_err(|error| {
        match error.kind() {
            ErrorKind::FileTooLarge => WireError::Refused(Refusal::new(FailureKind::Input, error)),
            _ => error.into(),
        }
    })
}
