//! The manifest, the one object that makes a snapshot exist. It has a head that anyone can read,
//! and a body with the payload and the maps' roots, which may be encrypted.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::chunk::{self, Coding};
use crate::crypto::{Envelope, Secret};
use crate::error::Flaw;
use crate::format_file::FORMAT_VERSION;
use crate::frame::{self, to_bytes};
use crate::id::{self, Salt, TableId};
use crate::map::Tree;
use crate::{
    ContentHash, Error, Labels, MapRoot, Name, Namespace, PAGE_SIZE, Result, SnapshotId, key,
};

pub(crate) const MAGIC: &[u8; 8] = b"mvmsnap\n";
pub(crate) const MAX_SIZE: u64 = 4 << 20;
const MAX_PAYLOAD: usize = 16 << 20;

/// The content of a snapshot or image.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Manifest {
    pub created: SystemTime,
    /// The snapshot that this one descends from. Reading this snapshot never needs the parent.
    pub parent: Option<SnapshotId>,
    pub labels: Labels,
    pub maps: BTreeMap<String, MapRoot>,
    /// The rest of the snapshot's content, such as device state. It is opaque to the store, and
    /// meant to be small.
    pub payload: Bytes,
}

/// What can be read of a manifest without a key. None of it is authenticated until the manifest is
/// opened.
#[derive(Clone, Debug)]
pub struct Header {
    pub name: Name,
    pub id: SnapshotId,
    pub created: SystemTime,
    pub parent: Option<SnapshotId>,
    pub labels: Labels,
    pub(crate) space: Namespace,
    pub(crate) maps: BTreeMap<String, MapSummary>,
    pub(crate) envelope: Option<Envelope>,
    head: Bytes,
    body: Bytes,
}

/// What a collector and a listing need to know of a map.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct MapSummary {
    pub pages: u32,
    pub table: TableId,
    pub salt: Salt,
}

/// The stored form of a manifest's public part.
#[derive(Serialize, Deserialize)]
struct Head {
    id: SnapshotId,
    /// Random bytes, by which a writer that reads a name back can tell whether the write was its
    /// own.
    writer: [u8; 16],
    created_ns: u64,
    parent: Option<SnapshotId>,
    labels: BTreeMap<String, String>,
    maps: BTreeMap<String, MapSummary>,
    envelope: Option<Envelope>,
}

/// The stored form of a manifest's private part.
#[derive(Serialize, Deserialize)]
struct Body {
    /// The maps' roots, in the order of `Head::maps`.
    trees: Vec<Tree>,
    payload: ByteBuf,
}

pub(crate) enum DecodeError {
    Newer(u32),
    Flawed(Flaw),
}

impl<F: Into<Flaw>> From<F> for DecodeError {
    fn from(flaw: F) -> Self {
        Self::Flawed(flaw.into())
    }
}

impl Manifest {
    /// A new manifest that has only maps.
    pub fn of(maps: BTreeMap<String, MapRoot>) -> Self {
        let (created, labels) = (SystemTime::now(), Labels::default());
        Self { created, parent: None, labels, maps, payload: Bytes::new() }
    }

    /// The snapshot's id, a hash of its pages and its payload. Labels, times, keys and the layout
    /// in packs do not affect it.
    pub fn id(&self) -> SnapshotId {
        let mut hasher = blake3::Hasher::new_derive_key("mvm 1 snapshot");
        hasher.update(&ContentHash::of(&self.payload).0);
        for (name, map) in &self.maps {
            hasher.update(&ContentHash::of(name.as_bytes()).0).update(&map.content().0);
        }
        SnapshotId::from(*hasher.finalize().as_bytes())
    }

    /// Encodes the manifest. With a data key, the body is encrypted, and decrypts only if the
    /// manifest is stored under the object key `key`.
    pub(crate) fn encode(
        &self,
        key: &str,
        coding: Coding,
        data_key: Option<&(Secret, Envelope)>,
    ) -> Result<Bytes> {
        if self.maps.values().any(|map| map.is_encrypted != data_key.is_some()) {
            return Err(Error::Invalid("a manifest and its maps are encrypted alike".to_owned()));
        }
        let since_epoch = self.created.duration_since(UNIX_EPOCH).unwrap_or_default();
        let summary =
            |map: &MapRoot| MapSummary { pages: map.pages(), table: map.table, salt: map.salt };
        let head = Head {
            id: self.id(),
            writer: id::random(),
            created_ns: since_epoch.as_nanos().try_into().unwrap_or(u64::MAX),
            parent: self.parent,
            labels: self.labels.to_stored(),
            maps: self.maps.iter().map(|(name, map)| (name.clone(), summary(map))).collect(),
            envelope: data_key.map(|(_, envelope)| envelope.clone()),
        };
        let head = [&FORMAT_VERSION.to_le_bytes()[..], &to_bytes(&head)].concat();
        let trees = self.maps.values().map(|map| map.tree.clone()).collect();
        let mut body = to_bytes(&Body { trees, payload: coding.pack(&self.payload).into() });
        if let Some((secret, _)) = data_key {
            body = secret.seal(&context(&head, key), body);
        }
        let bytes = frame::wrap(MAGIC, &[head, body].concat());
        if bytes.len() as u64 > MAX_SIZE || self.payload.len() > MAX_PAYLOAD {
            let limit = MAX_SIZE >> 20;
            return Err(Error::Invalid(format!("the manifest is past the limit of {limit} MiB")));
        }
        Ok(bytes)
    }
}

impl Header {
    /// The id or the ARN of the key that the manifest is encrypted with.
    pub fn key_name(&self) -> Option<String> {
        self.envelope.as_ref().map(Envelope::key_name)
    }

    /// The size in bytes of the map called `name`.
    pub fn map_bytes(&self, name: &str) -> Option<u64> {
        self.maps.get(name).map(|map| map.bytes())
    }

    pub(crate) fn key(&self) -> String {
        key::manifest(self.space, &self.name)
    }

    /// Whether both headers come from the same write of a manifest.
    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        self.head == other.head
    }

    /// The exact bytes that the header was read from.
    pub(crate) fn encode(&self) -> Bytes {
        frame::wrap(MAGIC, &[&self.head[..], &self.body].concat())
    }

    pub(crate) fn decode(space: Namespace, name: Name, bytes: &Bytes) -> Result<Self, DecodeError> {
        let content = frame::unwrap(MAGIC, bytes)?;
        let (version, rest) = content.split_first_chunk().ok_or(Flaw::new("it is empty"))?;
        if u32::from_le_bytes(*version) > FORMAT_VERSION {
            return Err(DecodeError::Newer(u32::from_le_bytes(*version)));
        }
        let (Head { id, created_ns, parent, labels, maps, envelope, .. }, body) =
            postcard::take_from_bytes(rest)?;
        let labels = Labels::from_stored(labels).map_err(|it| Flaw::new(it.to_string()))?;
        let created = UNIX_EPOCH + Duration::from_nanos(created_ns);
        let [head, body] =
            [&content[..content.len() - body.len()], body].map(|it| bytes.slice_ref(it));
        Ok(Self { name, id, created, parent, labels, space, maps, envelope, head, body })
    }

    /// Decrypts the body and checks it against the id. `data_key` is the unwrapped key of the
    /// envelope, if there is one.
    pub(crate) fn open(&self, data_key: Option<Secret>) -> Result<Manifest, Flaw> {
        let unseal = |key: Secret| key.open(&context(&self.head, &self.key()), &self.body);
        let opened = data_key.map(|key| unseal(key).ok_or_else(tampered)).transpose()?;
        let Body { trees, payload } =
            postcard::from_bytes(opened.as_deref().unwrap_or(&self.body))?;
        let is_sound = trees.len() == self.maps.len() && trees.iter().all(Tree::is_well_formed);
        Flaw::unless(is_sound, "the root of a page map is malformed")?;
        let root = |((name, &MapSummary { table, salt, .. }), tree): ((&String, _), Tree)| {
            (name.clone(), MapRoot { tree, table, salt, is_encrypted: data_key.is_some() })
        };
        let manifest = Manifest {
            created: self.created,
            parent: self.parent,
            labels: self.labels.clone(),
            maps: self.maps.iter().zip(trees).map(root).collect(),
            payload: chunk::decompress(&payload.into_vec().into(), MAX_PAYLOAD)?,
        };
        Flaw::unless(manifest.id() == self.id, "its content does not match its id")?;
        Ok(manifest)
    }
}

impl MapSummary {
    pub fn bytes(self) -> u64 {
        u64::from(self.pages) * PAGE_SIZE as u64
    }
}

pub(crate) fn tampered() -> Flaw {
    Flaw::new("it fails authentication, so it was changed or renamed by someone without its key")
}

/// The associated data that a body's encryption authenticates: the head, and the manifest's object
/// key.
fn context(head: &[u8], key: &str) -> Vec<u8> {
    [head, key.as_bytes()].concat()
}
