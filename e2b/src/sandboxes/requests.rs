//! Sends HTTP requests to the servers in a sandbox.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::{Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper::client::conn::http1::SendRequest;
use mvm_envd::{PORT, TOKEN_HEADER};

use super::{Keep, Record, Sandbox, Sandboxes, State};
use crate::error::{Error, Result};
use crate::vms::no_answer;

/// How many unused connections to its own server a sandbox keeps.
const MAX_IDLE: usize = 4;
/// The least time that a sandbox gets when a request has resumed it.
const MIN_RESUMED_TIMEOUT: Duration = Duration::from_secs(300);

impl Sandboxes {
    /// Resumes a paused sandbox if its creator has asked for that.
    pub async fn resume_for_request(&self, sandbox: &Sandbox) -> Result<()> {
        let Record { state, auto_resume, timeout, .. } = *sandbox.record();
        if auto_resume && state == State::Paused(Keep::Memory) {
            self.connect(sandbox, timeout.max(MIN_RESUMED_TIMEOUT)).await?;
        }
        Ok(())
    }

    /// Fails with the status 502 unless the sandbox is running, which is how the SDKs find that out.
    pub async fn send(
        &self,
        sandbox: &Arc<Sandbox>,
        port: u16,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>> {
        if port != PORT {
            return self
                .open_connection(sandbox, port)
                .await?
                .send_request(request)
                .await
                .map_err(|_| no_answer(port));
        }
        let token = sandbox.record().guest_token.0.parse().map_err(Error::internal)?;
        request.headers_mut().insert(TOKEN_HEADER, token);
        loop {
            let kept = sandbox.idle.lock().pop().filter(|_| sandbox.state() == State::Running);
            let (is_new, mut sender) = match kept {
                Some(sender) => (false, sender),
                None => (true, self.open_connection(sandbox, port).await?),
            };
            match sender.try_send_request(request).await {
                Ok(response) => {
                    tokio::spawn(keep_when_free(sandbox.clone(), sender));
                    return Ok(response);
                }
                // A connection that had closed before the request was sent gives it back.
                Err(mut error) => {
                    request =
                        error.take_message().filter(|_| !is_new).ok_or_else(|| no_answer(port))?
                }
            }
        }
    }

    async fn open_connection(&self, sandbox: &Sandbox, port: u16) -> Result<SendRequest<Body>> {
        let not_running = |error: Error| match error.status.is_client_error() {
            true => Error::new(
                StatusCode::BAD_GATEWAY,
                format!("the sandbox {} is not running", sandbox.id()),
            ),
            false => error,
        };
        let _running = self.keep_running(sandbox).await.map_err(not_running)?;
        self.vms.connect(&sandbox.id(), port).await.map_err(not_running)
    }
}

async fn keep_when_free(sandbox: Arc<Sandbox>, mut sender: SendRequest<Body>) {
    if sender.ready().await.is_ok() {
        let mut idle = sandbox.idle.lock();
        if idle.len() < MAX_IDLE {
            idle.push(sender);
        }
    }
}
