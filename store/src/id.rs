//! One type for each kind of identifier, so that none can stand in for another.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// Defines an id that is hex in text formats and bare bytes in binary ones.
macro_rules! id {
    ($(#[$doc:meta])* $visibility:vis $name:ident, $len:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        $visibility struct $name(pub(crate) [u8; $len]);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&hex::encode(self.0))
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({self:.12})", stringify!($name))
            }
        }

        impl FromStr for $name {
            type Err = hex::FromHexError;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                hex::FromHex::from_hex(text).map(Self)
            }
        }

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                if serializer.is_human_readable() {
                    serializer.collect_str(self)
                } else {
                    self.0.serialize(serializer)
                }
            }
        }

        impl JsonSchema for $name {
            fn schema_name() -> Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!({"type": "string", "pattern": format!("^[0-9a-f]{{{}}}$", 2 * $len)})
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                if deserializer.is_human_readable() {
                    String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
                } else {
                    Deserialize::deserialize(deserializer).map(Self)
                }
            }
        }
    };
}

id!(
    /// The BLAKE3 of a chunk's stored bytes.
    pub ChunkId, 32
);
id!(
    /// The hash of a page, or of a range of pages, however they are stored.
    pub ContentHash, 32
);
id!(
    /// The hash of a snapshot's pages and payload, however they are stored.
    pub SnapshotId, 32
);
id!(
    /// Names a working set.
    pub(crate) SetId, 32
);
id!(
    /// Names a pack. A deleted pack's name never comes back.
    pub(crate) PackId, 16
);
id!(
    /// Names a location table. It is no hash, because the table may be rewritten in place.
    pub(crate) TableId, 16
);
id!(
    /// Names a lease. The ids of the packs and tables that its holder writes start with it.
    pub(crate) LeaseId, 8
);
id!(
    /// A store's public salt. Only maps that were written under the same one share pages.
    pub(crate) Salt, 16
);
id!(
    /// Tells key files apart, and says nothing else about them.
    pub(crate) KeyId, 8
);

impl LeaseId {
    pub fn new_object(self) -> [u8; 16] {
        let mut id = random();
        id[..8].copy_from_slice(&self.0);
        id
    }

    /// The lease that a pack or table was written under.
    pub fn of_object(key: &str) -> Option<Self> {
        key.rsplit('/').next()?.get(..16)?.parse().ok()
    }
}

impl ChunkId {
    pub(crate) fn of(stored: &[u8]) -> Self {
        Self(blake3::hash(stored).into())
    }
}

impl ContentHash {
    /// The hash of one page, or of any other run of plain bytes.
    pub fn of(bytes: &[u8]) -> Self {
        Self(blake3::hash(bytes).into())
    }
}

pub(crate) fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("getrandom cannot fail on the kernels that mvm supports");
    bytes
}
