//! A certificate and its key, read again whenever their files have changed.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;

/// The name by which a client chooses HTTP/2 in its handshake.
pub(crate) const HTTP_2: &[u8] = b"h2";

type Result<T, E = TlsError> = std::result::Result<T, E>;

/// Why a certificate and its key cannot be used. The message names the file.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct TlsError(String);

/// A server's TLS identity, from two PEM files.
pub struct Tls {
    /// The file of the certificate chain, and that of the key.
    paths: [PathBuf; 2],
    has_http2: bool,
    /// What the files held when they were last read, and an acceptor for the last valid pair.
    loaded: Mutex<([String; 2], TlsAcceptor)>,
}

impl Tls {
    pub fn open(certificates: PathBuf, key: PathBuf) -> Result<Self> {
        Self::new([certificates, key], false)
    }

    /// Like `open`, for a server that also offers HTTP/2.
    pub fn open_with_http2(certificates: PathBuf, key: PathBuf) -> Result<Self> {
        Self::new([certificates, key], true)
    }

    fn new(paths: [PathBuf; 2], has_http2: bool) -> Result<Self> {
        let texts = read(&paths)?;
        let acceptor = parse(&paths, &texts, has_http2)?;
        Ok(Self { paths, has_http2, loaded: Mutex::new((texts, acceptor)) })
    }

    /// The acceptor for the next connection. A renewal writes one file after the other, so the old pair
    /// serves until the new pair is valid.
    pub(crate) fn acceptor(&self) -> TlsAcceptor {
        let (texts, acceptor) = &mut *self.loaded.lock();
        if let Ok(new) = read(&self.paths)
            && new != *texts
        {
            match parse(&self.paths, &new, self.has_http2) {
                Ok(renewed) => *acceptor = renewed,
                Err(error) => tracing::warn!("keeping the old certificate: {error}"),
            }
            *texts = new;
        }
        acceptor.clone()
    }
}

fn read([certificates, key]: &[PathBuf; 2]) -> Result<[String; 2]> {
    let read = |path: &Path| {
        let text = mvm_files::read_text(path);
        text.map_err(|cause| TlsError(format!("cannot read {}: {cause}", path.display())))
    };
    Ok([read(certificates)?, read(key)?])
}

fn parse(
    paths: &[PathBuf; 2],
    [certificates, key]: &[String; 2],
    has_http2: bool,
) -> Result<TlsAcceptor> {
    let lacks = |path: &Path, what| TlsError(format!("{} holds no {what}", path.display()));
    let chain: Result<Vec<_>, _> =
        CertificateDer::pem_slice_iter(certificates.as_bytes()).collect();
    let chain = chain.ok().filter(|chain| !chain.is_empty());
    let chain = chain.ok_or_else(|| lacks(&paths[0], "certificate in PEM form"))?;
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes());
    let key = key.map_err(|_| lacks(&paths[1], "unencrypted private key in PEM form"))?;
    #[allow(deprecated, reason = "the S3 client uses ring too, and aws-lc is a long build in C")]
    let provider = rustls::crypto::ring::default_provider();
    let config = ServerConfig::builder_with_provider(Arc::new(provider))
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key));
    let mut config = config.map_err(|cause| {
        let [certificates, key] = paths.each_ref().map(|path| path.display());
        TlsError(format!("{key} is no key for the certificate in {certificates}: {cause}"))
    })?;
    if has_http2 {
        config.alpn_protocols = vec![HTTP_2.into(), b"http/1.1".into()];
    }
    Ok(Arc::new(config).into())
}
