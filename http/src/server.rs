//! Accepts connections on a listener, and serves HTTP/1.1 on each, or HTTP/2 if TLS has agreed on that.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::response::Response;
use axum::serve::{Listener, ListenerExt};
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper::{Request, Version};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use nix::sys::socket::{setsockopt, sockopt};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::tls::{HTTP_2, Tls};

/// How long a client may take to send a request's head, and so how long a connection may be idle.
/// It outlasts the 60 s of common load balancers,
/// which should be the ones to close.
const HEAD_TIMEOUT: Duration = Duration::from_secs(75);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HEAD: usize = 128 << 10;
/// How many connections are served at once. More wait in the backlog.
const MAX_CONNECTIONS: usize = 16_384;
const BACKLOG: u32 = 4096;
/// How many requests a connection of HTTP/2 carries at once, and how much of each body is buffered.
const MAX_STREAMS: u32 = 100;
const STREAM_WINDOW: u32 = 256 << 10;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Stage {
    Serving,
    /// No connection is accepted, and each is closed once its request has been answered.
    Closing,
    /// All connections are dropped.
    Aborted,
}

/// A handle on a running server. Dropping it drops every connection.
pub struct Server(watch::Sender<Stage>);

/// Opens a TCP listener. Also returns its address, which has the real port if 0 was asked for.
pub fn listen(
    address: SocketAddr,
) -> io::Result<(impl Listener<Io = TcpStream, Addr = SocketAddr>, SocketAddr)> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    let (bound, listener) = (socket.local_addr()?, socket.listen(BACKLOG)?);
    Ok((listener.tap_io(|stream| drop(set_socket_options(stream))), bound))
}

/// Turns on `TCP_NODELAY` and keep-alive probes. A peer that has vanished is given up after two minutes,
/// or an idle WebSocket would keep its VM for ever.
pub fn set_socket_options(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    setsockopt(stream, sockopt::TcpKeepIdle, &60)?;
    setsockopt(stream, sockopt::TcpKeepInterval, &10)?;
    setsockopt(stream, sockopt::TcpKeepCount, &6)?;
    Ok(setsockopt(stream, sockopt::KeepAlive, &true)?)
}

impl Server {
    /// Spawns the server. `answer` gets each request, with the address of its peer.
    pub fn start<L, A, F>(mut listener: L, tls: Option<Arc<Tls>>, answer: A) -> Self
    where
        L: Listener<Io: AsFd, Addr: Clone + Sync + 'static>,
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
                    let Some(tls) = tls else {
                        return serve_connection(stream, answer, stage)
                            .await
                            .iter()
                            .for_each(reset_on_close);
                    };
                    let handshake = timeout(HANDSHAKE_TIMEOUT, tls.acceptor().accept(stream));
                    let accepted = tokio::select! {
                        accepted = handshake => accepted,
                        () = reached(stage.clone(), Stage::Closing) => return,
                    };
                    // TLS needs no reset: it marks an orderly close by itself.
                    match accepted {
                        Ok(Ok(stream)) if stream.get_ref().1.alpn_protocol() == Some(HTTP_2) => {
                            serve_http2(stream, answer, stage).await;
                        }
                        Ok(Ok(stream)) => drop(serve_connection(stream, answer, stage).await),
                        _ => {}
                    }
                });
            }
            drop(listener);
            tokio::select! {
                _ = connections.join_all() => {}
                () = reached(stage, Stage::Aborted) => {}
            }
        });
        Self(sender)
    }

    /// Stops listening, and returns when the requests that have begun are answered.
    pub async fn close(&self) {
        self.reach(Stage::Closing).await;
    }

    /// Drops the listener and all connections, and returns when they are gone.
    pub async fn abort(self) {
        self.reach(Stage::Aborted).await;
    }

    async fn reach(&self, stage: Stage) {
        self.0.send_replace(stage);
        self.0.closed().await;
    }
}

async fn reached(mut stage: watch::Receiver<Stage>, wanted: Stage) {
    let _ = stage.wait_for(|&now| now >= wanted).await;
}

/// Makes closing the socket send a TCP reset. A response to an HTTP/1.0 client, such as nginx by
/// default, may have no length, and then only a reset tells the client that it is not whole.
fn reset_on_close(socket: &impl AsFd) {
    let _ = setsockopt(socket, sockopt::Linger, &nix::libc::linger { l_onoff: 1, l_linger: 0 });
}

/// Serves one connection of HTTP/2. A client that stops answering pings loses it.
async fn serve_http2<S, F>(
    stream: S,
    answer: impl Fn(Request<Incoming>) -> F,
    stage: watch::Receiver<Stage>,
) where
    S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    F: Future<Output = Response> + Send + 'static,
{
    let service = service_fn(move |request| {
        let response = answer(request);
        async { Ok::<_, Infallible>(response.await) }
    });
    let mut builder = http2::Builder::new(TokioExecutor::new());
    builder.timer(TokioTimer::new()).keep_alive_interval(HEAD_TIMEOUT);
    // A body that waits for a VM keeps its window, and must leave one to each of the other streams.
    builder.max_concurrent_streams(MAX_STREAMS).initial_stream_window_size(STREAM_WINDOW);
    builder.initial_connection_window_size(MAX_STREAMS * STREAM_WINDOW);
    builder.max_header_list_size(MAX_HEAD.try_into().unwrap_or(u32::MAX));
    let mut connection = builder.serve_connection(TokioIo::new(stream), service);
    tokio::select! {
        _ = &mut connection => return,
        () = reached(stage.clone(), Stage::Closing) => Pin::new(&mut connection).graceful_shutdown(),
    }
    let _ = connection.await;
}

/// Serves one connection of HTTP/1. Gives the stream back if a response to HTTP/1.0 failed midway.
async fn serve_connection<S, F>(
    stream: S,
    answer: impl Fn(Request<Incoming>) -> F,
    stage: watch::Receiver<Stage>,
) -> Option<S>
where
    S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    F: Future<Output = Response>,
{
    let is_http_10 = &AtomicBool::new(false);
    let service = service_fn(move |request: Request<Incoming>| {
        is_http_10.store(request.version() == Version::HTTP_10, Ordering::Relaxed);
        let response = answer(request);
        async { Ok::<_, Infallible>(response.await) }
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_buf_size(MAX_HEAD);
    let mut connection = builder.serve_connection(TokioIo::new(stream), service).with_upgrades();
    let ended = tokio::select! {
        biased;
        outcome = &mut connection => Some(outcome),
        () = reached(stage.clone(), Stage::Closing) => None,
    };
    let outcome = match ended {
        Some(outcome) => outcome,
        None => {
            Pin::new(&mut connection).graceful_shutdown();
            (&mut connection).await
        }
    };
    // To hyper, a response's body that fails is a "user" error. All others are the client's.
    let is_cut_off = outcome.is_err_and(|error| error.is_user());
    let parts =
        connection.into_parts().filter(|_| is_cut_off && is_http_10.load(Ordering::Relaxed));
    parts.map(|parts| parts.io.into_inner())
}
