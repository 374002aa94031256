//! One HTTP/1.1 connection to the daemon.
//!
//! hyper does a connection's I/O in a future that callers usually spawn. Here the task that makes
//! a call polls that future itself, so a call never waits for another task or thread to be woken.

use std::fs::File;
use std::future::poll_fn;
use std::io::{ErrorKind, Read};
use std::pin::{Pin, pin};
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::Full;
use hyper::Response;
use hyper::body::Incoming;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;

use crate::{Endpoint, Error, Result};

pub(crate) type Request = hyper::Request<Full<Bytes>>;
/// The open connections that no call is using.
pub(crate) type IdleConnections = Arc<Mutex<Vec<Connection>>>;

pub(crate) struct Connection {
    sender: SendRequest<Full<Bytes>>,
    pub driver: Driver,
    /// A duplicate of the socket's descriptor, since hyper gives no access to its own.
    pub socket: File,
}

/// hyper's future that reads and writes the socket. It is `None` once the connection has ended.
pub(crate) struct Driver(Option<Pin<Box<dyn Future<Output = hyper::Result<()>> + Send>>>);

impl Driver {
    /// Does the connection's I/O until `work` is done. If the connection fails, hyper passes the
    /// failure to the request or the body that `work` waits for.
    pub async fn run<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        poll_fn(|context| {
            if self.0.as_mut().is_some_and(|io| io.as_mut().poll(context).is_ready()) {
                self.0 = None;
            }
            work.as_mut().poll(context)
        })
        .await
    }
}

impl Connection {
    pub async fn open(endpoint: &Endpoint) -> Result<Self> {
        let (stream, socket) = endpoint.open().await.map_err(Error::Connect)?;
        let (sender, io) = handshake::<_, Full<Bytes>>(TokioIo::new(stream))
            .await
            .map_err(|cause| Error::Connect(std::io::Error::other(cause)))?;
        Ok(Self { sender, driver: Driver(Some(Box::pin(io.with_upgrades()))), socket })
    }

    /// Says whether an idle connection can carry another request.
    ///
    /// Nothing polls an idle connection, so hyper and tokio may not know that the daemon has closed
    /// it. A read from the socket itself finds that out before a request is sent and lost.
    pub async fn is_reusable(&mut self) -> bool {
        let read = self.socket.read(&mut [0]);
        read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
            && self.driver.run(self.sender.ready()).await.is_ok()
    }

    /// Sends `request`, and waits for the head of the response.
    pub async fn send(&mut self, request: Request) -> Result<Response<Incoming>> {
        self.driver.run(self.sender.send_request(request)).await.map_err(|_| Error::ConnectionLost)
    }
}
