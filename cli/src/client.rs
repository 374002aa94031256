//! HTTP over the service's socket.

use std::fmt;
use std::io::{self, Read};
use std::os::unix::net;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::header::HeaderName;
use hyper::{Method, Request, Response, header};
use hyper_util::rt::TokioIo;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use mvm_service::types::{EVENT_STREAM, ErrorBody, Event, STORE_HEADER, STREAM_PROTOCOL};
use mvm_service::{Config, Home};
use mvm_store::{AwsEnv, KeySource, Store, StoreConfig, StoreUrl, Stores};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::net::UnixStream;

use crate::{daemon, output};

/// How often a command that keeps having to wait says so.
const WAIT_NOTICE_INTERVAL: Duration = Duration::from_secs(30);
const PEEK_TIMEOUT: Duration = Duration::from_secs(30);

/// The connection broke, so the call may or may not have been carried out.
#[derive(Debug, thiserror::Error)]
#[error(
    "the service ended before it answered, so the command may have taken effect; check that before you repeat it"
)]
pub struct Lost;

#[derive(Clone)]
pub struct Client {
    pub home: Home,
    pub choice: StoreChoice,
    store: String,
}

/// What the flags and the environment say. The service takes the rest from the configuration.
#[derive(Clone, Default)]
pub struct StoreChoice {
    pub url: Option<StoreUrl>,
    pub key: Option<KeySource>,
    pub compression: Option<bool>,
}

impl StoreChoice {
    /// For a command that needs no service.
    pub async fn open(self, home: &Home, own: &Config) -> Result<Store> {
        let (url, key) =
            (self.url.unwrap_or(own.store.clone()), self.key.unwrap_or(own.key.clone()));
        let compress = self.compression.unwrap_or(own.compression);
        let stores = Stores::new(home.chunk_cache()).remembering_in(home.known_stores());
        stores.tune(&own.limits.tuning);
        Ok(stores
            .open(&StoreConfig { compress, ..StoreConfig::new(url, AwsEnv::current(), key) })
            .await?)
    }
}

/// An error that the service reported.
#[derive(Debug)]
pub struct Refusal(pub ErrorBody);

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.message.fmt(f)
    }
}

impl std::error::Error for Refusal {}

impl Refusal {
    pub fn is(error: &anyhow::Error, code: &str) -> bool {
        error.downcast_ref::<Self>().is_some_and(|refusal| refusal.0.code == code)
    }
}

/// The reading end of an upgraded connection: what came with the reply's head, and then the rest.
pub type Frames = io::Chain<io::Cursor<Bytes>, net::UnixStream>;

/// A reply's body, as it arrives.
pub struct Reply(Incoming);

impl Reply {
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        let frame = self.0.frame().await.transpose().map_err(|_| Lost)?;
        Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
    }

    pub async fn bytes(self) -> Result<Bytes> {
        Ok(self.0.collect().await.map_err(|_| Lost)?.to_bytes())
    }

    pub async fn json<T: DeserializeOwned>(self) -> Result<T> {
        parse(&self.bytes().await?)
    }
}

impl Client {
    pub fn new(home: Home, choice: StoreChoice) -> Self {
        let StoreChoice { url, key, compression } = choice.clone();
        let mut header = form_urlencoded::Serializer::new(String::new());
        header.extend_pairs(url.map(|url| ("url", url.to_string())));
        header.extend_pairs(key.map(|key| ("key", key.to_string())));
        header.extend_pairs(compression.map(|it| ("compression", it.to_string())));
        header.extend_pairs(AwsEnv::current().iter());
        Self { home, choice, store: header.finish() }
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.send(Method::GET, path, Bytes::new()).await?.json().await
    }

    pub async fn delete<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.send(Method::DELETE, path, Bytes::new()).await?.json().await
    }

    /// For a route that takes no body, pass `&()`.
    pub async fn post<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T> {
        self.send(Method::POST, path, serde_json::to_vec(body)?.into()).await?.json().await
    }

    pub async fn patch<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T> {
        self.send(Method::PATCH, path, serde_json::to_vec(body)?.into()).await?.json().await
    }

    /// Unlike every other call, this starts no service. `path` is whole, and any status will do.
    pub async fn peek<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        let socket = self.home.socket();
        let stream = mvm_wire::connect(&socket)
            .with_context(|| format!("no service listens at {}", socket.display()))?;
        let request = Request::get(path).header(header::HOST, "mvm").body(Full::default())?;
        let ask = async { Reply(exchange(stream, request).await?.into_body()).json().await };
        let silent = || format!("the service has not answered in {PEEK_TIMEOUT:?}");
        tokio::time::timeout(PEEK_TIMEOUT, ask).await.ok().with_context(silent)?
    }

    /// Like `post`, with a progress bar if the work takes a while and there is a terminal.
    pub async fn post_long<T: DeserializeOwned>(
        &self,
        path: &str,
        body: &impl Serialize,
        doing: &str,
    ) -> Result<T> {
        let body = serde_json::to_vec(body)?.into();
        let mut reply = Reply(
            self.request(Method::POST, path, body, &[(header::ACCEPT, EVENT_STREAM)])
                .await?
                .into_body(),
        );
        let style =
            ProgressStyle::with_template("{prefix} {wide_bar} {bytes}/{total_bytes} {elapsed}")?;
        let bar = ProgressBar::no_length().with_style(style).with_prefix(doing.to_owned());
        let (bar, mut buffer) = (bar.with_finish(ProgressFinish::AndClear), Vec::new());
        let mut next_notice = Instant::now();
        loop {
            buffer.extend(reply.next().await?.ok_or(Lost)?);
            while let Some(end) = buffer.iter().position(|&byte| byte == b'\n') {
                match parse(buffer.drain(..=end).as_slice())? {
                    Event::Result(result) => return Ok(result),
                    Event::Error(error) => return Err(Refusal(error).into()),
                    Event::Progress { done_bytes, total_bytes, waiting } => {
                        if let Some(cause) = waiting.filter(|_| Instant::now() >= next_notice) {
                            next_notice = Instant::now() + WAIT_NOTICE_INTERVAL;
                            bar.suspend(|| output::warn(format!("waiting to try again: {cause}")));
                        }
                        bar.update(|state| {
                            state.set_len(total_bytes);
                            state.set_pos(done_bytes.min(total_bytes));
                        });
                    }
                }
            }
        }
    }

    pub async fn send(&self, method: Method, path: &str, body: Bytes) -> Result<Reply> {
        Ok(Reply(self.request(method, path, body, &[]).await?.into_body()))
    }

    /// Makes a call whose connection goes on as a stream of frames. Returns its two blocking ends.
    pub async fn upgrade(
        &self,
        path: &str,
        body: &impl Serialize,
    ) -> Result<(Frames, net::UnixStream)> {
        let headers = [(header::CONNECTION, "upgrade"), (header::UPGRADE, STREAM_PROTOCOL)];
        let response =
            self.request(Method::POST, path, serde_json::to_vec(body)?.into(), &headers).await?;
        let upgraded = hyper::upgrade::on(response).await.map_err(|_| Lost)?;
        let parts = upgraded.downcast::<TokioIo<UnixStream>>().map_err(|_| Lost)?;
        let stream = parts.io.into_inner().into_std()?;
        stream.set_nonblocking(false)?;
        Ok((io::Cursor::new(parts.read_buf).chain(stream.try_clone()?), stream))
    }

    async fn request(
        &self,
        method: Method,
        path: &str,
        body: Bytes,
        headers: &[(HeaderName, &str)],
    ) -> Result<Response<Incoming>> {
        let stream = daemon::connect(&self.home)?;
        let request = Request::builder().method(method).uri(format!("/v1{path}"));
        let request = request.header(header::HOST, "mvm").header(STORE_HEADER, &self.store);
        let request =
            headers.iter().fold(request, |request, (name, value)| request.header(name, *value));
        let response = exchange(stream, request.body(Full::new(body))?).await?;
        let status = response.status();
        if status.is_success() || status.is_informational() {
            return Ok(response);
        }
        match Reply(response.into_body()).json().await {
            Ok(Event::<()>::Error(error)) => Err(Refusal(error).into()),
            _ => Err(anyhow!("the service answered {status}")),
        }
    }
}

async fn exchange(
    stream: net::UnixStream,
    request: Request<Full<Bytes>>,
) -> Result<Response<Incoming>> {
    stream.set_nonblocking(true)?;
    let stream = TokioIo::new(UnixStream::from_std(stream)?);
    let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
    tokio::spawn(connection.with_upgrades());
    Ok(sender.send_request(request).await.map_err(|_| Lost)?)
}

fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_slice(json).context(
        "cannot read the service's answer; after an upgrade, run `mvm shutdown --keep-vms`",
    )
}
