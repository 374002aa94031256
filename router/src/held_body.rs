//! Holds a request's body back until a host asks for it with `100 Continue`.
//!
//! A service asks only once a VM has the request. So a request that a host refuses can go to another
//! with all of its body, however large that is, and the router buffers none of it.

use std::sync::Arc;

use axum::BoxError;
use axum::body::Body;
use axum::http::{HeaderValue, Request, StatusCode, header, request};
use futures::{FutureExt, TryStreamExt};
use http_body_util::{BodyStream, StreamBody};
use hyper::body::{Body as _, Incoming};
use parking_lot::Mutex;
use tokio::sync::oneshot;

/// A request's body, through all the attempts to send it.
pub(crate) struct HeldBody {
    is_empty: bool,
    state: Arc<Mutex<State>>,
}

struct State {
    /// It is gone once a host has asked for it.
    body: Option<Incoming>,
    /// Where the latest attempt waits for it.
    waiter: Option<oneshot::Sender<Incoming>>,
}

impl HeldBody {
    pub fn new(body: Incoming) -> Self {
        Self {
            is_empty: body.is_end_stream(),
            state: Arc::new(Mutex::new(State { body: Some(body), waiter: None })),
        }
    }

    /// Makes the request for one attempt, which ends the attempt before it. Returns `None` if an earlier
    /// attempt has taken the body.
    pub fn attach(&self, head: request::Parts) -> Option<Request<Body>> {
        if self.is_empty {
            return Some(Request::from_parts(head, Body::empty()));
        }
        let (mut state, (waiter, released)) = (self.state.lock(), oneshot::channel());
        state.body.as_ref()?;
        state.waiter = Some(waiter);
        let frames = released.map(|it| {
            it.map(|body| BodyStream::new(body).err_into::<BoxError>()).map_err(BoxError::from)
        });
        let mut request = Request::from_parts(
            head,
            Body::new(StreamBody::new(frames.into_stream().try_flatten())),
        );
        request.headers_mut().insert(header::EXPECT, HeaderValue::from_static("100-continue"));
        // hyper would send no body with a GET whose length it does not know.
        if !request.headers().contains_key(header::CONTENT_LENGTH) {
            let chunked = HeaderValue::from_static("chunked");
            request.headers_mut().entry(header::TRANSFER_ENCODING).or_insert(chunked);
        }
        let state = Arc::downgrade(&self.state);
        hyper::ext::on_informational(&mut request, move |response| {
            if response.status() == StatusCode::CONTINUE {
                state.upgrade().inspect(|state| state.lock().release());
            }
        });
        Some(request)
    }

    /// Lets the latest attempt send the body. A guest may begin its response before it reads any.
    pub fn release(&self) {
        self.state.lock().release();
    }
}

impl State {
    fn release(&mut self) {
        if let Some((waiter, body)) =
            self.waiter.take().and_then(|it| Some((it, self.body.take()?)))
        {
            // The attempt may have failed meanwhile.
            let _ = waiter.send(body);
        }
    }
}
