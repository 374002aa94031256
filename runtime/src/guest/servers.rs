//! Connections to the TCP servers in a guest. They go through the agent, or in a guest without one
//! through its network device.

use std::error::Error as StdError;
use std::io;
use std::net::{IpAddr, Shutdown};
use std::os::unix::net::UnixStream;

use hyper::body::Body;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use mvm_agent::protocol::Request;
use mvm_wire::Fd;

use super::{Agent, agent_port};
use crate::error::{Error, Result};
use crate::vmm::VmmProcess;

/// The servers of one VMM's guest.
#[derive(Clone)]
pub struct GuestServers {
    vmm: VmmProcess,
    has_agent: bool,
}

/// An HTTP/1.1 connection to a server in the guest, for requests with bodies of type `B`. Dropping it
/// closes the connection.
pub struct HttpConnection<B> {
    pub sender: SendRequest<B>,
    stream: UnixStream,
}

impl GuestServers {
    pub(crate) fn new(vmm: VmmProcess, has_agent: bool) -> Self {
        Self { vmm, has_agent }
    }

    /// Whether a client of a host listener on `address` would reach a server on `port`.
    pub async fn is_reachable(&self, address: IpAddr, port: u16) -> Result<bool> {
        match self.has_agent {
            true => Agent::new(self.vmm.clone()).is_reachable(address, port).await,
            false => Ok(self.connect_tcp(port, false).await?.is_some()),
        }
    }

    /// Connects to `port`, for the clients of a host listener on `address`. If nothing listens on the
    /// port, this or the first request fails.
    pub async fn connect_http<B>(&self, address: IpAddr, port: u16) -> Result<HttpConnection<B>>
    where
        B: Body<Data: Send, Error: Into<Box<dyn StdError + Send + Sync>>> + Send + 'static,
    {
        let stream = if self.has_agent {
            let (agent, request) = (Agent::new(self.vmm.clone()), Request::Connect { port });
            agent.connect_on(agent_port(address), &request).await?.into_stream()?
        } else {
            let refused = || Error::NoAnswer(format!("nothing listens on port {port}"));
            self.connect_tcp(port, true).await?.ok_or_else(refused)?
        };
        let open = async {
            stream.set_nonblocking(true)?;
            let stream = TokioIo::new(tokio::net::UnixStream::from_std(stream.try_clone()?)?);
            // Some small servers know a header only in its usual case.
            let handshake = http1::Builder::new().title_case_headers(true).handshake(stream);
            handshake.await.map_err(io::Error::other)
        };
        let (sender, driver) = open.await.map_err(Error::system("connect to a guest"))?;
        tokio::spawn(driver.with_upgrades());
        Ok(HttpConnection { sender, stream })
    }

    /// Fails unless the VM still answers. That tells a connection which the guest has closed from one
    /// that ended with the VM.
    pub async fn check_alive(&self) -> Result<()> {
        self.vmm.activity().await.map(drop)
    }

    /// Connects over the network device. Returns `None` if the guest refuses, or does not answer.
    async fn connect_tcp(&self, port: u16, is_client: bool) -> Result<Option<UnixStream>> {
        let (ours, theirs) = UnixStream::pair().map_err(Error::system("make a socket"))?;
        let connect =
            self.vmm.call("reach", move |vmm| vmm.connect_tcp(Fd::new(theirs), port, is_client));
        Ok(connect.await?.then_some(ours))
    }
}

impl<B> Drop for HttpConnection<B> {
    fn drop(&mut self) {
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}
