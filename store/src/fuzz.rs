//! Entry points for a fuzzer into the parsers of everything that is read from a store. None may
//! panic, or allocate beyond its limits. Each returns whether it accepted the input.
//!
//! Checksums are corrected first, since a fuzzer would never get past them.

use bytes::Bytes;

use crate::chunk::Chunk;
use crate::id::PackId;
use crate::lease::LeaseRecord;
use crate::{ChunkId, Header, MapRoot, Namespace, SetKey, SnapshotId, WorkingSet, frame};
use crate::{locations, manifest, map, pack as packs, working_set};

/// Parses the input both as a pack and as a chunk.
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

/// Parses the input as a node's plain bytes, as a location table, and as one part of a table
/// without its checksum.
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

/// Parses the input as the content of the frame of a manifest, of a working set and of a lease.
pub fn manifest(input: &[u8]) -> bool {
    let name = "name".parse().expect("that is a name");
    let header = Header::decode(Namespace::Snapshots, name, &frame::wrap(manifest::MAGIC, input));
    let maps = header.ok().and_then(|header| header.open(None).ok()).map(|it| it.maps);
    // A manifest's id cannot be corrected here, so the input is also parsed as a map's root alone.
    let root = postcard::from_bytes::<MapRoot>(input).ok().filter(|it| it.tree.is_well_formed());
    for root in maps.iter().flat_map(|maps| maps.values()).chain(&root) {
        assert!(root.holes().iter().all(|hole| hole.end.0 <= root.pages()));
    }
    let key =
        SetKey::new(SnapshotId::from(input.first_chunk::<32>().copied().unwrap_or_default()), []);
    let set = WorkingSet::decode(&frame::wrap(working_set::MAGIC, input), key);
    maps.is_some() | set.is_ok() | LeaseRecord::decode(&frame::wrap(b"mvmleas1", input)).is_ok()
}
