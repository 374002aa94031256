//! Container images: from a manifest to a tree, wherever the blobs come from.

mod credentials;
mod digest;
mod json;
mod layers;
mod local;
mod reference;
mod registry;
mod retry;
mod session;

use std::collections::BTreeSet;
use std::io::Read;

use mvm_api::ImageConfig;

use self::digest::Digest;
use self::json::{Descriptor, Document};
use self::layers::{Blob, ImageBlobs};
pub(crate) use self::local::{FileSource, open as open_local};
pub use self::reference::Reference;
pub(crate) use self::registry::open as open_registry;
use crate::error::one_line;
use crate::image::SourceVersions;
use crate::source::OpenedSource;
use crate::{Error, Result};

/// How deeply indexes may list other indexes.
const MAX_NESTING: usize = 8;

/// Reads the `config` object of an image's configuration.
pub fn parse_run_config(json: serde_json::Value) -> Result<ImageConfig> {
    let config = serde_json::from_value::<json::RunConfig>(json);
    config
        .map(Into::into)
        .map_err(|cause| Error::invalid("the image's settings", cause.to_string()))
}

/// A registry or an OCI layout. It returns bytes unverified, and the caller checks them. `object`
/// names them in messages.
trait BlobSource: Send + 'static {
    fn manifest(&self, digest: &Digest, object: &str) -> Result<Vec<u8>>;

    fn blob(&self, digest: &Digest, object: &str) -> Result<Box<dyn Read>>;
}

/// Goes from an index or a manifest, whose bytes match `digest`, down to the image for this host.
fn open(
    blobs: impl BlobSource,
    (mut digest, mut bytes): (Digest, Vec<u8>),
    source: String,
    versions: SourceVersions,
) -> Result<OpenedSource> {
    for _ in 0..MAX_NESTING {
        match json::parse(&bytes, manifest_of(&source))? {
            Document { manifests: Some(listed), .. } => {
                (digest, bytes) = fetch(&blobs, &listed, &source)?;
            }
            Document { config: Some(config), layers, .. } => {
                return Ok(OpenedSource::new(versions.with("oci", digest), move |context| {
                    let blob = |descriptor: Descriptor| {
                        let (blobs, digest) = (&blobs, descriptor.digest.clone());
                        let open = Box::new(move |object: &str| blobs.blob(&digest, object));
                        Blob { digest: Some(descriptor.digest), size: descriptor.size, open }
                    };
                    let layers = layers.into_iter().map(blob).collect();
                    ImageBlobs { config: blob(config), layers }.load(&source, context)
                }));
            }
            _ => {
                return Err(Error::invalid(
                    source,
                    "its manifest is not of OCI or Docker schema 2",
                ));
            }
        }
    }
    Err(Error::invalid(source, "its indexes are nested too deeply"))
}

/// Gets the manifest for this host from among those that an index lists.
fn fetch(
    blobs: &impl BlobSource,
    listed: &[Descriptor],
    source: &str,
) -> Result<(Digest, Vec<u8>)> {
    let images = || listed.iter().filter(|entry| !entry.is_attestation());
    let fit = images().filter(|entry| entry.platform.as_ref().is_none_or(|p| p.runs_here()));
    // The plainest variant runs on any CPU. One that names no platform is the last resort.
    let rank = |entry: &&Descriptor| {
        (entry.platform.is_none(), entry.platform.as_ref().map(|p| p.variant.clone()))
    };
    let Some(Descriptor { digest, .. }) = fit.min_by_key(rank) else {
        let found: BTreeSet<_> =
            images().filter_map(|entry| Some(entry.platform.as_ref()?.to_string())).collect();
        if found.is_empty() {
            return Err(Error::invalid(source, "its index lists no image"));
        }
        let found = one_line(Vec::from_iter(found).join(", "));
        return Err(Error::Platform { object: source.to_owned(), found });
    };
    let bytes = blobs.manifest(digest, &manifest_of(source))?;
    digest.check(&bytes, manifest_of(source))?;
    Ok((digest.clone(), bytes))
}

fn manifest_of(source: &str) -> String {
    format!("the manifest of {source}")
}
