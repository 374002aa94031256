//! Calls that upgrade their connection to a stream of frames: exec, attach and file copies.

use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::thread;

use bytes::Bytes;
use hyper::StatusCode;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use mvm_wire::stream::{CommandOutput, Frame};
use tokio::io::copy_bidirectional;
use tokio::sync::oneshot;

use crate::connection::{Connection, Request};
use crate::endpoint::Socket;
use crate::{Endpoint, Error, Reply, Result};

/// The two ends of a stream of [`Frame`]s to a guest's agent.
///
/// Both ends block, and need no async runtime. Async code should use them in `spawn_blocking`.
pub struct Stream {
    pub reader: StreamReader,
    /// Shutting this socket down ends the stream, and wakes a thread that waits on `reader`.
    pub writer: UnixStream,
}

/// A connection to a TCP port of a guest. It is an `AsyncRead` and an `AsyncWrite`.
pub type Tunnel = TokioIo<Upgraded>;

/// The reading end of a [`Stream`]: the bytes that came with the reply's head, and then the socket.
pub type StreamReader = io::Chain<io::Cursor<Bytes>, UnixStream>;

impl Stream {
    pub fn send(&self, frame: &Frame) -> io::Result<()> {
        frame.write_to(&self.writer)
    }

    pub fn receive(&mut self) -> io::Result<Frame> {
        Frame::read_from(&mut self.reader)
    }

    /// Reads a command's output until the command exits.
    pub fn collect_output(mut self) -> io::Result<CommandOutput> {
        CommandOutput::collect(|| self.receive())
    }

    /// Sends `request`, which asks for the upgrade, on a connection of its own.
    pub(crate) async fn open(endpoint: &Endpoint, request: Request) -> Result<Self> {
        if !endpoint.is_unix() {
            return Self::open_relayed(endpoint.clone(), request).await;
        }
        let (upgraded, socket) = upgrade(endpoint, request).await?;
        let parts = upgraded.downcast::<TokioIo<Box<dyn Socket>>>();
        let received = parts.map_err(|_| Error::ConnectionLost)?.read_buf;
        Self::new(received, socket.into()).map_err(|_| Error::ConnectionLost)
    }

    /// Opens a stream over TCP. A TLS session cannot be split into two blocking ends, so a thread
    /// relays it to a socket pair. That thread has its own runtime, because the caller's runtime
    /// may not be polled while the caller blocks on the stream.
    async fn open_relayed(endpoint: Endpoint, request: Request) -> Result<Self> {
        let (caller_end, relay_end) = UnixStream::pair().map_err(Error::Connect)?;
        relay_end.set_nonblocking(true).map_err(Error::Connect)?;
        let stream = Self::new(Bytes::new(), caller_end).map_err(Error::Connect)?;
        let (report, opened) = oneshot::channel();
        let work = move || match tokio::runtime::Builder::new_current_thread().enable_io().build() {
            Ok(runtime) => runtime.block_on(relay(endpoint, request, relay_end, report)),
            Err(cause) => drop(report.send(Err(Error::Connect(cause)))),
        };
        thread::Builder::new().name("mvm-stream".to_owned()).spawn(work).map_err(Error::Connect)?;
        opened.await.unwrap_or(Err(Error::ConnectionLost)).map(|()| stream)
    }

    fn new(received: Bytes, socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(false)?;
        Ok(Self { reader: io::Cursor::new(received).chain(socket.try_clone()?), writer: socket })
    }
}

/// Makes the call, reports its outcome, and then copies between the connection and `local`.
async fn relay(
    endpoint: Endpoint,
    request: Request,
    local: UnixStream,
    mut report: oneshot::Sender<Result<()>>,
) {
    let open = async {
        let local = tokio::net::UnixStream::from_std(local).map_err(Error::Connect)?;
        let (upgraded, _) = upgrade(&endpoint, request).await?;
        Ok::<_, Error>((local, TokioIo::new(upgraded)))
    };
    let opened = tokio::select! {
        opened = open => opened,
        () = report.closed() => return,
    };
    match opened {
        Ok((mut local, mut remote)) => {
            let _ = report.send(Ok(()));
            // After a failure, the stream's reader finds the end without an `Exit` frame.
            let _ = copy_bidirectional(&mut local, &mut remote).await;
        }
        Err(error) => drop(report.send(Err(error))),
    }
}

/// Returns the upgraded connection, and a duplicate of its socket, which a `Stream` to a Unix socket
/// uses directly.
pub(crate) async fn upgrade(endpoint: &Endpoint, request: Request) -> Result<(Upgraded, OwnedFd)> {
    let mut connection = Connection::open(endpoint).await?;
    let response = connection.send(request).await?;
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        return Err(Reply::new(response, connection, None).into_error().await);
    }
    let upgraded = connection.driver.run(hyper::upgrade::on(response)).await;
    Ok((upgraded.map_err(|_| Error::ConnectionLost)?, connection.socket.into()))
}
