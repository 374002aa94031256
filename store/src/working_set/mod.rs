//! The pages that a snapshot's clones touch first, stored again in that order.
//!
//! Deduplication scatters them over many chunks. This copy is read in a few large requests, and
//! without the page maps. It is no part of the snapshot's id, and can be replaced or lost.

mod read;
mod write;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use self::read::Piece;
use crate::chunk::Chunk;
use crate::error::{Flaw, optional};
use crate::id::PackId;
use crate::locations::PackUse;
use crate::manifest::to_bytes;
use crate::map::CHUNK_PAGES;
use crate::pack::Location;
use crate::{ChunkId, ContentHash, PageNo, Result, SnapshotId, Store, key};

const MAGIC: &[u8; 8] = b"mvmwset1";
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
}

pub struct WorkingSet {
    pub trace: Trace,
    /// They hold the pages that are not zero. All but the last are full.
    chunks: Vec<(Location, ChunkId)>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    snapshot: SnapshotId,
    /// A pack, an offset and a length for each chunk, outside the body so that a collector needs
    /// no key.
    locations: Vec<(PackId, u32, u32)>,
    body: Body,
}

/// The tag leaves room for a body that is sealed with a key.
#[derive(Serialize, Deserialize)]
enum Body {
    Plain { trace: Trace, chunks: Vec<ChunkId> },
}

impl Store {
    /// Reads the index alone, in one request.
    pub async fn working_set(&self, snapshot: SnapshotId) -> Result<Option<WorkingSet>> {
        let key = key::working_set(snapshot);
        let bytes = optional(self.read_whole(&key, MAX_INDEX).await)?;
        bytes
            .map(|bytes| WorkingSet::decode(&bytes, snapshot).map_err(self.blame(&key)))
            .transpose()
    }
}

impl WorkingSet {
    pub fn stored_bytes(&self) -> u64 {
        self.chunks.iter().map(|(at, _)| u64::from(at.len)).sum()
    }

    pub(crate) fn pack_use(&self) -> PackUse {
        let mut used = PackUse::default();
        used.add(self.chunks.iter().map(|&(at, _)| at));
        used
    }

    fn encode(self, snapshot: SnapshotId) -> Bytes {
        let (locations, chunks) =
            self.chunks.iter().map(|&(at, id)| ((at.pack, at.offset, at.len), id)).unzip();
        let stored =
            Stored { snapshot, locations, body: Body::Plain { trace: self.trace, chunks } };
        let mut bytes = [&MAGIC[..], &to_bytes(&stored)].concat();
        bytes.extend(blake3::hash(&bytes).as_bytes());
        bytes.into()
    }

    fn decode(bytes: &[u8], snapshot: SnapshotId) -> Result<Self, Flaw> {
        let stored = bytes
            .split_last_chunk::<32>()
            .filter(|(body, hash)| blake3::hash(body) == **hash)
            .and_then(|(body, _)| body.strip_prefix(MAGIC))
            .ok_or_else(|| Flaw::new("it does not match its checksum"))?;
        let Stored { snapshot: own, locations, body: Body::Plain { trace, chunks } } =
            postcard::from_bytes(stored)?;
        Flaw::unless(own == snapshot, "it belongs to another snapshot")?;
        let pages = trace.touches.iter().filter(|touch| !touch.is_zero).count();
        let is_sound = trace.touches.len() <= Trace::MAX_PAGES
            && [chunks.len(), locations.len()] == [pages.div_ceil(CHUNK_PAGES); 2]
            && locations.iter().all(|at| (1..=Chunk::MAX_STORED).contains(&(at.2 as usize)));
        Flaw::unless(is_sound, "it is malformed")?;
        let locations =
            locations.into_iter().map(|(pack, offset, len)| Location { pack, offset, len });
        Ok(Self { trace, chunks: locations.zip(chunks).collect() })
    }
}
