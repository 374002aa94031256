//! Sends a guest one request, by its console, by HTTP or as a command, and waits for the answer. This
//! is how a guest is warmed and recorded.

use std::net::Ipv4Addr;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use futures::TryStreamExt;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::http::uri::PathAndQuery;
use hyper::{Uri, header};
use mvm_api::{Exec, ExecResult, GuestRequest, Process};
use mvm_vmm::MAX_CONSOLE_INPUT;
use mvm_wire::stream::printable;
use regex::bytes::Regex;
use tokio::time::timeout;

use super::{Agent, Console, GuestServers, LineMatcher, StreamRequest};
use crate::error::{Error, Result};
use crate::settings::optional_duration;
use crate::vm::VmView;
use crate::vmm::VmmProcess;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_OUTPUT: usize = 16 << 20;

/// A [`GuestRequest`] that has been checked and parsed, with its timeout.
pub struct CheckedRequest {
    kind: Kind,
    pub(crate) timeout: Duration,
}

enum Kind {
    /// The line to type, and the pattern of the line that ends the answer.
    Console(Vec<u8>, Regex),
    Http(u16, Uri),
    Command(StreamRequest),
}

impl CheckedRequest {
    /// `has_agent` says whether the guest runs an image. Without one, it cannot run a command.
    pub fn new(request: &GuestRequest, timeout_ms: Option<u64>, has_agent: bool) -> Result<Self> {
        let kind = Kind::new(request, has_agent)?;
        let timeout = optional_duration("timeout_ms", timeout_ms)?.unwrap_or(DEFAULT_TIMEOUT);
        Ok(Self { kind, timeout })
    }

    /// Returns what the guest printed, or the body of its response. `running` is awaited only if
    /// the request needs a guest that runs now.
    pub(crate) async fn send(
        &self,
        vmm: &VmmProcess,
        running: impl Future<Output = Result<VmView>>,
    ) -> Result<String> {
        let answer = async {
            match &self.kind {
                Kind::Console(line, pattern) => ask_console(vmm, line.clone(), pattern).await,
                Kind::Http(port, path) => {
                    ask_server(&running.await?.servers()?, *port, path.clone()).await
                }
                Kind::Command(command) => run_command(&running.await?.agent()?, command).await,
            }
        };
        timeout(self.timeout, answer).await.unwrap_or_else(|_| {
            let what = match &self.kind {
                Kind::Console(_, pattern) => format!("no line matched {:?}", pattern.as_str()),
                Kind::Http(port, _) => format!("port {port} gave no whole response"),
                Kind::Command(_) => "the command did not end".to_owned(),
            };
            Err(Error::NoAnswer(format!("{what} in {}", humantime::format_duration(self.timeout))))
        })
    }
}

impl Kind {
    fn new(request: &GuestRequest, has_agent: bool) -> Result<Self> {
        let problem = match request {
            GuestRequest::Console { send, .. } if send.len() >= MAX_CONSOLE_INPUT => {
                format!("console input is limited to {} KiB", MAX_CONSOLE_INPUT >> 10)
            }
            GuestRequest::Console { send, expect } => match Regex::new(expect) {
                Ok(pattern) => return Ok(Self::Console(format!("{send}\n").into(), pattern)),
                Err(error) => format!("bad line to expect: {error}"),
            },
            GuestRequest::Command(_) if !has_agent => {
                "a command needs a VM that runs an image; use --http, or --send and --expect"
                    .to_owned()
            }
            GuestRequest::Http { port: 0, .. } => "a guest has no port 0".to_owned(),
            GuestRequest::Http { port, path } => match path.parse::<PathAndQuery>() {
                Ok(parsed) if path.starts_with('/') => return Ok(Self::Http(*port, parsed.into())),
                _ => format!("{path:?} is no path of a URL"),
            },
            GuestRequest::Command(arguments) => {
                let process = Process { command: arguments.clone(), ..Process::default() };
                return StreamRequest::exec(Exec { process, ..Exec::default() }).map(Self::Command);
            }
        };
        Err(Error::Invalid(problem))
    }
}

async fn ask_console(vmm: &VmmProcess, line: Vec<u8>, pattern: &Regex) -> Result<String> {
    let console = Console::of(vmm);
    let offset = console.send_input(line).await?;
    let (mut log, mut lines) = (pin!(console.read(offset, true).await?), LineMatcher::default());
    let mut output = Vec::new();
    while let Some(bytes) = log.try_next().await? {
        let end = lines.find(&bytes, pattern);
        output.extend(&bytes[..end.unwrap_or(bytes.len()).min(MAX_OUTPUT - output.len())]);
        if end.is_some() {
            return Ok(String::from_utf8_lossy(&output).into_owned());
        }
    }
    Err(vmm.ended_error(vmm.ended().await))
}

async fn ask_server(servers: &GuestServers, port: u16, path: Uri) -> Result<String> {
    let mut connection = servers.connect_http(Ipv4Addr::LOCALHOST.into(), port).await?;
    let get = async {
        let request = hyper::Request::get(path).header(header::HOST, format!("localhost:{port}"));
        let response = connection.sender.send_request(request.body(Empty::<Bytes>::new())?).await?;
        let (head, body) = response.into_parts();
        let body = Limited::new(body, MAX_OUTPUT).collect().await?.to_bytes();
        Ok::<_, Box<dyn std::error::Error + Send + Sync>>((head.status, body))
    };
    let problem = match get.await {
        Ok((status, body)) if status.as_u16() < 400 => {
            return Ok(String::from_utf8_lossy(&body).into_owned());
        }
        Ok((status, _)) => format!("port {port} responded with {status}"),
        Err(cause) => format!("no HTTP server responded on port {port} ({cause})"),
    };
    Err(Error::NoAnswer(problem))
}

async fn run_command(agent: &Agent, command: &StreamRequest) -> Result<String> {
    let ExecResult { exit_code, stdout, stderr, error } = agent.run_to_end(command).await?;
    if exit_code == 0 {
        return Ok(stdout);
    }
    let cause = error.as_deref().or(stderr.trim_end().lines().last());
    let cause = cause.map(|cause| format!(" ({})", printable(cause))).unwrap_or_default();
    Err(Error::NoAnswer(format!("the command exited with status {exit_code}{cause}")))
}
