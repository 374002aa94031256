//! Accepts connections on a Unix socket, and handles each one on its own thread.
//!
//! The threads are started in advance and block in `accept`, so a request does not wait for a
//! thread to start.

use std::io;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use nix::libc::{EBADF, EINVAL, ENOTSOCK};

/// The most idle threads to keep. With two, requests that come one at a time never start a thread.
const MAX_WAITING: usize = 2;
/// Delay after a failed `accept`. The connection stays in the backlog, so a loop without a delay
/// would spin until descriptors or memory are free again.
pub const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);

/// Whether an error from `accept` means that the listener itself is unusable. Any other error
/// concerns one connection, or is a temporary shortage.
pub fn is_listener_broken(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(EBADF | EINVAL | ENOTSOCK))
}

/// Calls a blocking `accept` until it gives a connection, or the listener is broken.
pub fn accept_with_retry<T>(mut accept: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match accept() {
            Err(error) if !is_listener_broken(&error) => thread::sleep(ACCEPT_RETRY_DELAY),
            other => return other,
        }
    }
}

/// The state that the accepting threads share.
struct Acceptors<F> {
    listener: UnixListener,
    handle: F,
    /// How many threads are idle in `accept`.
    waiting: AtomicUsize,
    /// Reports a broken listener to `accept_all`.
    failures: Sender<io::Error>,
}

/// Calls `handle` for each connection. It returns only if the listener breaks, with that error.
pub fn accept_all(
    listener: UnixListener,
    handle: impl Fn(UnixStream) + Send + Sync + 'static,
) -> io::Error {
    let (failures, failure) = mpsc::channel();
    let acceptors =
        Arc::new(Acceptors { listener, handle, waiting: AtomicUsize::new(0), failures });
    while acceptors.spawn_thread().is_err() {
        thread::sleep(ACCEPT_RETRY_DELAY);
    }
    failure.recv().unwrap_or(io::ErrorKind::BrokenPipe.into())
}

impl<F: Fn(UnixStream) + Send + Sync + 'static> Acceptors<F> {
    fn spawn_thread(self: &Arc<Self>) -> io::Result<()> {
        let acceptors = self.clone();
        self.waiting.fetch_add(1, SeqCst);
        let started =
            thread::Builder::new().name("request".to_owned()).spawn(move || acceptors.run());
        started.map(drop).inspect_err(|_| _ = self.waiting.fetch_sub(1, SeqCst))
    }

    /// The body of a thread. The last idle thread starts a replacement before it handles a
    /// connection, and a thread exits afterwards if enough others are idle.
    fn run(self: &Arc<Self>) {
        loop {
            let stream = match accept_with_retry(|| self.listener.accept()) {
                Ok((stream, _)) => stream,
                Err(cause) => return drop(self.failures.send(cause)),
            };
            if self.waiting.fetch_sub(1, SeqCst) == 1 {
                // If that fails, the next connection waits until this one is answered.
                let _ = self.spawn_thread();
            }
            (self.handle)(stream);
            let is_needed = |waiting| (waiting < MAX_WAITING).then_some(waiting + 1);
            if self.waiting.fetch_update(SeqCst, SeqCst, is_needed).is_err() {
                return;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use super::*;

    #[test]
    fn only_a_broken_listener_ends_the_accepting() {
        use nix::libc::{ECONNABORTED, EMFILE, ENFILE, ENOMEM};
        let mut errors = [EMFILE, ENFILE, ENOMEM, ECONNABORTED, EBADF].into_iter();
        let accept = || Err::<(), _>(io::Error::from_raw_os_error(errors.next().unwrap()));
        assert_eq!(accept_with_retry(accept).unwrap_err().raw_os_error(), Some(EBADF));
    }

    #[test]
    fn no_connection_waits_for_another() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("socket");
        let listener = crate::bind(&path).unwrap();
        thread::spawn(|| accept_all(listener, |stream| drop(io::copy(&mut &stream, &mut &stream))));
        for _ in 0..3 {
            let open: Vec<_> = (0..20).map(|_| crate::connect(&path).unwrap()).collect();
            for mut stream in open.iter().rev() {
                let mut echo = [0];
                stream.write_all(&[7]).and_then(|()| stream.read_exact(&mut echo)).unwrap();
                assert_eq!(echo, [7]);
            }
        }
    }
}
