//! A tenant's key, which wraps the data keys of its manifests.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use super::Secret;
use super::file::FileKey;
use super::kms::{DataKeyCache, Kms, split_alias};
use crate::backend::Throttling;
use crate::config::resolve;
use crate::id::KeyId;
use crate::{AwsEnv, Error, Result};

/// Where a tenant's key is kept. This value holds no secret itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum KeySource {
    #[default]
    None,
    /// An absolute path.
    File(PathBuf),
    /// A key's id, alias or ARN.
    Kms(String),
}

/// A manifest's data key, wrapped with a tenant's key.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Envelope {
    File {
        key: KeyId,
        wrapped: Vec<u8>,
    },
    /// `arn` ends in `#alias/NAME` if the writer named the key by an alias.
    Kms {
        arn: String,
        wrapped: Vec<u8>,
    },
}

/// The outcome of unwrapping an envelope.
pub(crate) enum Unwrapped {
    Key(Secret),
    /// The envelope was wrapped with another key.
    Foreign,
    /// The envelope claims to be wrapped with this key, but fails authentication.
    Forged,
}

/// A tenant's key, ready for use.
pub(crate) struct Tenant(Kind);

enum Kind {
    File(FileKey),
    Kms(Kms),
}

impl KeySource {
    /// Reads `none`, `kms:KEY`, a KMS key's ARN or a path. A relative path is taken from `dir`.
    pub fn parse_in(text: &str, dir: &Path) -> Result<Self> {
        let invalid = |why: &str| Error::Invalid(format!("cannot use that as a key: {why}"));
        let is_id = |id: &str| !id.is_empty() && id.chars().all(|c| c.is_ascii_graphic());
        let (scheme, rest) = text.split_once(':').unwrap_or_default();
        match scheme.to_ascii_lowercase().as_str() {
            "kms" if is_id(rest) => Ok(Self::Kms(rest.to_owned())),
            "arn" if is_id(rest) => Ok(Self::Kms(text.to_owned())),
            "kms" | "arn" => Err(invalid("write kms: and then a key's id, alias/NAME or ARN")),
            "mvm-key-1" => Err(invalid("give the key file's path, and not its content")),
            _ if text.eq_ignore_ascii_case("none") => Ok(Self::None),
            _ => resolve(text, dir).map(Self::File).map_err(|why| invalid(&why)),
        }
    }

    pub fn is_some(&self) -> bool {
        *self != Self::None
    }
}

impl Tenant {
    pub async fn load(
        source: &KeySource,
        aws: &AwsEnv,
        throttling: &Arc<Throttling>,
    ) -> Result<Option<Self>> {
        let kind = match source.clone() {
            KeySource::None => return Ok(None),
            KeySource::Kms(key) => Kind::Kms(Kms::new(key, aws.clone(), throttling.clone())),
            KeySource::File(path) => {
                let key = spawn_blocking(move || FileKey::read(&path)).await?;
                let failure = |cause: String| Error::Key { key: source.to_string(), cause };
                Kind::File(key.map_err(|cause| failure(cause.to_string()))?)
            }
        };
        Ok(Some(Self(kind)))
    }

    /// Makes a data key for a new manifest, and returns it both plain and wrapped.
    pub async fn new_data_key(&self) -> Result<(Secret, Envelope)> {
        match &self.0 {
            Kind::Kms(kms) => kms.new_data_key().await,
            Kind::File(FileKey { id, wrapping }) => {
                let secret = Secret::random();
                let wrapped = wrapping.seal(&[], secret.as_bytes().to_vec());
                Ok((secret, Envelope::File { key: *id, wrapped }))
            }
        }
    }

    pub async fn unwrap(&self, envelope: &Envelope, cache: &DataKeyCache) -> Result<Unwrapped> {
        match (&self.0, envelope) {
            (Kind::Kms(kms), Envelope::Kms { arn, wrapped }) => {
                kms.unwrap(arn, wrapped, cache).await
            }
            (Kind::File(own), Envelope::File { key, wrapped }) if own.id == *key => {
                let secret = own.wrapping.open(&[], wrapped).and_then(|it| it.try_into().ok());
                Ok(secret.map_or(Unwrapped::Forged, |it| Unwrapped::Key(Secret::from_bytes(it))))
            }
            _ => Ok(Unwrapped::Foreign),
        }
    }

    pub fn describe(&self, source: &KeySource) -> String {
        match &self.0 {
            Kind::File(key) => format!("{source}, which is the key {}", key.id),
            Kind::Kms(_) => source.to_string(),
        }
    }
}

impl Envelope {
    /// The id or ARN of the key that the envelope claims to be wrapped with, made safe for a
    /// message.
    pub fn key_name(&self) -> String {
        match self {
            Self::File { key, .. } => key.to_string(),
            Self::Kms { arn, .. } => {
                split_alias(arn).0.chars().filter(char::is_ascii_graphic).take(256).collect()
            }
        }
    }
}

impl FromStr for KeySource {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse_in(text, Path::new(""))
    }
}

impl TryFrom<String> for KeySource {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<KeySource> for String {
    fn from(source: KeySource) -> Self {
        source.to_string()
    }
}

impl fmt::Display for KeySource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => f.write_str("none"),
            Self::File(path) => path.display().fmt(f),
            Self::Kms(key) => write!(f, "kms:{key}"),
        }
    }
}
