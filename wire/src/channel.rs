//! Typed messages over a Unix socket, with file descriptors passed as `SCM_RIGHTS`.

use std::fmt::Display;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::io::retry_on_intr;
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::fd::with_message_fds;
use crate::{Error, FailureKind, Fd, Refusal, frame};

/// The most descriptors that the kernel accepts in one message.
const MAX_FDS: usize = 253;
const FD_SPACE: usize = rustix::cmsg_space!(ScmRights(MAX_FDS));

/// A connection that carries requests and replies. Any [`Fd`] in a message is sent along with it.
#[derive(Debug)]
pub struct Channel {
    stream: UnixStream,
    version: u32,
}

impl Channel {
    /// Wraps a connected socket. A message with another protocol `version` is rejected.
    pub fn new(stream: UnixStream, version: u32) -> Self {
        Self { stream, version }
    }

    /// Sets a timeout for each later read and write.
    pub fn with_timeout(self, timeout: Duration) -> Result<Self, Error> {
        self.stream.set_read_timeout(Some(timeout))?;
        self.stream.set_write_timeout(Some(timeout))?;
        Ok(self)
    }

    pub fn stream(&self) -> &UnixStream {
        &self.stream
    }

    /// Sends one message, with the descriptors that it contains.
    pub fn send(&self, message: &impl Serialize) -> Result<(), Error> {
        let (frame, fds) = with_message_fds(Vec::new(), || frame::encode(self.version, message));
        let (frame, fds) = (frame?, Vec::from_iter(fds.iter().map(Fd::as_fd)));
        let mut space = [MaybeUninit::uninit(); FD_SPACE];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(&fds)) {
            return Err(Error::Malformed("too many descriptors".to_owned()));
        }
        let data = [IoSlice::new(&frame)];
        let send = || net::sendmsg(&self.stream, &data, &mut control, SendFlags::NOSIGNAL);
        let sent = retry_on_intr(send).map_err(io::Error::from)?;
        Ok((&self.stream).write_all(&frame[sent..])?)
    }

    /// Waits for one message.
    pub fn receive<T: DeserializeOwned>(&self) -> Result<T, Error> {
        let mut reader = FdReader::new(&self.stream);
        let body = frame::read_body(self.version, &mut reader)?;
        with_message_fds(reader.fds, || frame::decode(&body)).0
    }

    /// Answers a request with a value.
    pub fn reply(&self, value: &impl Serialize) -> Result<(), Error> {
        self.send(&Ok::<_, String>(value))
    }

    /// Answers a request with a failure, which the caller gets as `Error::Refused`.
    pub fn refuse(&self, kind: FailureKind, error: &impl Display) -> Result<(), Error> {
        self.send(&Err::<(), _>(Refusal::new(kind, error)))
    }

    /// Like `refuse`, with a message alone. The agent uses this: a host does not trust a guest to
    /// say whose fault a failure is, and every version of mvm can read this form.
    pub fn refuse_without_kind(&self, error: &impl Display) -> Result<(), Error> {
        self.send(&Err::<(), _>(error.to_string()))
    }

    /// Waits for the reply to a request. If the other side refused, the result is `Error::Refused`.
    pub fn answer<T: DeserializeOwned>(&self) -> Result<T, Error> {
        self.receive::<Result<T, Refusal>>()?.map_err(Error::Refused)
    }

    /// Sends a request, and waits for its reply.
    pub fn call<T: DeserializeOwned>(&self, request: &impl Serialize) -> Result<T, Error> {
        self.send(request)?;
        self.answer()
    }
}

/// A reader for a Unix socket that also collects the descriptors which arrive with the bytes.
pub struct FdReader<'a> {
    socket: BorrowedFd<'a>,
    fds: Vec<Fd>,
}

impl<'a> FdReader<'a> {
    pub fn new(socket: &'a UnixStream) -> Self {
        Self { socket: socket.as_fd(), fds: Vec::new() }
    }

    pub fn into_fds(self) -> Vec<Fd> {
        self.fds
    }
}

impl Read for FdReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut space = [MaybeUninit::uninit(); FD_SPACE];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let data = &mut [IoSliceMut::new(buffer)];
        let received = net::recvmsg(self.socket, data, &mut control, RecvFlags::CMSG_CLOEXEC)?;
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(fds) = message {
                self.fds.extend(fds.take(MAX_FDS - self.fds.len()).map(Fd::new));
            }
        }
        Ok(received.bytes)
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::unix::fs::FileExt;
    use std::thread;

    use super::*;

    fn pair() -> (Channel, Channel) {
        let (a, b) = UnixStream::pair().unwrap();
        (Channel::new(a, 1), Channel::new(b, 1))
    }

    #[test]
    fn descriptors_stay_with_their_message_however_long() {
        let (a, b) = pair();
        let sender = thread::spawn(move || {
            let file = tempfile::tempfile().unwrap();
            file.write_all_at(b"12345", 0).unwrap();
            a.send(&0).unwrap();
            a.send(&("x".repeat(4 << 20), [None, Some(Fd::new(file))])).unwrap();
        });
        assert!(matches!(b.receive::<Fd>(), Err(Error::Malformed(_))));
        let (text, [none, file]): (String, [Option<Fd>; 2]) = b.receive().unwrap();
        assert!(text.len() == 4 << 20 && none.is_none());
        assert_eq!(file.unwrap().into_owned::<File>().unwrap().metadata().unwrap().len(), 5);
        sender.join().unwrap();
        assert!(matches!(b.receive::<String>(), Err(Error::Closed)));
    }

    #[test]
    fn a_refusal_arrives_with_its_kind_and_message() {
        let (a, b) = pair();
        a.refuse(FailureKind::StoreDamaged, &"no such page").unwrap();
        a.refuse_without_kind(&"no such page").unwrap();
        for kind in [FailureKind::StoreDamaged, FailureKind::Unspecified] {
            let Err(Error::Refused(refusal)) = b.answer::<u64>() else { panic!("no refusal") };
            assert_eq!((refusal.kind, &*refusal.message), (kind, "no such page"));
        }
    }
}
