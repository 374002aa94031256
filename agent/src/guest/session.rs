//! Runs a command with its streams on a connection.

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
use super::spawn::NotStarted;
use super::{mailbox, scrub, shutdown, sys};
use crate::protocol::Command;
use mvm_wire::stream::{Frame, INPUT_WINDOW, MAX_DATA, WindowSize};

/// What `timeout(1)` exits with.
const TIMED_OUT: u8 = 124;
/// Once the command has ended, this many reads empty any pipe. More would follow its descendants.
const LAST_READS: usize = 32;
const END_OF_FILE: u8 = 4;

/// What becomes of a command whose connection ends. In the VM where it began, it is killed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum InClones {
    IsKilled,
    /// Its output goes to the console.
    GoesOn,
}

struct Session {
    connection: UnixStream,
    sending: Mutex<()>,
    child: Child,
    terminal: Option<File>,
}

type Output = (File, fn(Vec<u8>) -> Frame);

/// Returns the status, once that is sent.
pub(super) fn run(
    connection: UnixStream,
    command: &Command,
    terminal: Option<WindowSize>,
    timeout: Option<Duration>,
    in_clones: InClones,
) -> u8 {
    let sender = connection.try_clone();
    let run = || {
        let (session, input, outputs) = Session::start(connection, command, terminal)?;
        let listener = session.clone();
        let listening = thread::Builder::new().spawn(move || listener.listen(input, in_clones));
        listening.inspect_err(|_| session.child.kill())?;
        let (status, message) =
            session.finish(outputs, timeout, in_clones).inspect_err(|_| session.child.kill())?;
        shutdown::withhold_if_killed(status);
        let _ = session.send(&Frame::Exit { status, message });
        Ok(status)
    };
    run().unwrap_or_else(|NotStarted { status, message }| {
        let _ = sender.and_then(|sender| Frame::Exit { status, message }.write_to(sender));
        status
    })
}

impl Session {
    fn start(
        connection: UnixStream,
        command: &Command,
        terminal: Option<WindowSize>,
    ) -> Result<(Arc<Self>, File, Vec<Output>), NotStarted> {
        let file = |fd: OwnedFd| File::from(fd);
        let (theirs, input, outputs, terminal): (_, _, Vec<Output>, _) = match terminal {
            Some(size) => {
                let (ours, theirs) = open_terminal(size)?;
                let streams = [theirs.try_clone()?, theirs.try_clone()?, theirs];
                (streams, ours.try_clone()?, vec![(ours.try_clone()?, Frame::Output)], Some(ours))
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
        let child = command.spawn(theirs, terminal.is_some())?;
        Ok((
            Arc::new(Self { connection, sending: Mutex::new(()), child, terminal }),
            input,
            outputs,
        ))
    }

    fn send(&self, frame: &Frame) -> io::Result<()> {
        let _sending = self.sending.lock();
        frame.write_to(&self.connection)
    }

    /// Acts on the caller's frames. Input goes through a thread, so that it holds up no signal.
    fn listen(self: Arc<Self>, input: File, in_clones: InClones) {
        let (generation, (queue, queued)) =
            (mailbox::generation(), mpsc::sync_channel(INPUT_WINDOW));
        let feeder = self.clone();
        let feeding = thread::Builder::new().spawn(move || feeder.feed(&queued, input));
        while feeding.is_ok()
            && let Ok(frame) = Frame::read_from(&self.connection)
        {
            match (frame, &self.terminal) {
                (Frame::Input(bytes), _) => drop(queue.send(bytes)),
                (Frame::Signal(number), _) => self.child.signal(number.into()),
                (Frame::Resize(size), Some(terminal)) => drop(sys::resize(terminal, size)),
                _ => {}
            }
        }
        if in_clones == InClones::IsKilled || mailbox::generation() == generation {
            self.child.kill();
        }
    }

    fn feed(&self, queued: &Receiver<Vec<u8>>, mut input: File) {
        let mut line_is_open = false;
        for bytes in queued {
            let Some(&last) = bytes.last() else {
                // On a terminal, the first only ends a line that is open.
                let end = &[END_OF_FILE; 2][..1 + usize::from(line_is_open)];
                let _ = self.terminal.as_ref().map(|_| input.write_all(end));
                return;
            };
            line_is_open = !matches!(last, b'\n' | b'\r');
            // A command may close its input and go on.
            let _ = input.write_all(&bytes);
            let _ = self.send(&Frame::InputTaken);
        }
    }

    /// Returns the command's status. The time is kept apart from the output, which a caller that
    /// does not read would hold up.
    fn finish(
        &self,
        outputs: Vec<Output>,
        timeout: Option<Duration>,
        in_clones: InClones,
    ) -> io::Result<(u8, String)> {
        let expired = thread::scope(|scope| {
            let expire =
                |limit| (!self.child.ends_within(limit)).then(|| self.child.kill()).map(|()| limit);
            let timer = timeout
                .map(|limit| thread::Builder::new().spawn_scoped(scope, move || expire(limit)))
                .transpose()?;
            self.relay(outputs, in_clones);
            Ok::<_, io::Error>(timer.and_then(|timer| timer.join().ok()?))
        })?;
        Ok(match (self.child.wait(), expired.map(|limit| limit.as_secs_f32())) {
            (_, Some(limit)) => {
                (TIMED_OUT, format!("the command did not end in {limit} s, and was killed"))
            }
            (status, None) => (status, String::new()),
        })
    }

    /// Passes the output on until the command has ended.
    fn relay(&self, mut outputs: Vec<Output>, in_clones: InClones) {
        let (mut buffer, mut last_reads) = (vec![0; MAX_DATA], 0);
        while last_reads < LAST_READS {
            // The command comes first, so all that it wrote before it ended shows with that.
            let fds = [self.child.as_fd()]
                .into_iter()
                .chain(outputs.iter().map(|output| output.0.as_fd()));
            let mut fds: Vec<PollFd> = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
            if poll(&mut fds, PollTimeout::NONE) == Err(Errno::EINTR) {
                continue;
            }
            let ready: Vec<bool> = fds.iter().map(|fd| fd.any() == Some(true)).collect();
            if ready[0] {
                last_reads = if ready[1..].contains(&true) { last_reads + 1 } else { LAST_READS };
            }
            let mut ready = ready[1..].iter();
            outputs.retain_mut(|(file, wrap)| {
                if ready.next() != Some(&true) {
                    return true;
                }
                let Ok(len @ 1..) = file.read(&mut buffer) else { return false };
                if self.send(&wrap(buffer[..len].to_vec())).is_err()
                    && in_clones == InClones::GoesOn
                {
                    let _ = io::stdout().write_all(&buffer[..len]).and(io::stdout().flush());
                }
                true
            });
        }
        // What the command left running would die of a closed pipe.
        for (mut file, _) in outputs {
            let _ = thread::Builder::new().spawn(move || {
                let _ = io::copy(&mut file, &mut io::sink());
                scrub::clear_stack();
            });
        }
    }
}

/// `openpty` would let a command that starts at the same time inherit both ends.
fn open_terminal(size: WindowSize) -> io::Result<(File, OwnedFd)> {
    let flags = OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
    let ours = posix_openpt(flags)?;
    unlockpt(&ours)?;
    sys::resize(&ours, size)?;
    let theirs = open(ptsname_r(&ours)?.as_str(), flags, Mode::empty())?;
    Ok((OwnedFd::from(ours).into(), theirs))
}
