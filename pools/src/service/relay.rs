//! Passes one request to a VM, and its response back. Both bodies stream.

use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::BoxError;
use axum::body::Body;
use axum::http::{Request, StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use http_body_util::BodyExt;
use hyper::body::{Frame, Incoming, SizeHint};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use mvm_http::{Refusal, forwarding, router_protocol};
use mvm_runtime::{HttpConnection, Result};
use parking_lot::Mutex;
use tokio::io::copy_bidirectional;
use tokio::time::{Instant, sleep_until};

use super::workers::{VmSlot, Workers};

/// How many VMs a request tries. It goes to another only if none of it has been sent.
const ATTEMPTS: usize = 3;

/// Answers one of a service's requests, with the guest's response or with a refusal.
pub(super) async fn answer(
    workers: Arc<Workers>,
    request: Request<Incoming>,
    client: SocketAddr,
) -> Response {
    let began = Instant::now();
    let admitted = admit(&workers, request, client).await;
    // A client that hangs up from here on does not free the VM, which still works on its request.
    let task = tokio::spawn(async move {
        let outcome = async { relay(&workers, admitted?).await }.await;
        let refusal = outcome.as_ref().err().map(|refusal| refusal.code());
        let response = outcome.into_response();
        let (name, status, took) = (&workers.pool.name, response.status(), began.elapsed());
        let (status, ms) = (status.as_u16(), mvm_api::millis(took));
        tracing::debug!(service = %name, %client, status, refusal = refusal.map(tracing::field::display), ms, "answered a request");
        workers.observer.request_answered(name, refusal, took);
        response
    });
    // The guest may have seen the request, so no router must send it again.
    task.await.unwrap_or_else(|_| Refusal::GuestFailed.into_response())
}

/// A request as the guest is to get it, with the first VM to try.
struct Admitted {
    request: Request<Incoming>,
    upgrade: OnUpgrade,
    slot: VmSlot,
}

async fn admit(
    workers: &Arc<Workers>,
    mut request: Request<Incoming>,
    client: SocketAddr,
) -> Result<Admitted, Refusal> {
    let upgrade = hyper::upgrade::on(&mut request);
    let (mut head, body) = request.into_parts();
    let may_queue =
        head.headers.get(router_protocol::HEADER).is_none_or(|it| it != router_protocol::NO_WAIT);
    forwarding::to_server(&mut head, client.ip(), "http").ok_or(Refusal::Invalid)?;
    let slot = workers.acquire(may_queue).await?;
    Ok(Admitted { request: Request::from_parts(head, body), upgrade, slot })
}

/// Sends the request, and waits for the head of its response.
async fn relay(workers: &Arc<Workers>, admitted: Admitted) -> Result<Response, Refusal> {
    let Admitted { request, upgrade, slot } = admitted;
    let (head, body) = request.into_parts();
    let progress = Arc::new(Mutex::new(Instant::now()));
    let noted = progress.clone();
    let body = Body::new(body.map_frame(move |frame| {
        *noted.lock() = Instant::now();
        frame
    }));
    let (mut request, mut first) = (Request::from_parts(head, body), Some(slot));
    for _ in 0..ATTEMPTS {
        let slot = match first.take() {
            Some(slot) => slot,
            None => workers.acquire(true).await?,
        };
        let fail = |refusal: Refusal, cause: &dyn std::fmt::Display| {
            tracing::warn!(service = %workers.pool.name, vm = %slot.upstream.vm.name(), "retiring a VM: {cause}");
            slot.retire();
            refusal
        };
        let (mut connection, is_reused) = match slot.upstream.connect().await {
            Ok(connected) => connected,
            Err(error) => {
                fail(Refusal::GuestFailed, &error);
                continue;
            }
        };
        *progress.lock() = Instant::now();
        let sent = tokio::select! {
            sent = connection.sender.try_send_request(request) => sent,
            () = stalled(&progress, workers.rules().response_timeout) => {
                return Err(fail(Refusal::GuestTimeout, &"it did not respond in time"));
            }
        };
        let mut failure = match sent {
            Ok(response) => return Ok(respond(response, connection, slot, upgrade)),
            Err(failure) => failure,
        };
        match (failure.take_message(), failure.into_error()) {
            (Some(unsent), error) => {
                request = unsent;
                if !is_reused {
                    fail(Refusal::GuestFailed, &error);
                }
            }
            // The client's body broke off.
            (None, error) if error.is_user() => return Err(Refusal::Invalid),
            (None, error) => return Err(fail(Refusal::GuestFailed, &error)),
        }
    }
    Err(Refusal::GuestFailed)
}

/// Returns once no part of the request's body has been sent for `limit`. So an upload may take any time,
/// as long as it makes progress.
async fn stalled(progress: &Mutex<Instant>, limit: Duration) {
    let deadline = || *progress.lock() + limit;
    while Instant::now() < deadline() {
        sleep_until(deadline()).await;
    }
}

/// Turns the guest's response into the client's. For an upgrade, it joins the two connections.
fn respond(
    mut response: Response<Incoming>,
    connection: HttpConnection<Body>,
    slot: VmSlot,
    client: OnUpgrade,
) -> Response {
    let guest = hyper::upgrade::on(&mut response);
    let (mut head, body) = response.into_parts();
    forwarding::to_client(&mut head);
    // A router would take it for the service's word, and send the request again.
    head.headers.remove(Refusal::HEADER);
    if head.status == StatusCode::SWITCHING_PROTOCOLS {
        tokio::spawn(async move {
            let _held = (connection, slot);
            let (client, guest) = tokio::try_join!(client, guest).ok()?;
            copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(guest)).await.ok()
        });
        return Response::from_parts(head, Body::empty());
    }
    // Such a body ends with its connection, as it also would if the VM died.
    let ends_with_close = hyper::body::Body::size_hint(&body).exact().is_none()
        && !head.headers.contains_key(header::TRANSFER_ENCODING);
    let servers = slot.upstream.servers.lock().clone();
    let check = ends_with_close.then(|| async move { servers.check_alive().await }.boxed());
    let body = RelayedBody { body, check, has_ended: false, connection: Some(connection), slot };
    Response::from_parts(head, Body::new(body))
}

/// A response's body. It ends in an error, which the client sees, unless it is whole. The VM is
/// busy until this is dropped.
struct RelayedBody {
    body: Incoming,
    /// A check that must pass after the last byte, for a body whose end the guest marks only by closing.
    check: Option<BoxFuture<'static, Result<()>>>,
    has_ended: bool,
    connection: Option<HttpConnection<Body>>,
    slot: VmSlot,
}

impl Drop for RelayedBody {
    /// Keeps the connection for reuse if the body was read to its end. Otherwise the connection is closed,
    /// which tells the guest that nobody reads the rest.
    fn drop(&mut self) {
        let is_whole = self.has_ended || hyper::body::Body::is_end_stream(&self.body);
        if let Some(connection) = self.connection.take().filter(|_| is_whole) {
            self.slot.upstream.keep(connection);
        }
    }
}

impl hyper::body::Body for RelayedBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if let Some(frame) = ready!(Pin::new(&mut self.body).poll_frame(context)) {
            return Poll::Ready(Some(frame.map_err(Into::into)));
        }
        self.has_ended = true;
        let Some(check) = &mut self.check else { return Poll::Ready(None) };
        let checked = ready!(check.poll_unpin(context));
        self.check = None;
        Poll::Ready(checked.err().map(|error| Err(error.into())))
    }

    fn is_end_stream(&self) -> bool {
        self.check.is_none() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
