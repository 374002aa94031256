//! The parsers of all that is read from a store, for a fuzzer. None may panic, or allocate beyond
//! its limits. Each says whether it took the input.
//!
//! Checksums are put right first, since a fuzzer would never get past them.

use bytes::Bytes;

use crate::chunk::Chunk;
use crate::id::PackId;
use crate::lease::Record;
use crate::{ChunkId, Header, MapRoot, Namespace, SetKey, SnapshotId, WorkingSet, frame};
use crate::{locations, manifest, map, pack as packs, working_set};

/// Takes a pack as it is, and as a chunk.
pub fn pack(input: &[u8]) -> bool {
    let mut bytes = input.to_vec();
    if let Some(end) = input.len().checked_sub(packs::TRAILER_LEN)
        && let Some(&count) = input[end..].first_chunk()
        && let Some(start) = end.checked_sub(u32::from_le_bytes(count) as usize * packs::ENTRY_LEN)
    {
        bytes[end + 4..end + 36].copy_from_slice(blake3::hash(&input[start..end]).as_bytes());
    }
    let (id, bytes) = (PackId([0; 16]), Bytes::from(bytes));
    let as_chunk = Chunk::verify(ChunkId::of(&bytes), bytes.clone()).and_then(|it| it.decode(None));
    assert!(as_chunk.iter().all(|plain| plain.len() <= Chunk::MAX_PLAIN));
    let chunks = packs::parse(id, &bytes);
    chunks.iter().flatten().for_each(|(_, chunk)| drop(chunk.decode(None)));
    chunks.is_ok() | as_chunk.is_ok()
}

/// Takes a node's plain bytes, a location table, or one part of that without its checksum.
pub fn map(input: &[u8]) -> bool {
    let len = (input.len() as u64 + 8).to_le_bytes();
    let sum = blake3::hash(input);
    let table = [b"mvmlocs1", &1u64.to_le_bytes(), &len, input, &sum.as_bytes()[..8]].concat();
    let tables = [input, &table].map(|bytes| {
        let Ok(parts) = locations::decode(bytes) else { return false };
        assert_eq!(locations::decode(&locations::encode(&parts)), Ok(parts));
        true
    });
    map::check_node(input) | tables[0] | tables[1]
}

/// Takes what lies between the magic word and the checksum of a manifest, a working set or a lease.
pub fn manifest(input: &[u8]) -> bool {
    let name = "name".parse().expect("that is a name");
    let header = Header::decode(Namespace::Snapshots, name, &frame::wrap(manifest::MAGIC, input));
    let maps = header.ok().and_then(|header| header.open(None).ok()).map(|it| it.maps);
    // An id cannot be put right, so the roots are also tried by themselves.
    let root = postcard::from_bytes::<MapRoot>(input).ok().filter(|it| it.tree.is_well_formed());
    for root in maps.iter().flat_map(|maps| maps.values()).chain(&root) {
        assert!(root.holes().iter().all(|hole| hole.end.0 <= root.pages()));
    }
    let key =
        SetKey::new(SnapshotId::from(input.first_chunk::<32>().copied().unwrap_or_default()), []);
    let set = WorkingSet::decode(&frame::wrap(working_set::MAGIC, input), key);
    maps.is_some() | set.is_ok() | Record::decode(&frame::wrap(b"mvmleas1", input)).is_ok()
}
