//! Carries the main command's output to the VM's log: as frames on the connection of the last
//! `Identify`, or else on the serial console, which is far slower and merges the two streams.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock, mpsc};
use std::thread;
use std::time::Duration;

use mvm_wire::stream::{Frame, MAX_DATA};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::mailbox::{self, Generation};
use super::server::is_closed;

/// How long a capture or the VM's exit waits for the host to log the output so far.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(30);
/// How much output is kept while there is no connection yet. A `post-restore` hook runs in that
/// time, and may wait for a program that prints. Beyond this, such a program blocks.
const MAX_BACKLOG_BYTES: usize = 4 << 20;

/// Where output goes. The lock is held from reading a pipe until the bytes have been passed on, so
/// that they stay in order.
static SINK: Mutex<Sink> = Mutex::new(Sink::Console);
/// Notified when [`resume`] has replaced the sink.
static RESUMED: Condvar = Condvar::new();
/// The connection of `Sink::Host`, so that it can be shut down while a write to it blocks.
static CONNECTION: Mutex<Option<Arc<UnixStream>>> = Mutex::new(None);
static PIPES: OnceLock<[Pipe; 2]> = OnceLock::new();

/// The reading end of one of the main command's pipes, and the kind of frame that carries it.
type Pipe = (File, fn(Vec<u8>) -> Frame);

enum Sink {
    Console,
    /// The host of the VM with this generation.
    Host(Arc<UnixStream>, Generation),
    /// Memory, until an `Identify` is done.
    Backlog {
        frames: Vec<Frame>,
        bytes: usize,
    },
}

impl Sink {
    const EMPTY_BACKLOG: Self = Self::Backlog { frames: Vec::new(), bytes: 0 };

    fn write(&mut self, frame: Frame) {
        let (Frame::Output(data) | Frame::Error(data)) = &frame else { return };
        match self {
            // If the console fails, there is no other place for the output.
            Self::Console => drop(io::stdout().write_all(data).and_then(|()| io::stdout().flush())),
            Self::Host(connection, generation) => {
                // The first write after the host has gone would succeed, and be lost.
                if is_closed(connection) || frame.write_to(&**connection).is_err() {
                    // In a clone, and after `suspend`, another connection is on its way.
                    let is_lost =
                        CONNECTION.lock().take().is_some() && *generation == mailbox::generation();
                    *self = if is_lost { Self::Console } else { Self::EMPTY_BACKLOG };
                    self.write(frame);
                }
            }
            Self::Backlog { frames, bytes } => {
                *bytes += data.len() + size_of::<Frame>();
                frames.push(frame);
            }
        }
    }

    /// Passes on what one read of `pipe` gives, and returns its length. It does not wait for data.
    fn relay(&mut self, (pipe, wrap): &Pipe) -> usize {
        let waiting = rustix::io::ioctl_fionread(pipe).unwrap_or(0);
        let mut data = vec![0; MAX_DATA.min(waiting.try_into().unwrap_or(MAX_DATA))];
        let len = (&mut &*pipe).read(&mut data).unwrap_or(0);
        if len > 0 {
            data.truncate(len);
            self.write(wrap(data));
        }
        len
    }
}

/// Locks the sink, once it can take more.
fn lock_sink() -> MutexGuard<'static, Sink> {
    let mut sink = SINK.lock();
    RESUMED.wait_while(
        &mut sink,
        |sink| matches!(sink, Sink::Backlog { bytes, .. } if *bytes > MAX_BACKLOG_BYTES),
    );
    sink
}

/// Adds an `Output` or `Error` frame to the log.
pub(super) fn write(frame: Frame) {
    lock_sink().write(frame);
}

/// Starts a thread that logs two pipes, which are to be the main command's standard output and
/// error. Returns their writing ends.
pub(super) fn open_pipes() -> io::Result<[OwnedFd; 2]> {
    let (output, error) = (io::pipe()?, io::pipe()?);
    let file = |reader: io::PipeReader| File::from(OwnedFd::from(reader));
    let pipes: [Pipe; 2] = [(file(output.0), Frame::Output), (file(error.0), Frame::Error)];
    PIPES.set(pipes).map_err(|_| io::Error::other("the VM's command has been started already"))?;
    // A pipe that has no writer can get one again, through /proc/1/fd. With these, it never ends.
    let kept_writers = (output.1.try_clone()?, error.1.try_clone()?);
    thread::Builder::new().spawn(move || {
        let (pipes, _kept_writers) = (PIPES.wait(), kept_writers);
        loop {
            let mut fds =
                pipes.each_ref().map(|(pipe, _)| PollFd::new(pipe.as_fd(), PollFlags::POLLIN));
            let _ = poll(&mut fds, PollTimeout::NONE);
            for (pipe, _) in pipes.iter().zip(fds).filter(|(_, fd)| fd.any() == Some(true)) {
                lock_sink().relay(pipe);
            }
        }
    })?;
    Ok([output.1.into(), error.1.into()])
}

/// Ends the current connection, and keeps all output in memory until [`resume`].
pub(super) fn suspend() {
    if let Some(connection) = CONNECTION.lock().take() {
        let _ = connection.shutdown(Shutdown::Both);
    }
    let mut sink = SINK.lock();
    if !matches!(*sink, Sink::Backlog { .. }) {
        *sink = Sink::EMPTY_BACKLOG;
    }
}

/// Sends the output since [`suspend`], and all later output, to `host` or else to the console.
pub(super) fn resume(host: Option<UnixStream>) {
    let (host, mut sink) = (host.map(Arc::new), SINK.lock());
    CONNECTION.lock().clone_from(&host);
    let next = host.map_or(Sink::Console, |host| Sink::Host(host, mailbox::generation()));
    if let Sink::Backlog { frames, .. } = std::mem::replace(&mut *sink, next) {
        frames.into_iter().for_each(|frame| sink.write(frame));
    }
    RESUMED.notify_all();
}

/// Waits until the host has logged all output so far, so that a clone neither repeats nor loses
/// any. The workload must be frozen. The console is too slow to wait for.
pub(super) fn flush_for_capture() {
    if CONNECTION.lock().is_some() {
        flush_with_timeout();
    }
}

/// Waits until all output so far is in the log. The workload must have ended.
pub(super) fn flush_for_exit() {
    // The console is slow, but unlike the host it never stops, so it needs no time limit.
    if !flush_with_timeout() && CONNECTION.lock().is_none() {
        drain_pipes(&mut SINK.lock());
    }
}

/// Empties the pipes, and waits for the host's acknowledgement. Returns false on a timeout.
fn flush_with_timeout() -> bool {
    let (done, wait) = mpsc::channel();
    let _ = thread::Builder::new().spawn(move || {
        let mut sink = SINK.lock();
        RESUMED.wait_while(&mut sink, |sink| matches!(sink, Sink::Backlog { .. }));
        drain_pipes(&mut sink);
        if let Sink::Host(host, _) = &*sink {
            // If the connection has ended, the next write finds that out.
            let _ = Frame::Output(Vec::new())
                .write_to(&**host)
                .and_then(|()| Frame::read_from(&**host));
        }
        let _ = done.send(());
    });
    wait.recv_timeout(FLUSH_TIMEOUT).is_ok()
}

/// Passes on what the pipes hold now, and no more, since a writer may be running again by then.
fn drain_pipes(sink: &mut Sink) {
    for pipe in PIPES.get().into_iter().flatten() {
        let mut left = rustix::io::ioctl_fionread(&pipe.0).unwrap_or(0);
        while left > 0
            && let len @ 1.. = sink.relay(pipe)
        {
            left = left.saturating_sub(len as u64);
        }
    }
}
