//! Serves HTTP/1.1 on a listener, for the API and for each service.

mod tls;

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::response::Response;
use axum::serve::{Listener, ListenerExt};
use hyper::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use nix::sys::socket::{setsockopt, sockopt};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;

pub(crate) use self::tls::Tls;
use crate::error::{Error, Result};

/// For a request's head, and so between requests. It outlasts the 60 s of common load balancers,
/// which should be the ones to close.
const HEAD_TIMEOUT: Duration = Duration::from_secs(75);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HEAD: usize = 128 << 10;
/// More wait in the backlog.
const MAX_CONNECTIONS: usize = 16_384;
const BACKLOG: u32 = 4096;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Stage {
    Serving,
    Closing,
    Cut,
}

/// Dropping it cuts every connection.
pub(crate) struct Server(watch::Sender<Stage>);

pub(crate) fn listen(
    address: SocketAddr,
) -> Result<(impl Listener<Io = TcpStream, Addr = SocketAddr>, SocketAddr)> {
    let bind = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        io::Result::Ok((socket.local_addr()?, socket.listen(BACKLOG)?))
    };
    let (bound, listener) = bind().map_err(|cause| Error::Port { address, cause })?;
    Ok((listener.tap_io(|stream| drop(tune(stream))), bound))
}

/// A peer that has vanished is given up after two minutes, or a quiet WebSocket would hold its VM.
fn tune(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    setsockopt(stream, sockopt::TcpKeepIdle, &60)?;
    setsockopt(stream, sockopt::TcpKeepInterval, &10)?;
    setsockopt(stream, sockopt::TcpKeepCount, &6)?;
    Ok(setsockopt(stream, sockopt::KeepAlive, &true)?)
}

impl Server {
    pub fn start<L, A, F>(mut listener: L, tls: Option<Arc<Tls>>, answer: A) -> Self
    where
        L: Listener<Addr: Clone + Sync + 'static>,
        A: Fn(Request<Incoming>, L::Addr) -> F + Clone + Send + Sync + 'static,
        F: Future<Output = Response> + Send + 'static,
    {
        let (sender, stage) = watch::channel(Stage::Serving);
        tokio::spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                let (stream, peer) = tokio::select! {
                    () = reached(stage.clone(), Stage::Closing) => break,
                    Some(_) = connections.join_next() => continue,
                    accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => accepted,
                };
                let (answer, stage, tls) = (answer.clone(), stage.clone(), tls.clone());
                let answer = move |request| answer(request, peer.clone());
                connections.spawn(async move {
                    let Some(tls) = tls else { return converse(stream, answer, stage).await };
                    let handshake = timeout(HANDSHAKE_TIMEOUT, tls.acceptor().accept(stream));
                    let shaken = tokio::select! {
                        shaken = handshake => shaken,
                        () = reached(stage.clone(), Stage::Closing) => return,
                    };
                    if let Ok(Ok(stream)) = shaken {
                        converse(stream, answer, stage).await;
                    }
                });
            }
            drop(listener);
            tokio::select! {
                _ = connections.join_all() => {}
                () = reached(stage, Stage::Cut) => {}
            }
        });
        Self(sender)
    }

    /// Stops listening, and returns when the requests that have begun are answered.
    pub async fn close(&self) {
        self.reach(Stage::Closing).await;
    }

    /// Returns when the listener and all connections are gone.
    pub async fn cut(self) {
        self.reach(Stage::Cut).await;
    }

    async fn reach(&self, stage: Stage) {
        self.0.send_replace(stage);
        self.0.closed().await;
    }
}

async fn reached(mut stage: watch::Receiver<Stage>, wanted: Stage) {
    let _ = stage.wait_for(|&now| now >= wanted).await;
}

async fn converse<F: Future<Output = Response>>(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    answer: impl Fn(Request<Incoming>) -> F,
    stage: watch::Receiver<Stage>,
) {
    let service = service_fn(move |request| {
        let response = answer(request);
        async { Ok::<_, Infallible>(response.await) }
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_buf_size(MAX_HEAD);
    let mut connection =
        pin!(builder.serve_connection(TokioIo::new(stream), service).with_upgrades());
    // A connection's errors are its client's.
    tokio::select! {
        biased;
        _ = connection.as_mut() => return,
        () = reached(stage.clone(), Stage::Closing) => connection.as_mut().graceful_shutdown(),
    }
    let _ = connection.await;
}
