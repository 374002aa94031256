use crate::crypto::Secret;
use crate::error::Flaw;
use crate::{Manifest, MapRoot, SnapshotId};

/// Finds and opens one snapshot's working set.
///
/// Its secret follows from the maps' content hashes, which only those who can open the manifest
/// know. So it holds under every name of the snapshot, and through a change of the tenant's key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SetKey {
    pub snapshot: SnapshotId,
    pub(super) secret: Option<Secret>,
}

impl Manifest {
    pub fn set_key(&self) -> SetKey {
        SetKey::new(self.id(), self.maps.values())
    }
}

impl SetKey {
    /// Takes all of the snapshot's maps, in any order.
    pub fn new<'a>(snapshot: SnapshotId, maps: impl IntoIterator<Item = &'a MapRoot>) -> Self {
        let encrypted = maps.into_iter().filter(|map| map.is_encrypted);
        let mut hashes: Vec<[u8; 32]> = encrypted.map(|map| map.content().0).collect();
        hashes.sort_unstable();
        let derive =
            || Secret::derive("mvm 1 working set", &[&snapshot.0, hashes.as_flattened()].concat());
        Self { snapshot, secret: (!hashes.is_empty()).then(derive) }
    }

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
