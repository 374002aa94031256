use std::collections::VecDeque;
use std::fmt::Display;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::io::retry_on_intr;
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, frame};

const MAX_FDS: usize = 16;
const FD_SPACE: usize = rustix::cmsg_space!(ScmRights(MAX_FDS));

/// Requests and replies over a Unix socket, each with any descriptors that belong to it.
#[derive(Debug)]
pub struct Channel {
    stream: UnixStream,
    version: u32,
}

/// The descriptors that came with a message, in the order they were sent.
#[derive(Debug, Default)]
pub struct Fds(VecDeque<OwnedFd>);

impl Fds {
    pub fn take<T: From<OwnedFd>>(&mut self) -> Result<T, Error> {
        let fd = self.0.pop_front();
        fd.map(T::from).ok_or_else(|| Error::Malformed("a descriptor is missing".to_owned()))
    }
}

impl Channel {
    pub fn new(stream: UnixStream, version: u32) -> Self {
        Self { stream, version }
    }

    /// Limits each later wait for the other side.
    pub fn with_timeout(self, timeout: Duration) -> Result<Self, Error> {
        self.stream.set_read_timeout(Some(timeout))?;
        self.stream.set_write_timeout(Some(timeout))?;
        Ok(self)
    }

    pub fn stream(&self) -> &UnixStream {
        &self.stream
    }

    pub fn into_stream(self) -> UnixStream {
        self.stream
    }

    pub fn send(&self, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> Result<(), Error> {
        let frame = frame::encode(self.version, message)?;
        let mut space = [MaybeUninit::uninit(); FD_SPACE];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
            return Err(Error::Malformed("too many descriptors".to_owned()));
        }
        let data = [IoSlice::new(&frame)];
        let send = || net::sendmsg(&self.stream, &data, &mut control, SendFlags::NOSIGNAL);
        let sent = retry_on_intr(send).map_err(io::Error::from)?;
        Ok((&self.stream).write_all(&frame[sent..])?)
    }

    pub fn receive<T: DeserializeOwned>(&self) -> Result<(T, Fds), Error> {
        let mut reader = FdReader { socket: self.stream.as_fd(), fds: Fds::default() };
        Ok((frame::read(self.version, &mut reader)?, reader.fds))
    }

    /// Answers a request with a value.
    pub fn reply(&self, value: &impl Serialize, fds: &[BorrowedFd<'_>]) -> Result<(), Error> {
        self.send(&Ok::<_, String>(value), fds)
    }

    /// Answers a request with a failure, which the caller gets as `Error::Refused`.
    pub fn refuse(&self, error: &impl Display) -> Result<(), Error> {
        self.send(&Err::<(), _>(error.to_string()), &[])
    }

    /// Waits for what `reply` or `refuse` sent.
    pub fn answer<T: DeserializeOwned>(&self) -> Result<(T, Fds), Error> {
        let (answer, fds): (Result<T, String>, _) = self.receive()?;
        Ok((answer.map_err(Error::Refused)?, fds))
    }

    pub fn call<T: DeserializeOwned>(
        &self,
        request: &impl Serialize,
        fds: &[BorrowedFd<'_>],
    ) -> Result<(T, Fds), Error> {
        self.send(request, fds)?;
        self.answer()
    }
}

/// Reads bytes, and keeps the descriptors that arrive with them.
struct FdReader<'a> {
    socket: BorrowedFd<'a>,
    fds: Fds,
}

impl Read for FdReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut space = [MaybeUninit::uninit(); FD_SPACE];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let data = &mut [IoSliceMut::new(buffer)];
        let received = net::recvmsg(self.socket, data, &mut control, RecvFlags::CMSG_CLOEXEC)?;
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(fds) = message {
                self.fds.0.extend(fds.take(MAX_FDS - self.fds.0.len()));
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
            a.send(&"first", &[]).unwrap();
            a.send(&"x".repeat(4 << 20), &[file.as_fd()]).unwrap();
        });
        let (first, mut fds) = b.receive::<String>().unwrap();
        assert_eq!(first, "first");
        assert!(fds.take::<File>().is_err());
        let (second, mut fds) = b.receive::<String>().unwrap();
        assert_eq!(second.len(), 4 << 20);
        assert_eq!(fds.take::<File>().unwrap().metadata().unwrap().len(), 5);
        sender.join().unwrap();
        assert!(matches!(b.receive::<String>(), Err(Error::Closed)));
    }

    #[test]
    fn a_refusal_arrives_in_the_other_sides_words() {
        let (a, b) = pair();
        a.refuse(&"no such page").unwrap();
        assert_eq!(b.answer::<u64>().unwrap_err().to_string(), "no such page");
    }
}
