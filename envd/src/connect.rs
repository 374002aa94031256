//! The Connect protocol with JSON, which both SDKs use. A call with one message each way is plain JSON.
//! In a stream, each message follows a byte of flags and its length.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::{FromRequest, Request};
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::codec::LengthDelimitedCodec;
use tokio_util::io::StreamReader;

use crate::error::{Code, Error, Result};

const STREAM_TYPE: &str = "application/connect+json";
const MAX_MESSAGE: usize = 16 << 20;
/// The flag of a stream's last message, which holds any error.
const END_OF_STREAM: u8 = 2;
/// A silent stream gets a message this often, so that no proxy takes it for dead.
const KEEP_ALIVE: Duration = Duration::from_secs(30);

/// The request of a call, whether or not its reply is a stream.
pub(crate) struct Message<T>(pub T);

impl<T: DeserializeOwned + Send, S: Sync> FromRequest<S> for Message<T> {
    type Rejection = Error;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        let kind = request.headers().get(CONTENT_TYPE).and_then(|it| it.to_str().ok());
        match kind.unwrap_or_default().split(';').next() {
            Some("application/json") => {
                let body = axum::body::to_bytes(request.into_body(), MAX_MESSAGE).await;
                parse(&body.map_err(|cause| Code::InvalidArgument.error(cause))?).map(Self)
            }
            Some(STREAM_TYPE) => {
                // The body is read to its end, or the connection could not be used again.
                let mut messages = std::pin::pin!(read_stream(request.into_body()));
                match (messages.try_next().await?, messages.next().await) {
                    (Some(message), None) => Ok(Self(message)),
                    _ => Err(Code::InvalidArgument.error("this call takes one message")),
                }
            }
            _ => Err(Code::Unimplemented.error("mvm supports only Connect's JSON encoding")),
        }
    }
}

fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_slice(json).map_err(|cause| Code::InvalidArgument.error(cause))
}

/// The messages of a client's stream.
pub(crate) fn read_stream<T: DeserializeOwned>(body: Body) -> impl Stream<Item = Result<T>> {
    let bytes = StreamReader::new(body.into_data_stream().map_err(std::io::Error::other));
    let mut codec = LengthDelimitedCodec::builder();
    let frames = codec.length_field_offset(1).max_frame_length(MAX_MESSAGE).new_read(bytes);
    frames.map(|frame| parse(&frame?))
}

/// One item of a reply's stream.
#[derive(Clone)]
pub(crate) enum Item {
    Message(Bytes),
    /// Without this item, the client sees a stream that was cut off.
    End(Result<()>),
}

impl Item {
    pub fn message(json: &Value) -> Self {
        Self::Message(envelope(0, json))
    }
}

fn envelope(flags: u8, json: &Value) -> Bytes {
    let json = json.to_string();
    [&[flags], &json.len().to_be_bytes()[4..], json.as_bytes()].concat().into()
}

fn encode(item: Item) -> Bytes {
    match item {
        Item::Message(bytes) => bytes,
        Item::End(Ok(())) => envelope(END_OF_STREAM, &json!({})),
        Item::End(Err(error)) => envelope(END_OF_STREAM, &json!({"error": error.to_json()})),
    }
}

/// A reply that is a stream, with `keep_alive` in its pauses. Even a failure has the status 200.
pub(crate) fn reply_stream(items: Result<mpsc::Receiver<Item>>, keep_alive: Value) -> Response {
    let items = match items {
        Ok(items) => items,
        Err(error) => return reply_once(Err(error)),
    };
    let next = async |(mut items, keep_alive): (mpsc::Receiver<Item>, Value)| {
        let first = timeout(KEEP_ALIVE, items.recv())
            .await
            .unwrap_or_else(|_| Some(Item::message(&keep_alive)))?;
        // What is ready goes in one write, since each costs a trip to the host.
        let ready = std::iter::from_fn(|| items.try_recv().ok());
        let bytes = Vec::from_iter([first].into_iter().chain(ready).map(encode)).concat();
        Some((Ok::<_, Infallible>(bytes), (items, keep_alive)))
    };
    ([(CONTENT_TYPE, STREAM_TYPE)], Body::from_stream(stream::unfold((items, keep_alive), next)))
        .into_response()
}

/// A reply that is a stream of one message, or of an error.
pub(crate) fn reply_once(result: Result<Value>) -> Response {
    let message = result.as_ref().ok().map(Item::message);
    let items = message.into_iter().chain([Item::End(result.map(drop))]);
    ([(CONTENT_TYPE, STREAM_TYPE)], Vec::from_iter(items.map(encode)).concat()).into_response()
}
