//! A snapshot's working set: the pages that its clones touch first, stored a second time in that
//! order.
//!
//! Deduplication scatters those pages over many chunks. This copy is read in a few large requests,
//! and without the page maps. It is no part of the snapshot's id, so it can be replaced or lost.

mod key;
mod read;
mod write;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

pub use self::key::SetKey;
pub use self::read::WorkingSetChunk;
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

/// A guest's first access to one page.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Touch {
    /// An index into [`Trace::maps`].
    pub map: u8,
    pub page: PageNo,
    /// Whether the guest wrote to the page.
    pub is_written: bool,
    /// Whether the page is zero in the snapshot, and so takes no room in a chunk.
    pub is_zero: bool,
}

/// The pages that a clone touched, in order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trace {
    /// The content hash of each map. Pages are only ever put into a map with that same hash.
    pub maps: Vec<ContentHash>,
    pub touches: Vec<Touch>,
}

impl Trace {
    /// The most pages in a trace: 512 MiB.
    pub const MAX_PAGES: usize = 1 << 17;

    /// Encodes a trace that a host has learned and keeps locally. It is encrypted if its snapshot
    /// is.
    pub fn encode(&self, key: SetKey) -> Vec<u8> {
        key.seal(b"trace", to_bytes(self))
    }

    pub fn decode(bytes: &[u8], key: SetKey) -> Option<Self> {
        postcard::from_bytes(&key.open(b"trace", bytes).ok()?).ok()
    }
}

/// The index of a stored working set: its trace, and where its pages are.
pub struct WorkingSet {
    pub trace: Trace,
    /// The chunks that hold the trace's pages that are not zero. All but the last are full.
    chunks: Vec<(Location, ChunkRef)>,
}

/// The stored form of the index.
#[derive(Serialize, Deserialize)]
struct Stored {
    id: SetId,
    /// A pack, an offset and a length for each chunk, outside the body so that a collector needs
    /// no key.
    locations: Vec<(PackId, u32, u32)>,
    /// The trace and the chunks' references, encrypted if the snapshot is.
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
    /// Reads the index of a snapshot's working set in one request, or returns `None` if there is
    /// none.
    pub async fn working_set(&self, key: SetKey) -> Result<Option<WorkingSet>> {
        let object = crate::key::working_set(key.id);
        let parse = |bytes: &Bytes| WorkingSet::decode(bytes, key).map_err(self.damage_in(&object));
        optional(self.read_parsed(&object, MAX_INDEX, parse).await)
    }

    /// The packs that a working set uses, which are none if it does not exist. This needs no key.
    pub(crate) async fn working_set_packs(&self, id: SetId) -> Result<PackUse> {
        let (object, mut used) = (crate::key::working_set(id), PackUse::default());
        let parse = |bytes: &Bytes| Stored::decode(bytes, id).map_err(self.damage_in(&object));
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
