//! Derives the object id and the encryption key of a snapshot's working set.

use crate::crypto::Secret;
use crate::error::Flaw;
use crate::frame::to_bytes;
use crate::id::{SetId, TableId};
use crate::{ContentHash, Header, Manifest, MapRoot, SnapshotId};

/// What is needed to find and decrypt one snapshot's working set.
///
/// For an encrypted snapshot, the secret is derived from the keys in its maps' roots, and the id
/// from their location tables. So both stay the same under every name of the snapshot, and through
/// a change of the tenant's key. A copy that is encrypted afresh, or not at all, has a different
/// secret and id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SetKey {
    pub snapshot: SnapshotId,
    pub(crate) id: SetId,
    pub(super) secret: Option<Secret>,
}

impl Manifest {
    pub fn set_key(&self) -> SetKey {
        SetKey::new(self.id(), self.maps.values())
    }
}

impl Header {
    pub(crate) fn set_id(&self) -> SetId {
        let encrypted = self.maps.values().filter(|_| self.envelope.is_some());
        SetId::new(self.id, encrypted.map(|map| map.table).collect())
    }
}

impl SetId {
    /// Derives the id from the location tables of the snapshot's encrypted maps.
    fn new(snapshot: SnapshotId, mut tables: Vec<TableId>) -> Self {
        if tables.is_empty() {
            return Self(*snapshot.as_bytes());
        }
        tables.sort_unstable();
        let input: Vec<u8> =
            snapshot.as_bytes().iter().copied().chain(tables.iter().flat_map(|it| it.0)).collect();
        Self(blake3::derive_key("mvm 1 working set id", &input))
    }
}

impl SetKey {
    /// Derives the key from all of the snapshot's maps, in any order.
    pub fn new<'a>(snapshot: SnapshotId, maps: impl IntoIterator<Item = &'a MapRoot>) -> Self {
        let encrypted = maps.into_iter().filter(|map| map.is_encrypted);
        let (tables, mut roots): (Vec<TableId>, Vec<[u8; 32]>) =
            encrypted.map(|map| (map.table, ContentHash::of(&to_bytes(&map.tree)).0)).unzip();
        roots.sort_unstable();
        let derive = || {
            Secret::derive(
                "mvm 1 working set",
                &[snapshot.as_bytes(), roots.as_flattened()].concat(),
            )
        };
        Self {
            snapshot,
            id: SetId::new(snapshot, tables),
            secret: (!roots.is_empty()).then(derive),
        }
    }

    /// Encrypts `plain`, if the snapshot is encrypted.
    pub(super) fn seal(&self, context: &[u8], plain: Vec<u8>) -> Vec<u8> {
        match self.secret {
            Some(secret) => secret.seal(context, plain),
            None => plain,
        }
    }

    pub(super) fn open(&self, context: &[u8], bytes: &[u8]) -> Result<Vec<u8>, Flaw> {
        let opened = self.secret.map_or_else(|| Some(bytes.to_vec()), |it| it.open(context, bytes));
        opened.ok_or_else(|| Flaw::new("it fails authentication"))
    }
}
