//! The pages that a snapshot's clones touch first, stored again in that order.
//!
//! Deduplication scatters them over many chunks. This copy is read in a few large requests, and
//! without the page maps. It is no part of the snapshot's id, and can be replaced or lost.

mod key;
mod read;
mod write;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

pub use self::key::SetKey;
pub use self::read::Piece;
use crate::chunk::{Chunk, ChunkRef};
use crate::error::{Flaw, optional};
use crate::frame::{self, to_bytes};
use crate::id::{PackId, SetId};
use crate::locations::PackUse;
use crate::map::CHUNK_PAGES;
use crate::pack::Location;
use crate::{ContentHash, PageNo, Result, Store};

pub(crate) const MAGIC: &[u8; 8] = b"mvmwset1";
const MAX_INDEX: u64 = 4 << 20;

/// One page, at its first touch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Touch {
    /// An index into [`Trace::maps`].
    pub map: u8,
    pub page: PageNo,
    pub is_written: bool,
    /// It is zero in the snapshot, so it takes no room in a chunk.
    pub is_zero: bool,
}

/// The pages that a clone touched, in order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trace {
    /// The content of each map. Pages only ever go to a map that has the same.
    pub maps: Vec<ContentHash>,
    pub touches: Vec<Touch>,
}

impl Trace {
    /// 512 MiB.
    pub const MAX_PAGES: usize = 1 << 17;

    /// For a host that keeps one that it has learned. It is sealed if its snapshot is.
    pub fn encode(&self, key: SetKey) -> Vec<u8> {
        key.seal(b"trace", to_bytes(self))
    }

    pub fn decode(bytes: &[u8], key: SetKey) -> Option<Self> {
        postcard::from_bytes(&key.open(b"trace", bytes).ok()?).ok()
    }
}

pub struct WorkingSet {
    pub trace: Trace,
    /// They hold the pages that are not zero. All but the last are full.
    chunks: Vec<(Location, ChunkRef)>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    id: SetId,
    /// A pack, an offset and a length for each chunk, outside the body so that a collector needs
    /// no key.
    locations: Vec<(PackId, u32, u32)>,
    /// The trace and the chunks, sealed if the snapshot is.
    body: ByteBuf,
}

impl Stored {
    fn decode(bytes: &[u8], id: SetId) -> Result<(Vec<Location>, ByteBuf), Flaw> {
        let Self { id: own, locations, body } = postcard::from_bytes(frame::unwrap(MAGIC, bytes)?)?;
        Flaw::unless(own == id, "it belongs to another snapshot")?;
        let is_sound =
            locations.iter().all(|at| (1..=Chunk::MAX_STORED).contains(&(at.2 as usize)));
        Flaw::unless(is_sound, "it is malformed")?;
        Ok((
            locations
                .into_iter()
                .map(|(pack, offset, len)| Location { pack, offset, len })
                .collect(),
            body,
        ))
    }
}

impl Store {
    /// Reads the index alone, in one request.
    pub async fn working_set(&self, key: SetKey) -> Result<Option<WorkingSet>> {
        let object = crate::key::working_set(key.id);
        let parse = |bytes: &Bytes| WorkingSet::decode(bytes, key).map_err(self.blame(&object));
        optional(self.read_parsed(&object, MAX_INDEX, parse).await)
    }

    /// Needs no key. A snapshot without a working set uses none.
    pub(crate) async fn working_set_packs(&self, id: SetId) -> Result<PackUse> {
        let (object, mut used) = (crate::key::working_set(id), PackUse::default());
        let parse = |bytes: &Bytes| Stored::decode(bytes, id).map_err(self.blame(&object));
        let stored = optional(self.read_parsed(&object, MAX_INDEX, parse).await)?;
        used.add(stored.into_iter().flat_map(|(locations, _)| locations));
        Ok(used)
    }
}

impl WorkingSet {
    pub fn stored_bytes(&self) -> u64 {
        self.chunks.iter().map(|(at, _)| u64::from(at.len)).sum()
    }

    fn encode(self, key: SetKey) -> Bytes {
        let (locations, chunks): (_, Vec<_>) =
            self.chunks.iter().map(|&(at, chunk)| ((at.pack, at.offset, at.len), chunk)).unzip();
        let body = key.seal(MAGIC, to_bytes(&(self.trace, chunks))).into();
        frame::wrap(MAGIC, &to_bytes(&Stored { id: key.id, locations, body }))
    }

    pub(crate) fn decode(bytes: &[u8], key: SetKey) -> Result<Self, Flaw> {
        let (locations, body) = Stored::decode(bytes, key.id)?;
        let (trace, chunks): (Trace, Vec<ChunkRef>) =
            postcard::from_bytes(&key.open(MAGIC, &body)?)?;
        let pages = trace.touches.iter().filter(|touch| !touch.is_zero).count();
        let is_sound = trace.touches.len() <= Trace::MAX_PAGES
            && [chunks.len(), locations.len()] == [pages.div_ceil(CHUNK_PAGES); 2];
        Flaw::unless(is_sound, "it is malformed")?;
        Ok(Self { trace, chunks: locations.into_iter().zip(chunks).collect() })
    }
}
