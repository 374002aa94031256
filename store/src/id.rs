//! One type for each kind of identifier, so that none can stand in for another.

use mvm_api::hex_id;

hex_id!(
    /// The BLAKE3 of a chunk's stored bytes.
    pub ChunkId, 32
);
hex_id!(
    /// The hash of a page, or of a range of pages, however they are stored.
    pub ContentHash, 32
);
hex_id!(
    /// Names a working set.
    pub(crate) SetId, 32
);
hex_id!(
    /// Names a pack. A deleted pack's name never comes back.
    pub(crate) PackId, 16
);
hex_id!(
    /// Names a location table. It is no hash, because the table may be rewritten in place.
    pub(crate) TableId, 16
);
hex_id!(
    /// Names a lease. The ids of the packs and tables that are written under the lease start with
    /// this id.
    pub(crate) LeaseId, 8
);
hex_id!(
    /// A store's public salt. Only maps that were written under the same one share pages.
    pub(crate) Salt, 16
);
hex_id!(
    /// Tells key files apart, and says nothing else about them.
    pub(crate) KeyId, 8
);

impl LeaseId {
    /// A random id for a pack or table that is written under this lease.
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
