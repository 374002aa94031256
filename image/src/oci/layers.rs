//! Checks an image's configuration and layers, and applies the layers in order.

use std::io::{self, ErrorKind, Read};

use mvm_store::ContentHash;

use super::digest::{Checked, Digest};
use super::json::{self, ConfigBlob};
use crate::archive::{self, Role, Spool};
use crate::disk::{MAX_BYTES, too_large};
use crate::source::Loaded;
use crate::tree::Tree;
use crate::work::Work;
use crate::{Error, Result};

pub(super) struct Recipe<'a> {
    pub config: Blob<'a>,
    pub layers: Vec<Blob<'a>>,
}

pub(super) struct Blob<'a> {
    /// Old `docker save` archives give none for a layer, whose diff id must then do.
    pub digest: Option<Digest>,
    pub size: u64,
    pub open: Open<'a>,
}

/// Takes what the blob is called in messages.
type Open<'a> = Box<dyn FnOnce(&str) -> Result<Box<dyn Read>> + 'a>;

impl Recipe<'_> {
    pub fn load(self, source: &str, work: &Work) -> Result<Loaded> {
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

        work.progress.expect(size);
        let (mut tree, mut spool) = (Tree::new(), Spool::new(work)?);
        for (index, (layer, diff_id)) in self.layers.into_iter().zip(&rootfs.diff_ids).enumerate() {
            let object = format!("layer {} of {source}", index + 1);
            layer.read(&object, work, |blob| {
                let tar = archive::decompress(blob).map_err(Error::reading(&object))?;
                let mut tar = Checked::new(tar, diff_id);
                archive::unpack(&mut tar, Role::Layer, &mut tree, &mut spool)
                    .map_err(Error::reading(&object))?;
                tar.finish(format!("the content of {object}"))
            })?;
        }
        let family = rootfs.diff_ids.first().map(|id| ContentHash::of(id.to_string().as_bytes()));
        Loaded::files(tree, config.into(), family, source)
    }
}

impl Blob<'_> {
    /// Lets `consume` read the blob, and checks its length and digest.
    fn read(
        self,
        object: &str,
        work: &Work,
        consume: impl FnOnce(&mut dyn Read) -> Result<()>,
    ) -> Result<()> {
        let mut blob = work.meter((self.open)(object)?).take(self.size);
        let Some(digest) = &self.digest else { return consume(&mut blob) };
        let mut checked = Checked::new(&mut blob, digest);
        let consumed = consume(&mut checked);
        // Damage tends to show first as nonsense. The digest names the true cause.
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
