//! Checks an image's configuration and layers, and applies the layers in order.

use std::io::{self, ErrorKind, Read};

use mvm_store::ContentHash;

use super::digest::{Digest, DigestReader};
use super::json::{self, ConfigBlob};
use crate::archive::{self, Spool, TarKind};
use crate::context::ImportContext;
use crate::disk::{MAX_BYTES, too_large};
use crate::source::LoadedSource;
use crate::tree::Tree;
use crate::{Error, Result};

/// The blobs that make up one image, none of which has been opened yet.
pub(super) struct ImageBlobs<'a> {
    pub config: Blob<'a>,
    pub layers: Vec<Blob<'a>>,
}

/// An image's configuration, or one of its layers.
pub(super) struct Blob<'a> {
    /// The blob's digest. Old `docker save` archives give none for a layer, which is then checked
    /// only against its diff id.
    pub digest: Option<Digest>,
    pub size: u64,
    pub open: Open<'a>,
}

/// Opens a blob. The argument is the blob's name in messages.
type Open<'a> = Box<dyn FnOnce(&str) -> Result<Box<dyn Read>> + 'a>;

impl ImageBlobs<'_> {
    /// Verifies the configuration, applies the layers to an empty tree, and lays that out as a
    /// disk.
    pub fn load(self, source: &str, context: &ImportContext) -> Result<LoadedSource> {
        let object = format!("the configuration of {source}");
        let bytes = json::read((self.config.open)(&object)?, &object)?;
        if let Some(digest) = &self.config.digest {
            digest.check(&bytes, &object)?;
        }
        let ConfigBlob { platform, config, rootfs } = json::parse(&bytes, &object)?;
        let rootfs = rootfs.ok_or_else(|| Error::invalid(source, "it is not a container image"))?;
        if !platform.runs_here() {
            return Err(Error::Platform { object: source.to_owned(), found: platform.to_string() });
        }
        let (listed, expected) = (self.layers.len(), rootfs.diff_ids.len());
        if listed != expected {
            let flaw =
                format!("its manifest has {listed} layers, and its configuration {expected}");
            return Err(Error::invalid(source, flaw));
        }
        let size = self.layers.iter().fold(0, |sum: u64, layer| sum.saturating_add(layer.size));
        if size > MAX_BYTES {
            return Err(Error::reading(source)(too_large()));
        }

        context.progress.expect(size);
        let (mut tree, mut spool) = (Tree::new(), Spool::new(context)?);
        for (index, (layer, diff_id)) in self.layers.into_iter().zip(&rootfs.diff_ids).enumerate() {
            let object = format!("layer {} of {source}", index + 1);
            layer.read(&object, context, |blob| {
                let tar = archive::decompress(blob).map_err(Error::reading(&object))?;
                let mut tar = DigestReader::new(tar, diff_id);
                archive::unpack(&mut tar, TarKind::Layer, &mut tree, &mut spool)
                    .map_err(Error::reading(&object))?;
                tar.finish(format!("the content of {object}"))
            })?;
        }
        let family = rootfs.diff_ids.first().map(|id| ContentHash::of(id.to_string().as_bytes()));
        LoadedSource::files(tree, config.into(), family, source)
    }
}

impl Blob<'_> {
    /// Lets `consume` read the blob, and checks its length and digest.
    fn read(
        self,
        object: &str,
        context: &ImportContext,
        consume: impl FnOnce(&mut dyn Read) -> Result<()>,
    ) -> Result<()> {
        let mut blob = context.meter((self.open)(object)?).take(self.size);
        let Some(digest) = &self.digest else { return consume(&mut blob) };
        let mut checked = DigestReader::new(&mut blob, digest);
        let consumed = consume(&mut checked);
        // A damaged blob tends to show first as a parse error. Check the digest, which names the
        // true cause.
        if matches!(consumed, Ok(()) | Err(Error::Invalid { .. } | Error::Digest { .. })) {
            io::copy(&mut checked, &mut io::sink()).map_err(Error::reading(object))?;
            let matched = checked.finish(object);
            if blob.limit() > 0 {
                return Err(Error::reading(object)(ErrorKind::UnexpectedEof.into()));
            }
            matched?;
        }
        consumed
    }
}
