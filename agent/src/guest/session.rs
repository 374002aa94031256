//! Runs a command for `exec` or a foreground `run`, and carries its input, output and signals as
//! [frames](mvm_wire::stream) on the host's connection.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::pty::{posix_openpt, ptsname_r, unlockpt};
use nix::sys::stat::Mode;
use parking_lot::Mutex;

use super::children::Child;
use super::interrupts::{self, MAX_IGNORED_INTERRUPTS};
use super::spawn::SpawnError;
use super::workload::Workload;
use super::{mailbox, output, scrub, sys};
use crate::protocol::Command;
use mvm_wire::stream::{Frame, INPUT_WINDOW, MAX_DATA, WindowSize};

/// The status of a command that timed out, as with `timeout(1)`.
const TIMED_OUT: u8 = 124;
/// The status of a command that got SIGKILL.
pub(super) const KILLED: u8 = 137;
/// How many more reads to make after the command has ended. This many empty any pipe. Without a
/// limit, a background process that keeps writing would keep the session open.
const MAX_READS_AFTER_EXIT: usize = 32;
/// Ctrl-D, which ends the input on a terminal.
const END_OF_FILE: u8 = 4;

/// Which of the workload's commands a session runs. In the VM where the command started, losing the
/// connection kills it.
#[derive(Clone, Copy)]
pub(super) enum Role<'a> {
    /// A command of `exec`. It is also killed in a clone, where its connection does not exist.
    Exec { timeout: Option<Duration> },
    /// The main command. In a clone it keeps running, and its output goes to the log.
    Main { on_start: &'a dyn Fn() },
}

/// A running command, and the connection to its caller.
struct Session {
    connection: UnixStream,
    /// Held while a frame is written, so that frames from different threads do not mix.
    sending: Mutex<()>,
    child: Arc<Child>,
    is_main: bool,
    /// The master side of the command's pseudo-terminal, if it has one.
    terminal: Option<File>,
}

/// One of the command's output streams, and the kind of frame that carries it.
type Output = (File, fn(Vec<u8>) -> Frame);

/// Runs `command` to its end, sends its exit status to the caller, and returns that status.
pub(super) fn run(
    workload: &Workload,
    connection: UnixStream,
    command: &Command,
    terminal: Option<WindowSize>,
    role: Role,
) -> u8 {
    // The kernel kills a command of `exec` when the main command ends, and starts no new one. That
    // must not pass for the command's own status. If none is sent, the stream ends with the VM, and
    // the client reports why the VM ended.
    let block_if_vm_is_ending = || {
        while matches!(role, Role::Exec { .. }) && workload.is_ending() {
            thread::park();
        }
    };
    let sender = connection.try_clone();
    let run = || {
        let (session, input, outputs) =
            Session::start(workload, connection, command, terminal, role)?;
        let timeout = match role {
            Role::Exec { timeout } => timeout,
            Role::Main { on_start } => {
                on_start();
                None
            }
        };
        let frame_reader = session.clone();
        let frame_thread = thread::Builder::new().spawn(move || frame_reader.handle_frames(input));
        frame_thread.inspect_err(|_| session.child.kill())?;
        let (status, message) =
            session.finish(outputs, timeout).inspect_err(|_| session.child.kill())?;
        if status == KILLED {
            block_if_vm_is_ending();
        }
        let _ = session.send(&Frame::Exit { status, message });
        Ok(status)
    };
    run().unwrap_or_else(|SpawnError { status, message }| {
        block_if_vm_is_ending();
        let _ = sender.and_then(|sender| Frame::Exit { status, message }.write_to(sender));
        status
    })
}

impl Session {
    /// Starts the command on a pseudo-terminal or on pipes. Returns the session with the agent's
    /// ends of the command's input and outputs.
    fn start(
        workload: &Workload,
        connection: UnixStream,
        command: &Command,
        terminal: Option<WindowSize>,
        role: Role,
    ) -> Result<(Arc<Self>, File, Vec<Output>), SpawnError> {
        let file = |fd: OwnedFd| File::from(fd);
        let (child_streams, input, outputs, terminal): (_, _, Vec<Output>, _) = match terminal {
            Some(size) => {
                let (master, slave) = workload.with_files(|| open_terminal(size))?;
                let streams = [slave.try_clone()?, slave.try_clone()?, slave];
                (
                    streams,
                    master.try_clone()?,
                    vec![(master.try_clone()?, Frame::Output)],
                    Some(master),
                )
            }
            None => {
                let (input, output, error) = (io::pipe()?, io::pipe()?, io::pipe()?);
                let outputs: Vec<Output> = vec![
                    (file(output.0.into()), Frame::Output),
                    (file(error.0.into()), Frame::Error),
                ];
                (
                    [input.0.into(), output.1.into(), error.1.into()],
                    file(input.1.into()),
                    outputs,
                    None,
                )
            }
        };
        let is_main = matches!(role, Role::Main { .. });
        let spawn = if is_main { Workload::start_main } else { Workload::spawn };
        let child = spawn(workload, command, child_streams, terminal.is_some())?;
        Ok((
            Arc::new(Self { connection, sending: Mutex::new(()), child, is_main, terminal }),
            input,
            outputs,
        ))
    }

    fn send(&self, frame: &Frame) -> io::Result<()> {
        let _sending = self.sending.lock();
        frame.write_to(&self.connection)
    }

    /// Handles the caller's frames until the connection ends. Another thread writes the input, so
    /// that signals are still delivered when the command is not reading.
    fn handle_frames(self: Arc<Self>, input: File) {
        let (generation, (queue, queued)) =
            (mailbox::generation(), mpsc::sync_channel(INPUT_WINDOW));
        let input_writer = self.clone();
        let input_thread =
            thread::Builder::new().spawn(move || input_writer.write_input(&queued, input));
        let mut ignored_interrupts = 0;
        while input_thread.is_ok()
            && let Ok(frame) = Frame::read_from(&self.connection)
        {
            match (frame, &self.terminal) {
                (Frame::Input(bytes), Some(terminal)) if self.is_main => {
                    ignored_interrupts +=
                        interrupts::count_ignored(terminal, self.child.pid(), &bytes);
                    if ignored_interrupts >= MAX_IGNORED_INTERRUPTS {
                        self.child.kill();
                    }
                    drop(queue.send(bytes));
                }
                (Frame::Input(bytes), _) => drop(queue.send(bytes)),
                (Frame::Signal(number), _) => self.child.signal(number.into()),
                (Frame::Resize(size), Some(terminal)) => drop(sys::resize(terminal, size)),
                _ => {}
            }
        }
        if !self.is_main || mailbox::generation() == generation {
            self.child.kill();
        }
    }

    /// Writes the queued input to the command, and acknowledges each frame. An empty one ends the
    /// input.
    fn write_input(&self, queued: &Receiver<Vec<u8>>, mut input: File) {
        let mut is_mid_line = false;
        for bytes in queued {
            let Some(&last) = bytes.last() else {
                // On a terminal, a Ctrl-D in the middle of a line only flushes that line, so send
                // two.
                let end = &[END_OF_FILE; 2][..1 + usize::from(is_mid_line)];
                let _ = self.terminal.as_ref().map(|_| input.write_all(end));
                return;
            };
            is_mid_line = !matches!(last, b'\n' | b'\r');
            // A command may close its input and go on.
            let _ = input.write_all(&bytes);
            let _ = self.send(&Frame::InputTaken);
        }
    }

    /// Relays the output until the command ends, and returns its status and any error message. The
    /// timeout runs on its own thread, because a caller that does not read can block the output.
    fn finish(&self, outputs: Vec<Output>, timeout: Option<Duration>) -> io::Result<(u8, String)> {
        let expired = thread::scope(|scope| {
            let expire =
                |limit| (!self.child.ends_within(limit)).then(|| self.child.kill()).map(|()| limit);
            let timer = timeout
                .map(|limit| thread::Builder::new().spawn_scoped(scope, move || expire(limit)))
                .transpose()?;
            self.relay_output(outputs);
            Ok::<_, io::Error>(timer.and_then(|timer| timer.join().ok()?))
        })?;
        Ok(match (self.child.wait(), expired.map(|limit| limit.as_secs_f32())) {
            (_, Some(limit)) => {
                (TIMED_OUT, format!("the command did not end in {limit} s, and was killed"))
            }
            (status, None) => (status, String::new()),
        })
    }

    /// Sends the command's output to the caller until the command has ended.
    fn relay_output(&self, mut outputs: Vec<Output>) {
        let (mut buffer, mut reads_after_exit) = (vec![0; MAX_DATA], 0);
        while reads_after_exit < MAX_READS_AFTER_EXIT {
            // The child is polled first. So once it shows as ended, all of its output shows as
            // readable in the same call.
            let fds = [self.child.as_fd()]
                .into_iter()
                .chain(outputs.iter().map(|output| output.0.as_fd()));
            let mut fds: Vec<PollFd> = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
            if poll(&mut fds, PollTimeout::NONE) == Err(Errno::EINTR) {
                continue;
            }
            let ready: Vec<bool> = fds.iter().map(|fd| fd.any() == Some(true)).collect();
            if ready[0] {
                reads_after_exit = if ready[1..].contains(&true) {
                    reads_after_exit + 1
                } else {
                    MAX_READS_AFTER_EXIT
                };
            }
            let mut ready = ready[1..].iter();
            outputs.retain_mut(|(file, wrap)| {
                if ready.next() != Some(&true) {
                    return true;
                }
                let Ok(len @ 1..) = file.read(&mut buffer) else { return false };
                let frame = wrap(buffer[..len].to_vec());
                if self.send(&frame).is_err() && self.is_main {
                    output::write(frame);
                }
                true
            });
        }
        // Keep draining the pipes, or the command's background processes would die of SIGPIPE.
        for (mut file, _) in outputs {
            let _ = thread::Builder::new().spawn(move || {
                let _ = io::copy(&mut file, &mut io::sink());
                scrub::clear_stack();
            });
        }
    }
}

/// Opens a pseudo-terminal, and returns its master and slave. `openpty` does not set close-on-exec,
/// so a command that starts at the same time would inherit both.
fn open_terminal(size: WindowSize) -> io::Result<(File, OwnedFd)> {
    let flags = OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
    let master = posix_openpt(flags)?;
    unlockpt(&master)?;
    sys::resize(&master, size)?;
    let slave = open(ptsname_r(&master)?.as_str(), flags, Mode::empty())?;
    Ok((OwnedFd::from(master).into(), slave))
}
