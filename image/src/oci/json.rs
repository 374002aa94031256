//! The few fields of OCI's and Docker's JSON documents that matter here. Go writes `null` for an
//! empty field, so most fields accept it.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::io::Read;

use mvm_api::ImageConfig;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};

use super::digest::Digest;
use crate::error::one_line;
use crate::{Error, Result};

/// The largest document that is read, which is what registries allow for a manifest.
pub(super) const MAX_DOCUMENT: u64 = 4 << 20;

/// An index or a manifest. Its fields tell which, since the media type is optional.
#[derive(Deserialize)]
pub(super) struct Document {
    pub manifests: Option<Vec<Descriptor>>,
    pub config: Option<Descriptor>,
    #[serde(default, deserialize_with = "or_default")]
    pub layers: Vec<Descriptor>,
}

/// A reference from an index or a manifest to a manifest or a blob.
#[derive(Deserialize)]
pub(super) struct Descriptor {
    pub digest: Digest,
    pub size: u64,
    pub platform: Option<Platform>,
    #[serde(default, deserialize_with = "or_default")]
    annotations: BTreeMap<String, Option<String>>,
}

#[derive(Deserialize)]
pub(super) struct Platform {
    #[serde(default, deserialize_with = "or_default")]
    os: String,
    #[serde(default, deserialize_with = "or_default")]
    architecture: String,
    #[serde(default, deserialize_with = "or_default")]
    pub variant: String,
}

/// An image's configuration.
#[derive(Deserialize)]
pub(super) struct ConfigBlob {
    #[serde(flatten)]
    pub platform: Platform,
    #[serde(default, deserialize_with = "or_default")]
    pub config: RunConfig,
    pub rootfs: Option<RootFs>,
}

#[derive(Deserialize)]
pub(super) struct RootFs {
    /// The digest of each layer's uncompressed tar.
    #[serde(default, deserialize_with = "or_default")]
    pub diff_ids: Vec<Digest>,
}

/// The part of an image's configuration that says how to run it.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct RunConfig {
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    env: Option<Vec<String>>,
    working_dir: Option<String>,
    user: Option<String>,
}

/// One image in the `manifest.json` of `docker save`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct SavedImage {
    pub config: String,
    #[serde(default, deserialize_with = "or_default")]
    pub repo_tags: Vec<String>,
    #[serde(deserialize_with = "or_default")]
    pub layers: Vec<String>,
}

impl Descriptor {
    /// The names that the annotations give the image, with the full name first.
    pub fn tags(&self) -> Vec<String> {
        let keys = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];
        keys.iter().filter_map(|&key| self.annotations.get(key)?.clone()).collect()
    }

    /// Whether this is a signature or a bill of materials, which builders list as if they were
    /// images.
    pub fn is_attestation(&self) -> bool {
        self.annotations.contains_key("vnd.docker.reference.type")
            || self.annotations.contains_key("io.containerd.manifest.subject")
            || self.platform.as_ref().is_some_and(|platform| platform.os == "unknown")
    }
}

impl Platform {
    pub fn runs_here(&self) -> bool {
        matches!(&*self.os, "linux" | "") && matches!(&*self.architecture, "amd64" | "x86_64" | "")
    }
}

impl Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = format!("{}/{}/{}", self.os, self.architecture, self.variant);
        f.write_str(&one_line(name.trim_end_matches('/')))
    }
}

impl From<RunConfig> for ImageConfig {
    fn from(run: RunConfig) -> Self {
        let mut env = run.env.unwrap_or_default();
        env.retain(|variable| variable.contains('='));
        Self {
            entrypoint: run.entrypoint.unwrap_or_default(),
            cmd: run.cmd.unwrap_or_default(),
            env,
            working_dir: run.working_dir.filter(|folder| !folder.is_empty()),
            user: run.user.filter(|user| !user.is_empty()),
        }
    }
}

/// Reads a document, and refuses one that is larger than `MAX_DOCUMENT`.
pub(super) fn read(reader: impl Read, object: impl Display) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(MAX_DOCUMENT + 1).read_to_end(&mut bytes).map_err(Error::reading(&object))?;
    if bytes.len() as u64 > MAX_DOCUMENT {
        return Err(Error::invalid(object, format!("it is over {} MiB", MAX_DOCUMENT >> 20)));
    }
    Ok(bytes)
}

pub(super) fn parse<T: DeserializeOwned>(bytes: &[u8], object: impl Display) -> Result<T> {
    serde_json::from_slice(without_bom(bytes))
        .map_err(|cause| Error::invalid(object, format!("it does not parse: {cause}")))
}

pub(super) fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

fn or_default<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(
    deserializer: D,
) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}
