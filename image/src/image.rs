//! An image as the store holds it: a manifest with a disk, a run configuration, and labels that
//! record its source.

use std::collections::BTreeMap;
use std::time::SystemTime;

use mvm_api::ImageConfig;
use mvm_store::{ContentHash, Manifest, MapRoot, NONCE_MAP, Name, Snapshot, SnapshotId};

use crate::error::one_line;
use crate::{Error, Result};

/// The name of the disk's page map in the manifest.
const DISK: &str = "disk";
/// The label that says what an image was imported from.
pub const SOURCE: &str = "source";
/// The label that holds the source's versions.
const VERSION: &str = "version";
/// The most that the store lets a label hold.
const MAX_LABEL: usize = 1024;

/// An imported image.
#[derive(Clone, Debug)]
pub struct Image {
    pub name: Name,
    pub id: SnapshotId,
    pub created: SystemTime,
    /// The reference or path that the image was imported from, for people to read.
    pub source: String,
    pub disk: MapRoot,
    /// How to run the image. A raw disk has no configuration.
    pub config: Option<ImageConfig>,
}

impl TryFrom<Snapshot> for Image {
    type Error = Error;

    fn try_from(Snapshot { name, mut manifest }: Snapshot) -> Result<Self> {
        let unusable = |flaw: &str| mvm_store::Error::Invalid(format!("the image {name} {flaw}"));
        let id = manifest.id();
        let disk = manifest.maps.remove(DISK).ok_or_else(|| unusable("has no disk"))?;
        let config = (!manifest.payload.is_empty())
            .then(|| serde_json::from_slice(&manifest.payload))
            .transpose()
            .map_err(|_| unusable("has a run configuration that does not parse"))?;
        let source = manifest.labels.get(SOURCE).unwrap_or_default().to_owned();
        Ok(Self { name, id, created: manifest.created, source, disk, config })
    }
}

/// Tokens that each identify one state of a source, so that an unchanged source is not imported
/// again. An archive has two: one for its file, and one for the image in it.
#[derive(Clone, Default)]
pub(crate) struct SourceVersions {
    tokens: Vec<String>,
    /// For a stored private image, the secret that each token was hashed with. In the clear, a
    /// digest would confirm a guess at the image's content.
    secret: Option<ContentHash>,
}

impl SourceVersions {
    /// A part of every token. Raise it when the same source starts to give a different disk, so
    /// that older imports are made again.
    const LAYOUT: u32 = 1;

    /// The versions that a stored image records.
    pub fn of(manifest: &Manifest) -> Self {
        let label = manifest.labels.get(VERSION).unwrap_or_default();
        let secret = manifest.maps.get(NONCE_MAP).map(MapRoot::content);
        Self { tokens: label.split_whitespace().map(str::to_owned).collect(), secret }
    }

    /// Adds a token.
    pub fn with(mut self, kind: &str, state: impl std::fmt::Display) -> Self {
        self.tokens.push(format!("{}/{kind}/{state}", Self::LAYOUT));
        self
    }

    /// Whether a source in this state is the one that a `stored` image was imported from.
    pub fn matches(&self, stored: &Self) -> bool {
        self.as_stored(stored.secret).any(|token| stored.tokens.contains(&token))
    }

    /// Whether the tokens were hashed with a secret.
    pub fn are_hidden(&self) -> bool {
        self.secret.is_some()
    }

    fn as_stored(&self, secret: Option<ContentHash>) -> impl Iterator<Item = String> {
        self.tokens.iter().map(move |token| match secret {
            Some(secret) => ContentHash::of(format!("{secret} {token}").as_bytes()).to_string(),
            None => token.clone(),
        })
    }
}

/// Builds an image's manifest. With a `nonce` map, the version label is hashed with the nonce's
/// secret.
pub(crate) fn manifest(
    disk: MapRoot,
    nonce: Option<MapRoot>,
    config: Option<&ImageConfig>,
    source: &str,
    versions: &SourceVersions,
) -> Result<Manifest> {
    let payload = config.map(serde_json::to_vec).transpose();
    let payload = payload.map_err(|cause| Error::invalid(source, cause))?.unwrap_or_default();
    let mut source = one_line(source);
    source.truncate(source.floor_char_boundary(MAX_LABEL));
    let versions = Vec::from_iter(versions.as_stored(nonce.as_ref().map(MapRoot::content)));
    let labels = [(SOURCE.to_owned(), source), (VERSION.to_owned(), versions.join(" "))];
    let mut maps = BTreeMap::from([(DISK.to_owned(), disk)]);
    maps.extend(nonce.map(|nonce| (NONCE_MAP.to_owned(), nonce)));
    Ok(Manifest {
        created: SystemTime::now(),
        parent: None,
        labels: BTreeMap::from(labels).try_into()?,
        maps,
        payload: payload.into(),
    })
}
