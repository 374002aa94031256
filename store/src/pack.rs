//! The pack format: chunks end to end, then an index of them, then a trailer. The trailer has the
//! index's hash and the index has each chunk's hash, so every byte is covered.
//!
//! Readers go straight to a chunk's range, and skip the index. With the index, a pack can be
//! checked, and its chunks moved, without any page map.

use std::ops::Range;

use bytes::Bytes;

use crate::ChunkId;
use crate::chunk::Chunk;
use crate::error::Flaw;
use crate::id::PackId;

/// A pack is closed once it has reached this size.
const TARGET_SIZE: usize = 8 << 20;
/// The size of a pack that was one byte short of full before it took the largest chunk.
pub(crate) const CAPACITY: usize = TARGET_SIZE + Chunk::MAX_STORED + ENTRY_LEN + TRAILER_LEN;
pub(crate) const MAX_SIZE: u64 = 16 << 20;

const MAGIC: &[u8; 8] = b"mvmpack1";
/// The size of an index entry: a chunk's id and its length.
pub(crate) const ENTRY_LEN: usize = 32 + 4;
/// The size of the trailer: the number of index entries, the index's hash, and the magic word.
pub(crate) const TRAILER_LEN: usize = 4 + 32 + MAGIC.len();

/// Where a chunk lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Location {
    pub pack: PackId,
    pub offset: u32,
    pub len: u32,
}

impl Location {
    pub fn range(self) -> Range<u64> {
        u64::from(self.offset)..u64::from(self.offset) + u64::from(self.len)
    }
}

/// Builds one pack in memory.
pub(crate) struct PackBuilder {
    id: PackId,
    data: Vec<u8>,
    index: Vec<u8>,
}

impl PackBuilder {
    /// Starts a pack in `data`, which must be empty.
    pub fn new(id: PackId, data: Vec<u8>) -> Self {
        Self { id, data, index: Vec::new() }
    }

    pub fn id(&self) -> PackId {
        self.id
    }

    pub fn is_empty(&self) -> bool {
        self.data.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.data.len() + self.index.len() >= TARGET_SIZE
    }

    pub fn push(&mut self, chunk: &Chunk) -> Location {
        let (offset, len) = (small(self.data.len()), small(chunk.stored().len()));
        self.data.extend_from_slice(chunk.stored());
        self.index.extend(chunk.id().0);
        self.index.extend(len.to_le_bytes());
        Location { pack: self.id, offset, len }
    }

    pub fn finish(mut self) -> (PackId, Vec<u8>) {
        self.data.extend(&self.index);
        self.data.extend(small(self.index.len() / ENTRY_LEN).to_le_bytes());
        self.data.extend(blake3::hash(&self.index).as_bytes());
        self.data.extend(MAGIC);
        (self.id, self.data)
    }
}

fn small(size: usize) -> u32 {
    size.try_into().expect("a pack is closed long before 4 GiB")
}

/// Checks a whole pack, and returns its chunks.
pub(crate) fn parse(id: PackId, pack: &Bytes) -> Result<Vec<(Location, Chunk)>, Flaw> {
    let check = |(at, chunk): (Location, ChunkId)| {
        let stored = crate::read::slice(pack, &at.range()).expect("the index fits the data");
        Ok((at, Chunk::verify(chunk, stored)?))
    };
    index(id, 0, pack)?.into_iter().map(check).collect()
}

/// Parses a pack's index, and checks that its lengths add up. `tail` is the pack from the offset
/// `start` to its end.
pub(crate) fn index(
    pack: PackId,
    start: u64,
    tail: &[u8],
) -> Result<Vec<(Location, ChunkId)>, Flaw> {
    let (data, mut index) =
        split(tail).ok_or_else(|| Flaw::new("its index is cut off or wrong"))?;
    let (mut chunks, mut offset) = (Vec::new(), 0u32);
    while let Some((id, rest)) = index.split_first_chunk()
        && let Some((len, rest)) = rest.split_first_chunk()
    {
        let len = u32::from_le_bytes(*len);
        chunks.push((Location { pack, offset, len }, ChunkId(*id)));
        (offset, index) = (offset.saturating_add(len), rest);
    }
    let fits = u64::from(offset) == start + data.len() as u64;
    Flaw::unless(fits, "its index does not fit its data").map(|()| chunks)
}

/// Splits a pack into its data and its index, if the trailer is right.
fn split(pack: &[u8]) -> Option<(&[u8], &[u8])> {
    let (rest, hash) = pack.strip_suffix(MAGIC)?.split_last_chunk::<32>()?;
    let (rest, count) = rest.split_last_chunk()?;
    let index_len = u32::from_le_bytes(*count) as usize * ENTRY_LEN;
    let (data, index) = rest.split_at(rest.len().checked_sub(index_len)?);
    (blake3::hash(index) == *hash).then_some((data, index))
}
