//! The way to the agent in a VM's guest. Nothing that it says is trusted, not even that it ends.

use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread;

use axum::body::Body;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use mvm_agent::protocol::{PORT, Request, VERSION};
use mvm_agent::stream::printable;
use mvm_vmm::Activity;
use mvm_wire::{Channel, Error as WireError, Fd, frame};
use tokio::sync::oneshot;

use super::Vm;
use crate::error::{Error, Result};

/// A connection on which a request was sent. Dropping it ends that, and any wait on it.
pub(crate) struct Link(Arc<Channel>);

impl Drop for Link {
    fn drop(&mut self) {
        let _ = self.0.stream().shutdown(Shutdown::Both);
    }
}

impl Link {
    pub fn stream(&self) -> Result<UnixStream> {
        self.0.stream().try_clone().map_err(Error::system("copy a socket"))
    }

    pub async fn talk<T: Send + 'static>(
        &self,
        talk: impl FnOnce(&Channel) -> Result<T, WireError> + Send + 'static,
    ) -> Result<T, WireError> {
        // The guest decides how long this takes, so it must not use up the runtime's threads.
        let (channel, (sender, receiver)) = (self.0.clone(), oneshot::channel());
        let thread = thread::Builder::new().name("agent".to_owned());
        thread.spawn(move || drop(sender.send(talk(&channel)))).map_err(WireError::Io)?;
        receiver.await.unwrap_or(Err(WireError::Closed))
    }
}

/// Leads to a server in the guest. Dropping it ends the connection.
pub(crate) struct HttpConnection {
    pub sender: SendRequest<Body>,
    _link: Link,
}

pub(crate) fn greeting(request: &Request) -> Result<Vec<u8>> {
    frame::encode(VERSION, request).map_err(|error| Error::Invalid(error.to_string()))
}

impl Vm {
    /// Refuses a VM that cannot answer a user's request now.
    pub async fn check_agent(&self) -> Result<()> {
        if !self.has_agent() {
            return Err(Error::NoAgent(self.name.clone()));
        }
        match self.call("reach", |vmm| vmm.status()).await?.activity {
            Activity::Paused => Err(Error::Paused(self.name.clone())),
            _ if self.is_booting.load(Ordering::Relaxed) => Err(Error::Booting(self.name.clone())),
            _ => Ok(()),
        }
    }

    /// Sends the agent `bytes`, and leaves the rest between it and whoever is behind `socket`.
    pub async fn join(&self, socket: OwnedFd, bytes: Vec<u8>) -> Result<()> {
        self.call("reach", move |vmm| vmm.connect(Fd::new(socket), PORT, bytes)).await
    }

    pub async fn link(&self, request: &Request) -> Result<Link> {
        self.link_on(PORT, request).await
    }

    /// Sends a request to one of the agent's vsock ports.
    pub async fn link_on(&self, agent_port: u32, request: &Request) -> Result<Link> {
        let (ours, theirs) = UnixStream::pair().map_err(Error::system("make a socket"))?;
        let bytes = greeting(request)?;
        self.call("reach", move |vmm| vmm.connect(Fd::new(theirs), agent_port, bytes)).await?;
        Ok(Link(Arc::new(Channel::new(ours, VERSION))))
    }

    /// If nothing listens on the port, the first request fails.
    pub async fn connect_http(&self, port: u16) -> Result<HttpConnection> {
        self.connect_http_on(PORT, port).await
    }

    /// Like `connect_http`, through one of the agent's vsock ports.
    pub async fn connect_http_on(&self, agent_port: u32, port: u16) -> Result<HttpConnection> {
        let link = self.link_on(agent_port, &Request::Connect { port }).await?;
        let stream = link.stream()?;
        let open = async {
            stream.set_nonblocking(true)?;
            let stream = TokioIo::new(tokio::net::UnixStream::from_std(stream)?);
            // Some small servers know a header only in its usual case.
            let handshake = http1::Builder::new().title_case_headers(true).handshake(stream);
            handshake.await.map_err(std::io::Error::other)
        };
        let (sender, connection) = open.await.map_err(Error::system("connect to a guest"))?;
        tokio::spawn(connection.with_upgrades());
        Ok(HttpConnection { sender, _link: link })
    }

    /// Makes a request that has one answer.
    pub async fn tell(&self, request: &Request) -> Result<()> {
        let answer = self.link(request).await?.talk(Channel::answer).await;
        self.heard(answer).await
    }

    pub async fn heard<T>(&self, answer: Result<T, WireError>) -> Result<T> {
        match answer {
            Ok(value) => Ok(value),
            Err(WireError::Refused(words)) => Err(Error::Guest(printable(&words))),
            Err(cause) => Err(match self.explain("reach", cause).await {
                Error::Vmm { name, cause, .. } => {
                    let cause = match cause {
                        WireError::Closed => "it hung up".to_owned(),
                        other => printable(&other.to_string()),
                    };
                    Error::Guest(format!("the agent in the VM {name} has failed: {cause}"))
                }
                other => other,
            }),
        }
    }
}
