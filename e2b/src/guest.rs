//! What a template says of its guest, and the gateway's own calls to the server in a guest.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::body::Body;
use axum::http::header::{CONTENT_TYPE, HOST};
use axum::http::{Request, Response, Uri};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::TryStreamExt;
use mvm_client::api::Name;
use mvm_envd::{PORT, Settings, TOKEN_HEADER};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use tokio_util::codec::LengthDelimitedCodec;
use tokio_util::io::StreamReader;

use crate::error::{Error, Result};
use crate::ids::Token;
use crate::vms::{Vms, no_answer};

/// How long a template's ready command may keep failing.
const READY_TIMEOUT: Duration = Duration::from_secs(600);
const READY_INTERVAL: Duration = Duration::from_millis(500);
const HEALTH_TIMEOUT: Duration = Duration::from_secs(10);

/// What a template sets in its sandboxes.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct GuestSetup {
    pub user: Option<String>,
    pub workdir: Option<String>,
    pub env: BTreeMap<String, String>,
    /// The two scripts that run after each boot: one in the background, and one until it succeeds.
    pub start_cmd: Option<String>,
    pub ready_cmd: Option<String>,
}

impl GuestSetup {
    pub fn settings(&self, token: &Token) -> Settings {
        let Self { user, workdir, env, .. } = self.clone();
        Settings { token_sha256: Settings::hash(token.0.as_bytes()), user, workdir, env }
    }
}

/// Takes a command's output as it comes.
pub(crate) type OutputSink<'a> = &'a (dyn Fn(&str) + Sync);

/// The server in one guest.
#[derive(Clone, Copy)]
pub(crate) struct Envd<'a> {
    pub vms: &'a Vms,
    pub vm: &'a Name,
    pub token: &'a Token,
}

impl Envd<'_> {
    /// Sends a request on a connection of its own.
    pub async fn send(self, mut request: Request<Body>) -> Result<Response<Body>> {
        let headers = request.headers_mut();
        headers.insert(TOKEN_HEADER, self.token.0.parse().map_err(Error::internal)?);
        headers.insert(HOST, axum::http::HeaderValue::from_static("localhost"));
        let response = self.vms.connect(self.vm, PORT).await?.send_request(request).await;
        Ok(response.map_err(|_| no_answer(PORT))?.map(Body::new))
    }

    /// A process in the guest may have killed the server. One that is only slow counts as answering.
    pub async fn answers(self) -> bool {
        let mut request = Request::new(Body::empty());
        *request.uri_mut() = Uri::from_static("/health");
        !matches!(timeout(HEALTH_TIMEOUT, self.send(request)).await, Ok(Err(_)))
    }

    /// Starts the server in a guest that has just booted, and then runs the template's two scripts.
    pub async fn start_up(
        self,
        setup: &GuestSetup,
        volumes: &[&str],
        output: OutputSink<'_>,
    ) -> Result<()> {
        self.vms.install_envd(self.vm, volumes).await?;
        let start = async {
            if let Some(script) = &setup.start_cmd
                && let status = self.run(script, output).await?
                && status != 0
            {
                return Err(Error::invalid(format!("the start command has exited with {status}")));
            }
            std::future::pending().await
        };
        let ready = async {
            match &setup.ready_cmd {
                Some(script) => {
                    while self.run(script, output).await? != 0 {
                        sleep(READY_INTERVAL).await;
                    }
                }
                // The start command must at least have begun.
                None if setup.start_cmd.is_some() => sleep(READY_INTERVAL).await,
                None => {}
            }
            Ok(())
        };
        // The start command goes on when its stream is dropped.
        tokio::select! {
            biased;
            failed = start => failed,
            ready = timeout(READY_TIMEOUT, ready) => ready.unwrap_or_else(|_| {
                Err(Error::invalid(format!("the ready command did not succeed in {} s", READY_TIMEOUT.as_secs())))
            }),
        }
    }

    /// Runs a script as the SDKs do, and returns its exit status.
    async fn run(self, script: &str, output: OutputSink<'_>) -> Result<i64> {
        let json =
            json!({"process": {"cmd": "/bin/bash", "args": ["-l", "-c", script]}, "stdin": false})
                .to_string();
        let body = [&[0], &json.len().to_be_bytes()[4..], json.as_bytes()].concat();
        let request = Request::post("/process.Process/Start")
            .header(CONTENT_TYPE, "application/connect+json");
        let response = self.send(request.body(body.into()).map_err(Error::internal)?).await?;
        let bytes = StreamReader::new(
            response.into_body().into_data_stream().map_err(std::io::Error::other),
        );
        let mut messages = LengthDelimitedCodec::builder().length_field_offset(1).new_read(bytes);
        while let Ok(Some(message)) = messages.try_next().await {
            let message: Value = serde_json::from_slice(&message).unwrap_or_default();
            for text in message["event"]["data"].as_object().into_iter().flat_map(|it| it.values())
            {
                let bytes =
                    BASE64_STANDARD.decode(text.as_str().unwrap_or_default()).unwrap_or_default();
                String::from_utf8_lossy(&bytes).lines().for_each(output);
            }
            if let Some(status) = message["event"]["end"]["exitCode"].as_i64() {
                return Ok(status);
            } else if let Some(cause) = message["error"]["message"].as_str() {
                return Err(Error::invalid(cause));
            }
        }
        Err(no_answer(PORT))
    }
}
