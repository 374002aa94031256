//! Reads the body of a reply: as bytes, as JSON, or as progress events.

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::{Response, StatusCode};
use mvm_api::{Event, Failure};
use serde::de::DeserializeOwned;

use crate::connection::{Connection, IdleConnections};
use crate::{Error, Progress, Result};

/// A reply whose body is still arriving. Dropping it before its end closes its connection.
pub struct Reply {
    response: Response<Incoming>,
    /// `None` once the body has ended or failed.
    connection: Option<Connection>,
    /// Where the connection goes at the body's end, if the client reuses connections.
    idle: Option<IdleConnections>,
}

impl Reply {
    pub(crate) fn new(
        response: Response<Incoming>,
        connection: Connection,
        idle: Option<IdleConnections>,
    ) -> Self {
        Self { response, connection: Some(connection), idle }
    }

    /// Returns the next piece of the body, or `None` at its end. A cancelled call loses no data.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>> {
        let Some(connection) = &mut self.connection else { return Ok(None) };
        let frame = connection.driver.run(self.response.body_mut().frame()).await;
        match frame {
            Some(Ok(frame)) => Ok(Some(frame.into_data().unwrap_or_default())),
            Some(Err(_)) => {
                self.connection = None;
                Err(Error::ConnectionLost)
            }
            None => {
                if let (Some(connection), Some(idle)) = (self.connection.take(), &self.idle) {
                    idle.lock().push(connection);
                }
                Ok(None)
            }
        }
    }

    /// Returns the rest of the body.
    pub async fn bytes(mut self) -> Result<Vec<u8>> {
        let mut body = Vec::new();
        while let Some(chunk) = self.chunk().await? {
            body.extend_from_slice(&chunk);
        }
        Ok(body)
    }

    pub(crate) fn status(&self) -> StatusCode {
        self.response.status()
    }

    /// Turns a reply whose status is no success into its error.
    pub(crate) async fn check_status(self) -> Result<Self> {
        if self.status().is_success() { Ok(self) } else { Err(self.into_error().await) }
    }

    pub(crate) async fn into_error(self) -> Error {
        let status = self.status();
        self.json().await.map_or(Error::Status(status), |Failure { error }| Error::Api(error))
    }

    pub(crate) async fn json<T: DeserializeOwned>(self) -> Result<T> {
        serde_json::from_slice(&self.bytes().await?).map_err(Error::BadReply)
    }

    /// Reads one [`Event`] from each line, up to the one with the result or the error.
    pub(crate) async fn events<T: DeserializeOwned>(
        mut self,
        on_progress: &(dyn Fn(Progress) + Send + Sync),
    ) -> Result<T> {
        let mut buffer: Vec<u8> = Vec::new();
        let outcome = loop {
            let Some(end) = buffer.iter().position(|&byte| byte == b'\n') else {
                buffer.extend_from_slice(&self.chunk().await?.ok_or(Error::ConnectionLost)?);
                continue;
            };
            let event = serde_json::from_slice::<Event<T>>(buffer.drain(..=end).as_slice());
            match event.map_err(Error::BadReply)? {
                Event::Result(result) => break Ok(result),
                Event::Error(error) => break Err(Error::Api(error)),
                Event::Progress { done_bytes, total_bytes, waiting } => {
                    on_progress(Progress { done_bytes, total_bytes, waiting });
                }
            }
        };
        // Reading to the end frees the connection for reuse. A failure there changes no outcome.
        let _ = self.bytes().await;
        outcome
    }
}
