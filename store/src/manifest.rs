//! The one object that makes a snapshot exist: its description, payload and map roots.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::error::Flaw;
use crate::id::{self, TableId};
use crate::map::Tree;
use crate::store::FORMAT_VERSION;
use crate::{ContentHash, Error, MapRoot, Result, SnapshotId, chunk};

const MAGIC: &[u8; 8] = b"mvmsnap\n";
pub(crate) const MAX_SIZE: u64 = 4 << 20;
const MAX_PAYLOAD: usize = 16 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Manifest {
    pub created: SystemTime,
    /// The snapshot that this one descends from. Reading this one never needs it.
    pub parent: Option<SnapshotId>,
    pub labels: Labels,
    pub maps: BTreeMap<String, MapRoot>,
    /// Whatever else belongs to the snapshot's content. It is meant to be small.
    pub payload: Bytes,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    id: SnapshotId,
    /// Tells a writer that reads a name back whether the write was its own.
    writer: [u8; 16],
    created_ns: u64,
    parent: Option<SnapshotId>,
    labels: Labels,
    /// One for each map, outside the body so that a collector needs no key.
    tables: Vec<TableId>,
    body: Body,
}

/// The tag leaves room for a body that is sealed with a key.
#[derive(Serialize, Deserialize)]
enum Body {
    Plain { maps: BTreeMap<String, Tree>, payload: ByteBuf },
}

pub(crate) enum DecodeError {
    Newer(u32),
    Flawed(Flaw),
}

impl Manifest {
    /// Hashes the pages and the payload. Labels, times and the layout in packs do not count.
    pub fn id(&self) -> SnapshotId {
        let mut hasher = blake3::Hasher::new_derive_key("mvm 1 snapshot");
        hasher.update(&ContentHash::of(&self.payload).0);
        for (name, map) in &self.maps {
            hasher.update(&ContentHash::of(name.as_bytes()).0).update(&map.content().0);
        }
        SnapshotId(hasher.finalize().into())
    }

    pub(crate) fn encode(&self) -> Result<Bytes> {
        let since_epoch = self.created.duration_since(UNIX_EPOCH).unwrap_or_default();
        let maps = self.maps.iter().map(|(name, map)| (name.clone(), map.tree.clone())).collect();
        let stored = to_bytes(&Stored {
            id: self.id(),
            writer: id::random(),
            created_ns: since_epoch.as_nanos().try_into().unwrap_or(u64::MAX),
            parent: self.parent,
            labels: self.labels.clone(),
            tables: self.maps.values().map(|map| map.table).collect(),
            body: Body::Plain { maps, payload: chunk::compress(&self.payload).into() },
        });
        let mut bytes = [MAGIC, &FORMAT_VERSION.to_le_bytes()[..], &stored].concat();
        bytes.extend(blake3::hash(&bytes).as_bytes());
        if bytes.len() as u64 > MAX_SIZE || self.payload.len() > MAX_PAYLOAD {
            let limit = MAX_SIZE >> 20;
            return Err(Error::Invalid(format!("the manifest is past the limit of {limit} MiB")));
        }
        Ok(bytes.into())
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self, DecodeError> {
        let (version, stored) = bytes
            .split_last_chunk::<32>()
            .filter(|(body, hash)| blake3::hash(body) == **hash)
            .and_then(|(body, _)| body.strip_prefix(MAGIC)?.split_first_chunk())
            .ok_or_else(|| DecodeError::Flawed(Flaw::new("it does not match its checksum")))?;
        match u32::from_le_bytes(*version) {
            version if version > FORMAT_VERSION => Err(DecodeError::Newer(version)),
            _ => Self::decode_stored(stored).map_err(DecodeError::Flawed),
        }
    }

    fn decode_stored(bytes: &[u8]) -> Result<Self, Flaw> {
        let stored: Stored = postcard::from_bytes(bytes)?;
        let Body::Plain { maps, payload } = stored.body;
        let sound = maps.len() == stored.tables.len() && maps.values().all(Tree::is_well_formed);
        Flaw::unless(sound, "the root of a page map is malformed")?;
        let maps = maps.into_iter().zip(stored.tables);
        let manifest = Self {
            created: UNIX_EPOCH + Duration::from_nanos(stored.created_ns),
            parent: stored.parent,
            labels: stored.labels,
            maps: maps.map(|((name, tree), table)| (name, MapRoot { tree, table })).collect(),
            payload: chunk::decompress(&payload.into_vec().into(), MAX_PAYLOAD)?,
        };
        Flaw::unless(manifest.id() == stored.id, "its content does not match its id")?;
        Ok(manifest)
    }
}

pub(crate) fn to_bytes(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("the stored types are plain data")
}

/// A user's notes on a snapshot, within limits.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "BTreeMap<String, String>")]
pub struct Labels(BTreeMap<String, String>);

impl Labels {
    const MAX_COUNT: usize = 64;
    const MAX_KEY: usize = 128;
    const MAX_VALUE: usize = 1024;

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }
}

impl TryFrom<BTreeMap<String, String>> for Labels {
    type Error = Error;

    fn try_from(labels: BTreeMap<String, String>) -> Result<Self> {
        let problem = if labels.len() > Self::MAX_COUNT {
            format!("a snapshot has at most {} labels", Self::MAX_COUNT)
        } else if labels.keys().any(|key| !(1..=Self::MAX_KEY).contains(&key.len())) {
            format!("a label's key has 1 to {} bytes", Self::MAX_KEY)
        } else if labels.values().any(|value| value.len() > Self::MAX_VALUE) {
            format!("a label's value has at most {} bytes", Self::MAX_VALUE)
        } else {
            return Ok(Self(labels));
        };
        Err(Error::Invalid(problem))
    }
}
