//! The few fields of OCI's and Docker's JSON documents that matter here. Go writes `null` for an
//! empty field, so most fields accept it.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::io::Read;

use mvm_api::{Healthcheck, ImageConfig};
use serde::de::{DeserializeOwned, IgnoredAny};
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
    stop_signal: Option<String>,
    volumes: Option<BTreeMap<String, IgnoredAny>>,
    healthcheck: Option<HealthConfig>,
    /// What runs a health check that is a script.
    shell: Option<Vec<String>>,
}

/// Docker's form of a health check. Times are in nanoseconds, and zero means the default.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct HealthConfig {
    test: Option<Vec<String>>,
    interval: Option<i64>,
    timeout: Option<i64>,
    start_period: Option<i64>,
    start_interval: Option<i64>,
    retries: Option<i64>,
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
            stop_signal: run.stop_signal.filter(|signal| !signal.is_empty()),
            volumes: run.volumes.unwrap_or_default().into_keys().collect(),
            healthcheck: run.healthcheck.and_then(|check| check.resolve(run.shell)),
        }
    }
}

impl HealthConfig {
    /// Fills in Docker's defaults. Returns `None` for a check that is turned off.
    fn resolve(self, shell: Option<Vec<String>>) -> Option<Healthcheck> {
        let shell = shell.filter(|shell| !shell.is_empty());
        let shell = shell.unwrap_or_else(|| vec!["/bin/sh".to_owned(), "-c".to_owned()]);
        let command = match self.test?.split_first()? {
            (_, []) => return None,
            (kind, arguments) if kind == "CMD" => arguments.to_vec(),
            (kind, script) if kind == "CMD-SHELL" => [&shell, script].concat(),
            _ => return None,
        };
        let given = |value: Option<i64>| value.filter(|&it| it > 0).map(i64::unsigned_abs);
        let ms = |nanos, default| given(nanos).map_or(default, |nanos| nanos.div_ceil(1_000_000));
        Some(Healthcheck {
            command,
            interval_ms: ms(self.interval, 30_000),
            timeout_ms: ms(self.timeout, 30_000),
            start_period_ms: ms(self.start_period, 0),
            start_interval_ms: ms(self.start_interval, 5_000),
            retries: given(self.retries).map_or(3, |it| it.try_into().unwrap_or(u32::MAX)),
        })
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
