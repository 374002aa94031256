//! Gives each connection a thread of its own, without a wait for one to start.

use std::io;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{self, Sender};
use std::thread;

/// With two waiting, one request at a time never starts a thread.
const MAX_WAITING: usize = 2;

struct Acceptors<F> {
    listener: UnixListener,
    answer: F,
    waiting: AtomicUsize,
    failures: Sender<io::Error>,
}

/// Calls `answer` with each connection. Returns only once no more can be accepted, with why.
pub fn accept_all(
    listener: UnixListener,
    answer: impl Fn(UnixStream) + Send + Sync + 'static,
) -> io::Error {
    let (failures, failure) = mpsc::channel();
    let acceptors =
        Arc::new(Acceptors { listener, answer, waiting: AtomicUsize::new(0), failures });
    acceptors
        .add()
        .err()
        .or_else(|| failure.recv().ok())
        .unwrap_or(io::ErrorKind::BrokenPipe.into())
}

impl<F: Fn(UnixStream) + Send + Sync + 'static> Acceptors<F> {
    fn add(self: &Arc<Self>) -> io::Result<()> {
        let own = self.clone();
        self.waiting.fetch_add(1, SeqCst);
        let started = thread::Builder::new().name("request".to_owned()).spawn(move || own.run());
        started.map(drop).inspect_err(|_| _ = self.waiting.fetch_sub(1, SeqCst))
    }

    fn run(self: &Arc<Self>) {
        loop {
            let stream = match self.listener.accept() {
                Ok((stream, _)) => stream,
                Err(cause) => return drop(self.failures.send(cause)),
            };
            if self.waiting.fetch_sub(1, SeqCst) == 1 {
                // If that fails, the next connection waits until this one is answered.
                let _ = self.add();
            }
            (self.answer)(stream);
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
