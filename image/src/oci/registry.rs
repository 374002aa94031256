//! Fetches manifests and blobs from a registry. The calls block, so they run on a blocking thread.

use std::io::{self, Read};
use std::sync::Arc;

use bytes::{Buf, Bytes};
use mvm_api::Credentials;
use reqwest::header::{ACCEPT, HeaderMap, HeaderValue, RANGE};
use reqwest::{Response, StatusCode};
use tokio::runtime::Handle;

use super::digest::Digest;
use super::retry::{Failure, Retries};
use super::session::{self, Session};
use super::{BlobSource, Reference, json, manifest_of};
use crate::Result;
use crate::context::ImportContext;
use crate::image::SourceVersions;
use crate::source::OpenedSource;

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";

#[derive(Clone)]
struct Registry {
    runtime: Handle,
    session: Arc<Session>,
    context: ImportContext,
}

/// Fetches a reference's manifest, which gives its version. The layers are fetched when it is
/// loaded.
pub(crate) fn open(
    reference: Reference,
    credentials: Option<&Credentials>,
    context: &ImportContext,
) -> Result<OpenedSource> {
    let (source, Reference { tag, digest, .. }) = (reference.to_string(), reference.clone());
    let session = Arc::new(Session::new(reference, credentials.cloned())?);
    let registry = Registry { runtime: Handle::current(), session, context: context.clone() };
    let name = digest.as_ref().map(Digest::to_string).or(tag).unwrap_or_default();
    let (bytes, claimed) = registry.pull_manifest(&name, &source)?;
    let digest = digest.or(claimed).unwrap_or_else(|| Digest::of(&bytes));
    digest.check(&bytes, manifest_of(&source))?;
    super::open(registry, (digest, bytes), source, SourceVersions::default())
}

impl Registry {
    /// Returns the manifest of a tag or a digest, and the digest that the registry says it has.
    fn pull_manifest(&self, name: &str, object: &str) -> Result<(Vec<u8>, Option<Digest>)> {
        let attempt = async || {
            let headers =
                HeaderMap::from_iter([(ACCEPT, HeaderValue::from_static(MANIFEST_TYPES))]);
            let reply = self.session.get(&format!("manifests/{name}"), headers, object).await?;
            let claimed = reply.headers().get("docker-content-digest");
            let claimed = claimed.and_then(|it| it.to_str().ok()?.to_owned().try_into().ok());
            Ok((session::body(reply, json::MAX_DOCUMENT, object).await?, claimed))
        };
        let mut retries = Retries::default();
        loop {
            match self.runtime.block_on(attempt()) {
                Ok((bytes, claimed)) => return Ok((json::read(&bytes[..], object)?, claimed)),
                Err(failure) => retries.pause_after(failure, &self.context)?,
            }
        }
    }
}

impl BlobSource for Registry {
    fn manifest(&self, digest: &Digest, object: &str) -> Result<Vec<u8>> {
        Ok(self.pull_manifest(&digest.to_string(), object)?.0)
    }

    fn blob(&self, digest: &Digest, object: &str) -> Result<Box<dyn Read>> {
        Ok(Box::new(Download {
            registry: self.clone(),
            // A blob is fetched by its digest alone, so that no URL in a manifest is followed.
            path: format!("blobs/{digest}"),
            object: object.to_owned(),
            reply: None,
            received: 0,
            unread: Bytes::new(),
        }))
    }
}

/// A reader of a blob, which resumes where a connection broke. The caller checks the blob's digest.
struct Download {
    registry: Registry,
    path: String,
    object: String,
    /// The open reply, and the offset in the blob of its next byte.
    reply: Option<(Response, u64)>,
    received: u64,
    unread: Bytes,
}

impl Download {
    /// Returns the next bytes that have not been received before. They are empty at the blob's end.
    async fn next_piece(&mut self) -> Result<Bytes, Failure> {
        let (mut reply, mut offset) = match self.reply.take() {
            Some(open) => open,
            None => self.request_rest().await?,
        };
        let mut new = Bytes::new();
        while new.is_empty()
            && let Some(piece) =
                reply.chunk().await.map_err(|it| session::broken(&self.object, it))?
        {
            let known = usize::try_from(self.received.saturating_sub(offset)).unwrap_or(usize::MAX);
            offset += piece.len() as u64;
            new = piece.slice(known.min(piece.len())..);
        }
        self.received += new.len() as u64;
        self.reply = Some((reply, offset));
        Ok(new)
    }

    async fn request_rest(&self) -> Result<(Response, u64), Failure> {
        // Ask from the last byte that was received, since a range that starts at the blob's end
        // would be refused.
        let start = self.received.saturating_sub(1);
        let range = HeaderValue::try_from(format!("bytes={start}-")).ok().filter(|_| start > 0);
        let headers = range.map(|range| (RANGE, range)).into_iter().collect();
        let reply = self.registry.session.get(&self.path, headers, &self.object).await?;
        // A registry need not support ranges, and then sends the whole blob again.
        let offset = if reply.status() == StatusCode::PARTIAL_CONTENT { start } else { 0 };
        Ok((reply, offset))
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.unread.is_empty() {
            let (runtime, mut retries) = (self.registry.runtime.clone(), Retries::default());
            self.unread = loop {
                match runtime.block_on(self.next_piece()) {
                    Ok(piece) => break piece,
                    Err(failure) => retries.pause_after(failure, &self.registry.context)?,
                }
            };
        }
        let len = buffer.len().min(self.unread.len());
        self.unread.copy_to_slice(&mut buffer[..len]);
        Ok(len)
    }
}
