//! The object that marks a store: its format, its salt, and whether it takes only encrypted writes.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::error::{Flaw, optional};
use crate::id::{self, Salt};
use crate::{Error, Result, Store, key};

pub(crate) const FORMAT_VERSION: u32 = 1;
const MAX_SIZE: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Root {
    format: u32,
    pub salt: Salt,
    /// Its first writer had a key. So a later one that has none has most likely forgotten it.
    pub encrypted: bool,
    /// The first salt, once that has been rotated. Hosts tell one store from another by it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    id: Option<Salt>,
}

#[derive(Deserialize)]
struct Version {
    format: u32,
}

impl Root {
    fn encode(&self) -> Bytes {
        format!("{}\n", serde_json::json!(self)).into()
    }
}

impl Store {
    /// From now on, no new snapshot or image shares pages with those that exist, but for the ones
    /// that its VM started from. Returns the new salt.
    pub async fn rotate_salt(&self) -> Result<String> {
        let empty = || Error::Invalid(format!("there is no store in {}", self.config().url));
        let old = self.root().await?.ok_or_else(empty)?;
        let root = Root { salt: Salt(id::random()), id: old.id.or(Some(old.salt)), ..old };
        self.backend().write(key::FORMAT, root.encode()).await.map(|()| root.salt.to_string())
    }

    /// Refuses a store of a later format. Gives `None` if nothing was ever written to this one.
    pub(crate) async fn root(&self) -> Result<Option<Root>> {
        let blame =
            |cause: serde_json::Error| self.blame(key::FORMAT)(Flaw::new(cause.to_string()));
        let parse = |bytes: &Bytes| match serde_json::from_slice(bytes).map_err(blame)? {
            Version { format: ..=FORMAT_VERSION } => serde_json::from_slice(bytes).map_err(blame),
            Version { format: found } => {
                let object = format!("the store {}", self.config().url);
                Err(Error::NewerFormat { object, found, known: FORMAT_VERSION })
            }
        };
        optional(self.read_parsed(key::FORMAT, MAX_SIZE, parse).await)
    }

    /// Begins the store if need be.
    pub(crate) async fn root_to_write(&self) -> Result<Root> {
        let encrypted = self.config().key.is_some();
        let root = match self.root().await? {
            Some(root) => root,
            None => {
                let new =
                    Root { format: FORMAT_VERSION, salt: Salt(id::random()), encrypted, id: None };
                match self.backend().create(key::FORMAT, new.encode()).await {
                    Ok(true) => new,
                    outcome => self.root().await?.map_or(outcome.map(|_| new), Ok)?,
                }
            }
        };
        if root.encrypted && !encrypted {
            return Err(Error::NeedsKey { what: format!("the store {}", self.config().url) });
        }
        Ok(root)
    }
}
