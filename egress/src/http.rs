//! Passes a guest's HTTP requests on one by one, since each has its own `Host`. Inside TLS it adds the
//! domain's secrets.

use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self as client, SendRequest};
use hyper::header::{HOST, UPGRADE};
use hyper::http::uri::Authority;
use hyper::server::conn::http1 as server;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode, Version, upgrade};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio::io::copy_bidirectional;
use tokio::sync::{Mutex, oneshot};
use tokio::task::JoinSet;
use tokio_rustls::TlsConnector;

use crate::Reason;
use crate::domain::HostName;
use crate::filter::Shared;
use crate::proxy::{self, Stream};

const MAX_HEAD: usize = 128 << 10;

/// One connection of the guest's.
struct Session {
    shared: Arc<Shared>,
    port: u16,
    /// Inside TLS: the name in the guest's greeting, and what connects to that server.
    tls: Option<(HostName, TlsConnector)>,
    upstream: Mutex<Option<Upstream>>,
}

/// The connection to the server of the last request.
struct Upstream {
    name: HostName,
    sender: SendRequest<Incoming>,
    /// Takes the two sides of a connection that has become a WebSocket.
    upgrade: Option<oneshot::Sender<[upgrade::OnUpgrade; 2]>>,
    /// The task that does the connection's I/O, until the rules no longer permit it.
    task: JoinSet<()>,
}

pub(crate) async fn serve(
    shared: Arc<Shared>,
    guest: impl Stream,
    port: u16,
    tls: Option<(HostName, TlsConnector)>,
) -> io::Result<()> {
    let session = &Session { shared, port, tls, upstream: Mutex::default() };
    let answer = |request| async move {
        Ok::<_, Infallible>(match session.forward(request).await {
            Ok(response) => response.map(Either::Left),
            Err(error) => failure(&error).map(Either::Right),
        })
    };
    let mut builder = server::Builder::new();
    builder
        .preserve_header_case(true)
        .half_close(true)
        .auto_date_header(false)
        .max_buf_size(MAX_HEAD);
    let served =
        builder.serve_connection(TokioIo::new(guest), service_fn(answer)).with_upgrades().await;
    if served.as_ref().is_err_and(hyper::Error::is_parse) {
        return Err(proxy::refuse(&session.shared, Reason::ServerName, &format!(":{port}")));
    }
    if let Some(Upstream { upgrade: None, task, .. }) = session.upstream.lock().await.take() {
        task.join_all().await;
    }
    served.map_err(io::Error::other)
}

fn failure(error: &io::Error) -> Response<Full<Bytes>> {
    let mut response = Response::new(format!("mvm: {error}\n").into());
    *response.status_mut() = match error.kind() {
        ErrorKind::PermissionDenied => StatusCode::FORBIDDEN,
        _ => StatusCode::BAD_GATEWAY,
    };
    response
}

impl Session {
    async fn forward(&self, mut request: Request<Incoming>) -> io::Result<Response<Incoming>> {
        let name = self.check(&request)?;
        // After any other upgrade, such as to HTTP/2, the guest could name servers unseen.
        let headers = request.headers_mut();
        let is_websocket = headers
            .remove(UPGRADE)
            .is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(b"websocket"));
        if is_websocket {
            headers.insert(UPGRADE, hyper::header::HeaderValue::from_static("websocket"));
        }
        if self.tls.is_some() {
            for (header, value) in self.shared.policy.borrow().rules.secrets_for(&name) {
                headers.insert(header, value.clone());
            }
        }
        let (guest_side, mut slot) = (upgrade::on(&mut request), self.upstream.lock().await);
        let mut kept = slot.take().filter(|upstream| upstream.name == name);
        if let Some(upstream) = &mut kept
            && upstream.sender.ready().await.is_err()
        {
            kept = None;
        }
        let upstream = slot.insert(match kept {
            Some(upstream) => upstream,
            None => self.connect(name).await?,
        });
        let mut response = upstream.sender.send_request(request).await.map_err(io::Error::other)?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let sender = upstream.upgrade.take().filter(|_| is_websocket);
            let sender =
                sender.ok_or_else(|| io::Error::other("the server has switched protocols"))?;
            let _ = sender.send([guest_side, upgrade::on(&mut response)]);
        }
        // The guest then gets a body without a length in chunks, and can tell if that is cut off.
        *response.version_mut() = Version::HTTP_11;
        Ok(response)
    }

    /// Returns the name of the request's server, if the guest may send it there.
    fn check(&self, request: &Request<Incoming>) -> io::Result<HostName> {
        let mut hosts = request.headers().get_all(HOST).iter();
        let host = hosts.next().filter(|_| hosts.next().is_none());
        let host = host.and_then(|host| Authority::try_from(host.as_bytes()).ok());
        let host = host.filter(|host| !host.as_str().contains('@'));
        let host = host.as_ref().map_or("", Authority::host);
        // A server prefers a name in the request's target to its `Host`. It answers `TRACE` with the
        // request's headers, and so with the secrets.
        let is_plain = request.uri().authority().is_none()
            && ![Method::CONNECT, Method::TRACE].contains(request.method());
        let is_greeted = |name: &HostName| self.tls.as_ref().is_none_or(|(own, _)| own == name);
        match HostName::parse(host).filter(|name| is_plain && is_greeted(name)) {
            Some(name) => proxy::check_name(&self.shared, &name, self.port).map(|()| name),
            None => {
                let host = request.uri().host().unwrap_or(host);
                Err(proxy::refuse(
                    &self.shared,
                    Reason::ServerName,
                    &format!("{host}:{}", self.port),
                ))
            }
        }
    }

    async fn connect(&self, name: HostName) -> io::Result<Upstream> {
        let (server, revoked) = proxy::connect(&self.shared, &name, self.port).await?;
        let server: Box<dyn Stream> = match &self.tls {
            Some((_, connector)) => {
                let server_name =
                    ServerName::try_from(name.to_string()).map_err(io::Error::other)?;
                Box::new(connector.connect(server_name, server).await?)
            }
            None => Box::new(server),
        };
        let mut builder = client::Builder::new();
        builder.preserve_header_case(true).title_case_headers(true).max_buf_size(MAX_HEAD);
        let (sender, io) =
            builder.handshake(TokioIo::new(server)).await.map_err(io::Error::other)?;
        let (upgrade, upgraded) = oneshot::channel::<[upgrade::OnUpgrade; 2]>();
        let work = async {
            io.with_upgrades().await.ok()?;
            let [guest, server] = upgraded.await.ok()?;
            let [mut guest, mut server] = [guest.await.ok()?, server.await.ok()?].map(TokioIo::new);
            copy_bidirectional(&mut guest, &mut server).await.ok()
        };
        let mut task = JoinSet::new();
        task.spawn(async move {
            tokio::select! {
                _ = work => {}
                () = revoked => {}
            }
        });
        Ok(Upstream { name, sender, upgrade: Some(upgrade), task })
    }
}
