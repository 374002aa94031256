//! Fetches manifests and blobs from a registry, for a thread that may block.

use std::io::{self, Read};
use std::time::Duration;
use std::{env, iter};

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::BoxStream;
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::errors::{DigestError, OciDistributionError as Failure, OciErrorCode as Code};
use oci_client::manifest::{IMAGE_MANIFEST_LIST_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE};
use oci_client::manifest::{OCI_IMAGE_INDEX_MEDIA_TYPE, OCI_IMAGE_MEDIA_TYPE};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, RegistryOperation};
use tokio::runtime::Handle;

use super::digest::Digest;
use super::{Blobs, Credentials, Reference, json, manifest_of};
use crate::error::one_line;
use crate::image::Versions;
use crate::source::Opened;
use crate::{Error, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a registry may be silent.
const READ_TIMEOUT: Duration = Duration::from_secs(30);
/// For a whole token or manifest, however it trickles in.
const DOCUMENT_TIMEOUT: Duration = Duration::from_secs(60);
const MANIFEST_TYPES: &[&str] = &[
    OCI_IMAGE_INDEX_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
    IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    IMAGE_MANIFEST_MEDIA_TYPE,
];

struct Registry {
    runtime: Handle,
    client: Client,
    reference: Reference,
    auth: RegistryAuth,
}

pub(crate) fn open(reference: Reference, credentials: Option<&Credentials>) -> Result<Opened> {
    let source = reference.to_string();
    let auth = credentials.map_or(RegistryAuth::Anonymous, |credentials| {
        RegistryAuth::Basic(credentials.username.clone(), credentials.password.clone())
    });
    let client = client(&reference).map_err(|cause| unreachable(&source, &cause))?;
    let registry = Registry { runtime: Handle::current(), client, reference, auth };

    let Reference { tag, digest, .. } = registry.reference.clone();
    let image = match &digest {
        Some(digest) => registry.by_digest(digest),
        None => registry.by_tag(tag.unwrap_or_default()),
    };
    // Later requests get their own tokens, but hide why they could not.
    let log_in = registry.client.auth(&image, &registry.auth, RegistryOperation::Pull);
    let token = registry.wait(log_in, &source)?;
    // The client would panic on it.
    if token.is_some_and(|token| token.contains(char::is_control)) {
        return Err(Error::Registry { object: source, cause: "its token is malformed".to_owned() });
    }
    let bytes = registry.pull_manifest(&image, &source)?;
    let digest = digest.unwrap_or_else(|| Digest::of(&bytes));
    digest.check(&bytes, manifest_of(&source))?;
    super::open(registry, (digest, bytes), source, Versions::default())
}

fn client(reference: &Reference) -> Result<Client, Failure> {
    // It fails only if the process has a provider already, and any will do.
    #[allow(deprecated, reason = "the S3 client uses ring too, and aws-lc is a long build in C")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let mut config = ClientConfig {
        connect_timeout: Some(CONNECT_TIMEOUT),
        read_timeout: Some(READ_TIMEOUT),
        user_agent: concat!("mvm/", env!("CARGO_PKG_VERSION")),
        ..ClientConfig::default()
    };
    if reference.is_loopback() {
        config.protocol = ClientProtocol::Http;
        // A proxy has another loopback. Exceptions apply only to a proxy that is named here.
        let names = ["HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"];
        config.http_proxy = names.iter().find_map(|n| env::var(n).ok().filter(|v| !v.is_empty()));
        config.no_proxy = Some("localhost,127.0.0.0/8,::1".to_owned());
    }
    config.try_into()
}

impl Registry {
    fn by_tag(&self, tag: String) -> oci_client::Reference {
        let Reference { registry, repository, .. } = self.reference.clone();
        oci_client::Reference::with_tag(registry, repository, tag)
    }

    fn by_digest(&self, digest: &Digest) -> oci_client::Reference {
        let Reference { registry, repository, .. } = self.reference.clone();
        oci_client::Reference::with_digest(registry, repository, digest.to_string())
    }

    fn pull_manifest(&self, image: &oci_client::Reference, object: &str) -> Result<Vec<u8>> {
        let pull = self.client.pull_manifest_raw(image, &self.auth, MANIFEST_TYPES);
        json::read(&self.wait(pull, object)?.0[..], object)
    }

    fn wait<T>(
        &self,
        request: impl Future<Output = Result<T, Failure>>,
        object: &str,
    ) -> Result<T> {
        match self.runtime.block_on(async { tokio::time::timeout(DOCUMENT_TIMEOUT, request).await })
        {
            Ok(reply) => reply.map_err(|failure| self.explain(failure, object.to_owned())),
            Err(elapsed) => Err(unreachable(object, &elapsed)),
        }
    }

    fn explain(&self, failure: Failure, object: String) -> Error {
        let code = match &failure {
            Failure::RegistryError { envelope, .. } => envelope.errors.first().map(|e| &e.code),
            _ => None,
        };
        match (&failure, code) {
            (Failure::UnauthorizedError { .. } | Failure::AuthenticationFailure(_), _)
            | (Failure::ServerError { code: 403, .. }, _)
            | (_, Some(Code::Denied | Code::Unauthorized)) => {
                let how = match self.auth {
                    RegistryAuth::Anonymous => "without credentials",
                    _ => "with the credentials given",
                };
                Error::Denied { registry: self.reference.registry.clone(), object, how }
            }
            (Failure::ServerError { code: 404, .. }, _)
            | (_, Some(Code::ManifestUnknown | Code::NameUnknown | Code::NotFound)) => {
                Error::NotFound { object }
            }
            (Failure::DigestError(DigestError::VerificationError { expected, actual }), _) => {
                Error::Digest { object, expected: one_line(expected), found: one_line(actual) }
            }
            _ => unreachable(&object, &failure),
        }
    }
}

impl Blobs for Registry {
    fn manifest(&self, digest: &Digest, object: &str) -> Result<Vec<u8>> {
        self.pull_manifest(&self.by_digest(digest), object)
    }

    fn blob(&self, digest: &Digest, object: &str) -> Result<Box<dyn Read>> {
        // By its digest alone, so that no URL in a manifest is followed.
        let (image, digest) = (self.by_digest(digest), digest.to_string());
        let stream =
            self.wait(self.client.pull_blob_stream(&image, digest.as_str()), object)?.stream;
        let (runtime, object) = (self.runtime.clone(), object.to_owned());
        Ok(Box::new(Download { runtime, stream, object, unread: Bytes::new(), ended: false }))
    }
}

struct Download {
    runtime: Handle,
    stream: BoxStream<'static, io::Result<Bytes>>,
    object: String,
    unread: Bytes,
    ended: bool,
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let is_digest = |cause: &io::Error| cause.get_ref().is_some_and(|e| e.is::<DigestError>());
        while self.unread.is_empty() && !self.ended {
            match self.runtime.block_on(self.stream.next()) {
                Some(Ok(bytes)) => self.unread = bytes,
                Some(Err(cause)) if !is_digest(&cause) => {
                    return Err(unreachable(&self.object, &cause).into());
                }
                // The caller checks the digest too, and can tell a short blob from a wrong one.
                _ => self.ended = true,
            }
        }
        let part = self.unread.split_to(buffer.len().min(self.unread.len()));
        buffer[..part.len()].copy_from_slice(&part);
        Ok(part.len())
    }
}

/// The innermost cause says what happened. Outer ones repeat the URL, which may be a signed one.
fn unreachable(object: &str, failure: &(dyn std::error::Error + 'static)) -> Error {
    let cause = iter::successors(Some(failure), |cause| cause.source()).last().unwrap_or(failure);
    Error::Registry { object: object.to_owned(), cause: one_line(cause) }
}
