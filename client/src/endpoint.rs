//! Where a daemon listens, and how to open a socket to it.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::net;
use std::path::PathBuf;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsConnector;

/// The address of a daemon.
#[derive(Clone)]
pub struct Endpoint(Transport);

#[derive(Clone)]
enum Transport {
    Unix(Arc<dyn Fn() -> io::Result<net::UnixStream> + Send + Sync>),
    Tcp { address: String, tls: Option<(TlsConnector, ServerName<'static>)> },
}

/// A connected socket of any transport.
pub(crate) trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

impl Endpoint {
    /// The daemon's Unix socket, which is `run/mvm.sock` in its home.
    pub fn unix(path: impl Into<PathBuf>) -> Self {
        let path: PathBuf = path.into();
        Self::unix_with(move || {
            mvm_wire::connect(&path).map_err(|cause| with_address(path.display(), &cause))
        })
    }

    /// A Unix socket that `connect` opens, for example after it has started a daemon. `connect` is
    /// called for each new connection, and blocks the calling task meanwhile.
    pub fn unix_with(
        connect: impl Fn() -> io::Result<net::UnixStream> + Send + Sync + 'static,
    ) -> Self {
        Self(Transport::Unix(Arc::new(connect)))
    }

    /// `HOST:PORT` without TLS, which is meant for loopback.
    pub fn tcp(address: impl Into<String>) -> Self {
        Self(Transport::Tcp { address: address.into(), tls: None })
    }

    /// `HOST:PORT` with TLS. The daemon's certificate must be for `HOST`, and must lead to one of
    /// the certificates in `trusted_pem`.
    pub fn tls(address: impl Into<String>, trusted_pem: &[u8]) -> io::Result<Self> {
        let mut roots = RootCertStore::empty();
        for certificate in CertificateDer::pem_slice_iter(trusted_pem) {
            roots.add(certificate.map_err(invalid)?).map_err(invalid)?;
        }
        if roots.is_empty() {
            return Err(invalid("there is no certificate in PEM form to trust"));
        }
        #[allow(deprecated, reason = "the daemon uses ring too, and aws-lc is a long build in C")]
        let provider = rustls::crypto::ring::default_provider();
        let config = ClientConfig::builder_with_provider(Arc::new(provider))
            .with_safe_default_protocol_versions()
            .map_err(invalid)?;
        Self::tls_with(address, config.with_root_certificates(roots).with_no_client_auth())
    }

    /// Like [`Self::tls`], with the caller's own TLS settings.
    pub fn tls_with(address: impl Into<String>, config: ClientConfig) -> io::Result<Self> {
        let address: String = address.into();
        let (host, _) = address.rsplit_once(':').ok_or_else(|| invalid("write HOST:PORT"))?;
        let host =
            ServerName::try_from(host.trim_matches(['[', ']']).to_owned()).map_err(invalid)?;
        Ok(Self(Transport::Tcp { address, tls: Some((Arc::new(config).into(), host)) }))
    }

    pub(crate) fn is_unix(&self) -> bool {
        matches!(self.0, Transport::Unix(_))
    }

    /// Returns the value of the `Host` header.
    pub(crate) fn host(&self) -> &str {
        match &self.0 {
            Transport::Unix(_) => "mvm",
            Transport::Tcp { address, .. } => address,
        }
    }

    /// Returns a new socket, and a duplicate of its non-blocking descriptor.
    pub(crate) async fn open(&self) -> io::Result<(Box<dyn Socket>, File)> {
        match &self.0 {
            Transport::Unix(connect) => {
                let socket = connect()?;
                socket.set_nonblocking(true)?;
                let duplicate = duplicate(&socket)?;
                Ok((Box::new(UnixStream::from_std(socket)?), duplicate))
            }
            Transport::Tcp { address, tls } => {
                let failed = |cause: io::Error| with_address(address, &cause);
                let socket = TcpStream::connect(address.as_str()).await.map_err(failed)?;
                socket.set_nodelay(true)?;
                let duplicate = duplicate(&socket)?;
                let Some((connector, host)) = tls else { return Ok((Box::new(socket), duplicate)) };
                let socket = connector.connect(host.clone(), socket).await.map_err(failed)?;
                Ok((Box::new(socket), duplicate))
            }
        }
    }
}

fn duplicate(socket: &impl AsFd) -> io::Result<File> {
    socket.as_fd().try_clone_to_owned().map(File::from)
}

/// Adds the daemon's address to the message of a failure to connect, and keeps the failure's kind.
fn with_address(address: impl Display, cause: &io::Error) -> io::Error {
    let problem = match cause.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => "no daemon listens",
        _ => "cannot reach the daemon",
    };
    io::Error::new(cause.kind(), format!("{problem} at {address}: {cause}"))
}

fn invalid(cause: impl Display) -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, cause.to_string())
}
