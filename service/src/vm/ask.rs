//! Sends a guest one request, and waits until it has answered.

use std::io::ErrorKind;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use futures::TryStreamExt;
use http_body_util::{BodyExt, Limited};
use hyper::http::uri::PathAndQuery;
use hyper::{Uri, header};
use mvm_agent::protocol::{Command, Exec, Request};
use mvm_agent::stream::{Frame, printable};
use mvm_vmm::MAX_CONSOLE_INPUT;
use mvm_wire::Channel;
use regex::bytes::Regex;
use tokio::time::timeout;

use super::{Lines, Vm};
use crate::error::{Error, Result};
use crate::types::{self, ExecResult, GuestRequest};

const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_OUTPUT: usize = 16 << 20;

/// A request that has been checked.
pub(crate) struct Question {
    kind: Kind,
    pub timeout: Duration,
}

enum Kind {
    Console(Vec<u8>, Regex),
    Http(u16, Uri),
    Command(Vec<String>),
}

impl Question {
    pub fn new(request: &GuestRequest, timeout_ms: Option<u64>, has_agent: bool) -> Result<Self> {
        let kind = Kind::new(request, has_agent).map_err(Error::Invalid)?;
        Ok(Self { kind, timeout: types::duration("timeout_ms", timeout_ms)?.unwrap_or(TIMEOUT) })
    }
}

impl Kind {
    fn new(request: &GuestRequest, has_agent: bool) -> Result<Self, String> {
        match request {
            GuestRequest::Console { send, .. } if send.len() >= MAX_CONSOLE_INPUT => {
                Err(format!("console input is limited to {} KiB", MAX_CONSOLE_INPUT >> 10))
            }
            GuestRequest::Console { send, expect } => match Regex::new(expect) {
                Ok(pattern) => Ok(Self::Console(format!("{send}\n").into(), pattern)),
                Err(error) => Err(format!("bad line to expect: {error}")),
            },
            _ if !has_agent => {
                Err("--http and a command need a VM that runs an image; use --send and --expect"
                    .to_owned())
            }
            GuestRequest::Http { port: 0, .. } => Err("a guest has no port 0".to_owned()),
            GuestRequest::Http { port, path } => match path.parse::<PathAndQuery>() {
                Ok(parsed) if path.starts_with('/') => Ok(Self::Http(*port, parsed.into())),
                _ => Err(format!("{path:?} is no path of a URL")),
            },
            GuestRequest::Command(arguments) if arguments.is_empty() => {
                Err("give a command".to_owned())
            }
            GuestRequest::Command(arguments) => Ok(Self::Command(arguments.clone())),
        }
    }
}

impl Vm {
    /// Returns what the guest printed, or the body of its response.
    pub async fn ask(self: &Arc<Self>, question: &Question) -> Result<String> {
        let answer = async {
            match &question.kind {
                Kind::Console(line, pattern) => self.ask_console(line.clone(), pattern).await,
                Kind::Http(port, path) => self.ask_server(*port, path.clone()).await,
                Kind::Command(arguments) => self.ask_command(arguments.clone()).await,
            }
        };
        timeout(question.timeout, answer).await.unwrap_or_else(|_| {
            let what = match &question.kind {
                Kind::Console(_, pattern) => format!("no line matched {:?}", pattern.as_str()),
                Kind::Http(port, _) => format!("port {port} gave no whole response"),
                Kind::Command(_) => "the command did not end".to_owned(),
            };
            Err(Error::NoAnswer(format!(
                "{what} in {}",
                humantime::format_duration(question.timeout)
            )))
        })
    }

    async fn ask_console(self: &Arc<Self>, line: Vec<u8>, pattern: &Regex) -> Result<String> {
        let offset = self.send_input(line).await?;
        let (mut log, mut lines) = (pin!(self.log(offset, true).await?), Lines::default());
        let mut output = Vec::new();
        while let Some(bytes) = log.try_next().await? {
            let end = lines.find(&bytes, pattern);
            output.extend(&bytes[..end.unwrap_or(bytes.len()).min(MAX_OUTPUT - output.len())]);
            if end.is_some() {
                return Ok(String::from_utf8_lossy(&output).into_owned());
            }
        }
        Err(Error::VmEnded { name: self.name.clone(), reason: self.ended().await.reason })
    }

    async fn ask_server(&self, port: u16, path: Uri) -> Result<String> {
        self.check_agent().await?;
        let mut connection = self.connect_http(port).await?;
        let get = async {
            let request =
                hyper::Request::get(path).header(header::HOST, format!("localhost:{port}"));
            let (head, body) =
                connection.sender.send_request(request.body(Body::empty())?).await?.into_parts();
            let body = Limited::new(body, MAX_OUTPUT).collect().await?.to_bytes();
            Ok::<_, Box<dyn std::error::Error + Send + Sync>>((head.status, body))
        };
        match get.await {
            Ok((status, body)) if status.as_u16() < 400 => {
                Ok(String::from_utf8_lossy(&body).into_owned())
            }
            Ok((status, _)) => Err(Error::NoAnswer(format!("port {port} responded with {status}"))),
            Err(cause) => {
                Err(Error::NoAnswer(format!("no HTTP server responded on port {port} ({cause})")))
            }
        }
    }

    async fn ask_command(&self, arguments: Vec<String>) -> Result<String> {
        self.check_agent().await?;
        let command = Command { arguments, ..Command::default() };
        let link =
            self.link(&Request::Exec(Exec { command, terminal: None, timeout: None })).await?;
        let ExecResult { exit_code, stdout, stderr, error } =
            self.heard(link.talk(collect).await).await?;
        if exit_code == 0 {
            return Ok(stdout);
        }
        let words = error.as_deref().or(stderr.trim_end().lines().last());
        let words = words.map(|words| format!(" ({})", printable(words))).unwrap_or_default();
        Err(Error::NoAnswer(format!("the command exited with status {exit_code}{words}")))
    }
}

/// Gives a command no input, and reads all of its output.
pub(crate) fn collect(agent: &Channel) -> Result<ExecResult, mvm_wire::Error> {
    // A command that has ended already takes no more.
    let _ = Frame::Input(Vec::new()).write_to(agent.stream());
    ExecResult::collect(|| Frame::read_from(agent.stream())).map_err(|error| match error.kind() {
        ErrorKind::FileTooLarge => mvm_wire::Error::Refused(error.to_string()),
        _ => error.into(),
    })
}
