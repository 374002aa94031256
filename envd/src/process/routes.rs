//! The calls of the `Process` service.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::http::HeaderMap;
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::TryStreamExt;
use nix::sys::signal::Signal;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{PROCESSES, Process, Start, Terminal};
use crate::Settings;
use crate::caller::Caller;
use crate::connect::{Message, read_stream, reply_once, reply_stream};
use crate::error::{Code, Result};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum Selector {
    Pid(u32),
    Tag(String),
}

impl Selector {
    fn find(&self) -> Result<Arc<Process>> {
        let all = PROCESSES.lock();
        let found = match self {
            Self::Pid(pid) => all.get(pid).ok_or(format!("there is no process with the pid {pid}")),
            Self::Tag(tag) => all
                .values()
                .find(|it| it.tag.as_ref() == Some(tag))
                .ok_or(format!("no process has the tag {tag}")),
        };
        found.cloned().map_err(|message| Code::NotFound.error(message))
    }
}

/// The bytes in Base64, which go to the same place either way.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum Input {
    Stdin(String),
    Pty(String),
}

impl Input {
    async fn write_to(&self, process: &Process) -> Result<()> {
        let (Self::Stdin(text) | Self::Pty(text)) = self;
        process
            .write(
                &BASE64_STANDARD
                    .decode(text)
                    .map_err(|cause| Code::InvalidArgument.error(cause))?,
            )
            .await
    }
}

/// The request of any call about a process that runs.
#[derive(Deserialize)]
pub(crate) struct Call {
    process: Selector,
    pty: Option<Terminal>,
    input: Option<Input>,
    signal: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum InputEvent {
    Start { process: Selector },
    Data { input: Input },
    Keepalive {},
}

fn keep_alive() -> Value {
    json!({"event": {"keepalive": {}}})
}

pub(crate) async fn start(
    caller: Result<Caller>,
    headers: HeaderMap,
    Message(start): Message<Start>,
) -> Response {
    let timeout = headers.get("connect-timeout-ms").and_then(|it| it.to_str().ok()?.parse().ok());
    let timeout = timeout.filter(|&ms| ms > 0).map(Duration::from_millis);
    reply_stream(caller.and_then(|caller| Process::start(start, &caller, timeout)), keep_alive())
}

/// Takes the path of a real `Start`, with a command that does nothing.
pub(crate) async fn warm() -> Response {
    let headers = HeaderMap::from_iter([(
        axum::http::HeaderName::from_static("connect-timeout-ms"),
        60_000.into(),
    )]);
    let request = r#"{"process": {"cmd": "/bin/bash", "args": ["-l", "-c", ":"]}, "stdin": false}"#;
    let request = serde_json::from_str(request).unwrap_or_default();
    start(Caller::new(Settings::read(), None), headers, Message(request)).await
}

pub(crate) async fn connect(Message(call): Message<Call>) -> Response {
    reply_stream(call.process.find().map(|process| process.follow()), keep_alive())
}

pub(crate) async fn list(Message(_): Message<Value>) -> Json<Value> {
    let describe = |it: &Arc<Process>| json!({"config": it.config, "pid": it.pid, "tag": it.tag});
    Json(json!({"processes": Value::from_iter(PROCESSES.lock().values().map(describe))}))
}

pub(crate) async fn resize(Message(call): Message<Call>) -> Result<Json<Value>> {
    let process = call.process.find()?;
    let terminal = process
        .terminal
        .as_ref()
        .ok_or_else(|| Code::InvalidArgument.error("it has no terminal"))?;
    call.pty.map_or(Ok(()), |pty| pty.size.apply(terminal))?;
    Ok(Json(json!({})))
}

pub(crate) async fn send_input(Message(call): Message<Call>) -> Result<Json<Value>> {
    let process = call.process.find()?;
    if let Some(input) = call.input {
        input.write_to(&process).await?;
    }
    Ok(Json(json!({})))
}

pub(crate) async fn stream_input(body: Body) -> Response {
    let write_all = async {
        let (mut events, mut target) = (pin!(read_stream(body)), None);
        while let Some(event) = events.try_next().await? {
            match (event, &target) {
                (InputEvent::Start { process }, _) => target = Some(process.find()?),
                (InputEvent::Data { input }, Some(process)) => input.write_to(process).await?,
                (InputEvent::Data { .. }, None) => {
                    return Err(Code::InvalidArgument.error("the stream names no process"));
                }
                (InputEvent::Keepalive {}, _) => {}
            }
        }
        Ok(json!({}))
    };
    reply_once(write_all.await)
}

pub(crate) async fn close_input(Message(call): Message<Call>) -> Result<Json<Value>> {
    let process = call.process.find()?;
    if process.terminal.is_some() {
        return Err(Code::InvalidArgument.error("a terminal has no stdin to close; send it Ctrl-D"));
    }
    *process.input.lock().await = None;
    Ok(Json(json!({})))
}

pub(crate) async fn signal(Message(call): Message<Call>) -> Result<Json<Value>> {
    let name = call.signal.unwrap_or_default();
    let signal = name.strip_prefix("SIGNAL_").and_then(|name| name.parse::<Signal>().ok());
    let signal = signal
        .ok_or_else(|| Code::InvalidArgument.error(format!("there is no signal {name:?}")))?;
    call.process.find()?.signal(signal)?;
    Ok(Json(json!({})))
}
