//! Passes one request to a host, and its response back. Both bodies stream.
//!
//! A request goes to a second host only if it was never written to the first, or the first has said that
//! no VM has seen it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use axum::body::Body;
use axum::http::{HeaderValue, Request, StatusCode, header, request};
use axum::response::{IntoResponse, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use mvm_http::router_protocol::{HEADER, NO_WAIT};
use mvm_http::{Refusal, forwarding};
use tokio::io::copy_bidirectional;
use tokio::time::Instant;

use crate::Router;
use crate::balance::{self, Load, Queueing};
use crate::held_body::HeldBody;
use crate::host::Slot;
use crate::route::Route;

/// How one attempt has failed.
enum Failure {
    /// No VM has seen the request.
    Refused(Refusal),
    /// A VM may have seen it.
    Final(Refusal),
}

/// Answers a client's request, with a host's response or with a refusal.
pub(crate) async fn answer(
    router: Arc<Router>,
    mut request: Request<Incoming>,
    client: SocketAddr,
) -> Response {
    let (began, upgrade) = (Instant::now(), hyper::upgrade::on(&mut request));
    let ((mut head, body), mut name) = (request.into_parts(), "");
    forwarding::drop_untrusted(&mut head.headers, client.ip(), &router.trusted_proxies);
    let outcome = async {
        forwarding::to_server(&mut head, client.ip(), router.scheme).ok_or(Refusal::Invalid)?;
        let route = head
            .headers
            .get(header::HOST)
            .and_then(|it| Route::find(&router.routes, it.as_bytes()));
        let route = route.ok_or(Refusal::NoRoute)?;
        name = &route.spec.name;
        let (response, slot) = try_hosts(&router, route, &head, HeldBody::new(body)).await?;
        Ok::<_, Refusal>(respond(&router, response, slot, upgrade))
    };
    let response = outcome.await.into_response();
    let (status, took) = (response.status().as_u16(), began.elapsed());
    tracing::debug!(route = name, %client, status, ms = mvm_api::millis(took), "answered a request");
    router.metrics.note_answer(name, Refusal::of(response.headers()), took);
    response
}

/// Each host is tried at most twice: once without waiting, and once in its queue.
async fn try_hosts(
    router: &Router,
    route: &Route,
    head: &request::Parts,
    body: HeldBody,
) -> Result<(Response<Incoming>, Slot), Refusal> {
    // Each host that is left has a flag that says whether it has been full for this request.
    let mut left = Vec::from_iter(route.hosts().into_iter().map(|host| (host, false)));
    let mut last_refusal = Refusal::NoHost;
    loop {
        left.retain(|(host, _)| host.is_up());
        let loads = Vec::from_iter(left.iter().map(|(host, was_full)| {
            let load = host.load();
            Load { is_full: load.is_full || *was_full, ..load }
        }));
        let (index, queueing) = balance::choose(&loads).ok_or(last_refusal)?;
        let mut slot = left[index].0.take_slot();
        last_refusal = match send(&mut slot, head, queueing, &body).await {
            Ok(response) => {
                body.release();
                slot.host().requests.fetch_add(1, Relaxed);
                return Ok((response, slot));
            }
            Err(Failure::Refused(refusal)) => refusal,
            Err(Failure::Final(refusal)) => return Err(refusal),
        };
        router.metrics.note_pass_over(&route.spec.name, last_refusal);
        match last_refusal {
            Refusal::NoHost | Refusal::ShuttingDown => slot.host().note_down(),
            _ => slot.host().note_full(),
        }
        if (last_refusal, queueing) == (Refusal::QueueFull, Queueing::NoWait) {
            left[index].1 = true;
        } else {
            left.remove(index);
        }
    }
}

/// Sends the request to the slot's host, and waits for the head of its response.
async fn send(
    slot: &mut Slot,
    head: &request::Parts,
    queueing: Queueing,
    body: &HeldBody,
) -> Result<Response<Incoming>, Failure> {
    let (mut head, host) = (head.clone(), slot.host().address);
    head.headers.extend(
        (queueing == Queueing::NoWait)
            .then(|| (header::HeaderName::from_static(HEADER), HeaderValue::from_static(NO_WAIT))),
    );
    let mut request = body.attach(head).ok_or(Failure::Final(Refusal::HostFailed))?;
    let response = loop {
        let (connection, is_reused) =
            slot.connect().await.or(Err(Failure::Refused(Refusal::NoHost)))?;
        let mut failure = match connection.try_send_request(request).await {
            Ok(response) => break response,
            Err(failure) => failure,
        };
        request = match (failure.take_message(), failure.into_error()) {
            (Some(unsent), _) if is_reused => unsent,
            (Some(_), _) => return Err(Failure::Refused(Refusal::NoHost)),
            (None, error)
                if std::error::Error::source(&error).is_some_and(|it| it.is::<axum::Error>()) =>
            {
                return Err(Failure::Final(Refusal::Invalid));
            }
            (None, error) => {
                tracing::warn!(%host, "a request has failed: {error}");
                return Err(Failure::Final(Refusal::HostFailed));
            }
        };
    };
    match Refusal::of(response.headers()) {
        Some(
            refusal @ (Refusal::QueueFull
            | Refusal::HostBusy
            | Refusal::ShuttingDown
            | Refusal::StartFailed),
        ) => Err(Failure::Refused(refusal)),
        // After `queue_timeout`, the client has waited long enough.
        _ => Ok(response),
    }
}

/// Turns the host's response into the client's. For an upgrade, it joins the two connections. The slot is
/// kept until the response or the upgraded connection ends.
fn respond(
    router: &Router,
    mut response: Response<Incoming>,
    slot: Slot,
    client: OnUpgrade,
) -> Response {
    let host = hyper::upgrade::on(&mut response);
    let (mut head, body) = response.into_parts();
    forwarding::to_client(&mut head);
    if head.status != StatusCode::SWITCHING_PROTOCOLS {
        let body = body.map_err(move |error| {
            tracing::debug!(host = %slot.host().address, "a response was cut off: {error}");
            error
        });
        return Response::from_parts(head, Body::new(body));
    }
    let open = router.upgrades.subscribe();
    tokio::spawn(async move {
        let _open = open;
        let (client, host) = tokio::try_join!(client, host).ok()?;
        let (mut client, mut host) = (TokioIo::new(client), TokioIo::new(host));
        tokio::select! {
            copied = copy_bidirectional(&mut client, &mut host) => copied.ok(),
            () = slot.host().silence() => None,
        }
    });
    Response::from_parts(head, Body::empty())
}
