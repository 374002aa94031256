//! The format file, `mvm-store.json`, which marks a location as a store. It holds the format's
//! version, the store's salt, and whether the store takes only encrypted writes.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::error::{Flaw, optional};
use crate::id::{self, Salt};
use crate::{Error, Result, Store, key};

pub(crate) const FORMAT_VERSION: u32 = 1;
const MAX_SIZE: u64 = 1 << 20;

/// The content of the format file.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct FormatFile {
    format: u32,
    pub salt: Salt,
    /// Whether the store's first writer had a key. If so, a later writer without one has most
    /// likely forgotten it, and is refused.
    pub encrypted: bool,
    /// The store's id, which is its first salt. It is written only once the salt has been rotated.
    /// Hosts tell one store from another by it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    id: Option<Salt>,
}

/// The one field that every version of the format file has.
#[derive(Deserialize)]
struct Version {
    format: u32,
}

impl FormatFile {
    fn encode(&self) -> Bytes {
        format!("{}\n", serde_json::json!(self)).into()
    }
}

impl Store {
    /// Gives the store a new salt, and returns it. From now on, a new snapshot or image shares
    /// pages with no existing one, except those that its VM started from.
    pub async fn rotate_salt(&self) -> Result<String> {
        let empty = || Error::Invalid(format!("there is no store in {}", self.config().url));
        let old = self.format_file().await?.ok_or_else(empty)?;
        let file = FormatFile { salt: Salt(id::random()), id: old.id.or(Some(old.salt)), ..old };
        self.backend().write(key::FORMAT, file.encode()).await.map(|()| file.salt.to_string())
    }

    /// Reads the format file, or returns `None` if nothing was ever written to this store. A store
    /// of a later format is refused.
    pub(crate) async fn format_file(&self) -> Result<Option<FormatFile>> {
        let malformed =
            |cause: serde_json::Error| self.damage_in(key::FORMAT)(Flaw::new(cause.to_string()));
        let parse = |bytes: &Bytes| match serde_json::from_slice(bytes).map_err(malformed)? {
            Version { format: ..=FORMAT_VERSION } => {
                serde_json::from_slice(bytes).map_err(malformed)
            }
            Version { format: found } => {
                let object = format!("the store {}", self.config().url);
                Err(Error::NewerFormat { object, found, known: FORMAT_VERSION })
            }
        };
        optional(self.read_parsed(key::FORMAT, MAX_SIZE, parse).await)
    }

    /// Reads the format file for a writer, and creates the store if there is none. A writer without
    /// a key is refused by an encrypted store.
    pub(crate) async fn format_file_for_write(&self) -> Result<FormatFile> {
        let encrypted = self.config().key.is_some();
        let file = match self.format_file().await? {
            Some(file) => file,
            None => {
                let new = FormatFile {
                    format: FORMAT_VERSION,
                    salt: Salt(id::random()),
                    encrypted,
                    id: None,
                };
                match self.backend().create(key::FORMAT, new.encode()).await {
                    Ok(true) => new,
                    outcome => self.format_file().await?.map_or(outcome.map(|_| new), Ok)?,
                }
            }
        };
        if file.encrypted && !encrypted {
            return Err(Error::NeedsKey { what: format!("the store {}", self.config().url) });
        }
        Ok(file)
    }
}
