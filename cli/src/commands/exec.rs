//! Connects this process's streams and signals to a command in a guest, for `mvm exec` and for a
//! foreground `mvm run` of an image.

use std::io::{self, ErrorKind, IsTerminal, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::pin::pin;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures::{StreamExt, stream};
use mvm_api::{self as api, ErrorCode, ExecResult, Name};
use mvm_client::{Client, Stream};
use mvm_lab::RawMode;
use mvm_wire::stream::{CommandOutput, Frame, INPUT_WINDOW, MAX_DATA, WindowSize};
use nix::sys::signal::Signal::{
    self, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH,
};
use parking_lot::Mutex;
use tokio::signal::unix::signal;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::{millis, vm};
use crate::args::Exec;
use crate::output::{self, Output};

const FORWARDED_SIGNALS: [Signal; 7] =
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH];
/// The number of Ctrl-Cs after which mvm stops waiting, since a stuck guest acts on no signal.
const MAX_INTERRUPTS: u32 = 3;
/// How long to wait for a VM's end after its stream broke. The stream breaks a little before the
/// daemon learns that the VM has ended.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

/// A blocking function that returns the next frame from the guest.
pub type NextFrame<'a> = &'a mut dyn FnMut() -> io::Result<Frame>;

/// A command in a guest, and how this process's standard input is connected to it.
pub struct RemoteCommand<'a> {
    pub vm: &'a Name,
    pub forwards_input: bool,
    pub tty: bool,
}

/// Shuts the stream's socket down when dropped. Closing it would not be enough, because the thread
/// that reads standard input still holds the socket.
struct ShutdownOnDrop(UnixStream);

impl Drop for ShutdownOnDrop {
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

pub async fn run(client: &Client, out: Output, args: Exec) -> Result<ExitCode> {
    let command = RemoteCommand { vm: &args.vm, forwards_input: args.interactive, tty: args.tty };
    let (process, terminal) = (args.process.into_request(args.command), args.tty.then(terminal));
    let request = api::Exec { process, terminal, timeout_ms: args.timeout.map(millis) };
    let stream = client.exec_stream(&args.vm, &request).await?;
    if !out.json {
        return Ok(command.run(client, stream, move |next| print_output(out, next)).await?.into());
    }
    let show = move |next: NextFrame| {
        let CommandOutput { status, stdout, stderr, error } = CommandOutput::collect(next)?;
        let result = ExecResult { exit_code: status, stdout, stderr, error };
        let shown = out.show(&result, |_| String::new());
        if result.exit_code == 0 { shown.map(|()| 0) } else { Ok(result.exit_code) }
    };
    Ok(command.run(client, stream, show).await?.into())
}

/// Prints the command's output as it comes, and returns its status.
pub fn print_output(out: Output, next: NextFrame) -> Result<u8> {
    loop {
        match next()? {
            Frame::Output(bytes) => out.guest_output(&bytes)?,
            Frame::Error(bytes) => io::stderr().write_all(&bytes)?,
            Frame::Exit { status, message } => {
                if !message.is_empty() {
                    output::print_error(&message);
                }
                return Ok(status);
            }
            _ => {}
        }
    }
}

/// Returns the size of this process's terminal, for a request that asks for one in the guest.
pub fn terminal() -> api::Terminal {
    let WindowSize { rows, columns } = window_size();
    api::Terminal { rows, columns }
}

fn window_size() -> WindowSize {
    let (rows, columns) = mvm_lab::terminal_size().unwrap_or((24, 80));
    WindowSize { rows, columns }
}

impl RemoteCommand<'_> {
    /// Forwards input and signals to the command while `consume` reads its output on a blocking
    /// thread. Returns the exit status that `consume` returns.
    pub async fn run(
        &self,
        client: &Client,
        stream: Stream,
        consume: impl FnOnce(NextFrame) -> Result<u8> + Send + 'static,
    ) -> Result<u8> {
        let Stream { mut reader, writer: socket } = stream;
        let _shutdown = ShutdownOnDrop(socket.try_clone()?);
        let mut signals = Vec::new();
        for number in FORWARDED_SIGNALS {
            let mut listener = signal((number as i32).into())?;
            signals.push(
                stream::poll_fn(move |context| listener.poll_recv(context)).map(move |()| number),
            );
        }
        let mut signals = stream::select_all(signals);
        let _raw = (self.tty && self.forwards_input && io::stdin().is_terminal())
            .then(RawMode::enter)
            .transpose()?;

        let (socket, (in_flight, taken)) =
            (Arc::new(Mutex::new(socket)), mpsc::sync_channel(INPUT_WINDOW));
        let sender = socket.clone();
        match (self.forwards_input, self.tty) {
            (true, _) => drop(thread::spawn(move || send_input(&sender, &in_flight))),
            (false, false) => send(&socket, &Frame::Input(Vec::new())),
            (false, true) => {}
        }
        let mut next = move || {
            let frame = Frame::read_from(&mut reader)?;
            let _ = (frame == Frame::InputTaken).then(|| taken.try_recv());
            Ok(frame)
        };
        let (mut consumed, mut interrupts) = (pin!(spawn_blocking(move || consume(&mut next))), 0);
        while interrupts < MAX_INTERRUPTS {
            tokio::select! {
                result = &mut consumed => return explain_broken_stream(client, self.vm, result?).await,
                Some(number) = signals.next() => {
                    interrupts += u32::from(number == SIGINT);
                    let frame = if number == SIGWINCH { Frame::Resize(window_size()) } else { Frame::Signal(number as u8) };
                    let socket = socket.clone();
                    spawn_blocking(move || send(&socket, &frame));
                }
            }
        }
        Ok(128 + SIGINT as u8)
    }
}

/// Sends one frame. A failure is ignored, because the stream's reader reports a broken stream.
fn send(socket: &Mutex<UnixStream>, frame: &Frame) {
    let _ = frame.write_to(&*socket.lock());
}

/// Forwards standard input until it ends. `in_flight` has one slot for each `Input` frame that may
/// be unacknowledged, so this waits while the guest is not reading.
fn send_input(socket: &Mutex<UnixStream>, in_flight: &SyncSender<()>) {
    let mut buffer = vec![0; MAX_DATA];
    while in_flight.send(()).is_ok() {
        let len = match io::stdin().read(&mut buffer) {
            Ok(len) => len,
            // The command must not take a part of its input for the whole.
            Err(error) => {
                output::print_error(&format!("cannot read standard input: {error}"));
                return send(socket, &Frame::Signal(Signal::SIGKILL as u8));
            }
        };
        send(socket, &Frame::Input(buffer[..len].to_vec()));
        if len == 0 {
            return;
        }
    }
}

/// Replaces the error of a stream that broke off with one that says what happened to its VM. Any
/// other result is returned unchanged.
pub async fn explain_broken_stream<T>(
    client: &Client,
    name: &Name,
    result: Result<T>,
) -> Result<T> {
    let kind = result.as_ref().err().and_then(|error| error.downcast_ref()).map(io::Error::kind);
    if !matches!(kind, Some(ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset)) {
        return result;
    }
    Err(match timeout(EXIT_TIMEOUT, vm::wait_until_ended(client, name)).await {
        Ok(Ok(vm)) => anyhow!("the VM {name} has ended: {}", vm.exit_reason.unwrap_or_default()),
        Ok(Err(error)) if error.code() == Some(ErrorCode::NotFound) => {
            anyhow!("the VM {name} has ended: it was stopped")
        }
        _ => anyhow!("the connection to the VM {name} broke off; see `mvm logs {name}`"),
    })
}
