//! A page map's location table, which gives the pack, offset and length of each of the map's
//! chunks.
//!
//! The table mirrors the map's shape, with one part for each section. So it holds no chunk ids, and
//! can be read or rewritten without a key. It is not authenticated, since each chunk is checked
//! against its hash. Its checksums only serve to report damage against the right object.

use std::collections::{BTreeSet, HashMap};
use std::iter;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

use crate::chunk::Chunk;
use crate::error::Flaw;
use crate::id::{PackId, TableId};
use crate::pack::Location;
use crate::{Result, Store, key};

const MAGIC: &[u8; 8] = b"mvmlocs1";
const CHECKSUM_LEN: usize = 8;
const MAX_PART_LEN: u64 = 1 << 20;
/// How many bytes are read along with the header. They cover the parts for the first half GiB or so
/// of data.
const FIRST_READ: u64 = 64 << 10;
/// The largest table that is read. It is several times what a map of 1 TiB takes, unless each of
/// its pages lies in another chunk.
const MAX_SIZE: u64 = 1 << 30;

/// The part of a table for one section: the locations of the section's node, and of everything
/// below it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Part {
    pub section: Location,
    pub leaves: Vec<LeafLocations>,
}

/// The locations of a leaf's node and of its data chunks.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct LeafLocations {
    pub leaf: Location,
    /// In the order of the leaf's list of chunks.
    pub chunks: Vec<Location>,
}

/// An index into `StoredPart::packs`, an offset and a length.
type StoredLocation = (u32, u32, u32);

#[derive(Serialize, Deserialize)]
struct StoredPart {
    packs: Vec<PackId>,
    section: StoredLocation,
    leaves: Vec<(StoredLocation, Vec<StoredLocation>)>,
}

impl Part {
    pub fn locations(&self) -> impl Iterator<Item = Location> {
        let leaves = self.leaves.iter().flat_map(|at| iter::once(&at.leaf).chain(&at.chunks));
        iter::once(&self.section).chain(leaves).copied()
    }

    pub fn locations_mut(&mut self) -> impl Iterator<Item = &mut Location> {
        let leaves = self.leaves.iter_mut();
        let leaves = leaves.flat_map(|at| iter::once(&mut at.leaf).chain(&mut at.chunks));
        iter::once(&mut self.section).chain(leaves)
    }

    fn encode(&self) -> Vec<u8> {
        let packs: BTreeSet<PackId> = self.locations().map(|at| at.pack).collect();
        let numbers: HashMap<PackId, u32> = packs.iter().copied().zip(0..).collect();
        let store = |at: &Location| (numbers[&at.pack], at.offset, at.len);
        let leaves = self.leaves.iter();
        let mut bytes = crate::frame::to_bytes(&StoredPart {
            packs: packs.into_iter().collect(),
            section: store(&self.section),
            leaves: leaves
                .map(|at| (store(&at.leaf), at.chunks.iter().map(store).collect()))
                .collect(),
        });
        bytes.extend(&blake3::hash(&bytes).as_bytes()[..CHECKSUM_LEN]);
        bytes
    }

    fn decode(bytes: &[u8]) -> Result<Self, Flaw> {
        let (body, _) = bytes
            .split_last_chunk::<CHECKSUM_LEN>()
            .filter(|(body, sum)| blake3::hash(body).as_bytes().starts_with(*sum))
            .ok_or_else(|| Flaw::new("a part does not match its checksum"))?;
        let stored: StoredPart = postcard::from_bytes(body)?;
        let load = |&(pack, offset, len): &StoredLocation| {
            Flaw::unless((1..=Chunk::MAX_STORED).contains(&(len as usize)), "a length is wrong")?;
            let pack = stored.packs.get(pack as usize);
            Ok(Location {
                pack: *pack.ok_or_else(|| Flaw::new("a pack is unlisted"))?,
                offset,
                len,
            })
        };
        let leaves = stored.leaves.iter().map(|(leaf, chunks)| {
            let chunks = chunks.iter().map(load).collect::<Result<_, Flaw>>()?;
            Ok(LeafLocations { leaf: load(leaf)?, chunks })
        });
        Ok(Self { section: load(&stored.section)?, leaves: leaves.collect::<Result<_, Flaw>>()? })
    }
}

/// Encodes a table, one part at a time.
#[derive(Default)]
pub(crate) struct TableBuilder {
    ends: Vec<usize>,
    parts: Vec<u8>,
}

impl TableBuilder {
    pub fn push(&mut self, part: &Part) {
        self.parts.extend(part.encode());
        self.ends.push(self.parts.len());
    }

    /// Every location in the parts so far.
    pub fn locations(&self) -> impl Iterator<Item = Location> {
        let starts = iter::once(&0).chain(&self.ends);
        starts.zip(&self.ends).flat_map(|(&start, &end)| {
            let part = Part::decode(&self.parts[start..end]).expect("`push` encoded it");
            part.locations().collect::<Vec<_>>()
        })
    }

    pub fn finish(self) -> Bytes {
        let mut bytes = MAGIC.to_vec();
        bytes.extend((self.ends.len() as u64).to_le_bytes());
        bytes.extend(self.ends.iter().flat_map(|&end| (end as u64).to_le_bytes()));
        bytes.extend(self.parts);
        bytes.into()
    }
}

impl Store {
    /// Reads all of a table's parts. This needs no key to the map.
    pub(crate) async fn read_table(&self, id: TableId) -> Result<Vec<Part>> {
        let key = key::table(id);
        self.read_parsed(&key, MAX_SIZE, |bytes| decode(bytes).map_err(self.damage_in(&key))).await
    }
}

pub(crate) fn encode(parts: &[Part]) -> Bytes {
    let mut table = TableBuilder::default();
    parts.iter().for_each(|part| table.push(part));
    table.finish()
}

pub(crate) fn decode(table: &[u8]) -> Result<Vec<Part>, Flaw> {
    let split = || {
        let (count, rest) = table.strip_prefix(MAGIC)?.split_first_chunk()?;
        let count = usize::try_from(u64::from_le_bytes(*count)).ok()?;
        let (ends, data) = rest.split_at_checked(count.checked_mul(8)?)?;
        let (mut parts, mut start) = (Vec::new(), 0);
        for end in ends.as_chunks().0 {
            let end = usize::try_from(u64::from_le_bytes(*end)).ok()?;
            parts.push(data.get(start..end)?);
            start = end;
        }
        (start == data.len()).then_some(parts)
    };
    split().ok_or_else(|| Flaw::new("its header is wrong"))?.into_iter().map(Part::decode).collect()
}

/// A table that is loaded one part at a time, and caches what it has read. To see a table that was
/// rewritten since, make a new `Table`.
pub(crate) struct Table {
    key: String,
    first_bytes: OnceCell<Bytes>,
    parts: Vec<OnceCell<Arc<Part>>>,
}

impl Table {
    pub fn new(id: TableId, parts: usize) -> Self {
        let parts = iter::repeat_with(OnceCell::new).take(parts).collect();
        Self { key: key::table(id), first_bytes: OnceCell::new(), parts }
    }

    pub async fn part(&self, store: &Store, index: usize) -> Result<Arc<Part>> {
        let load = async || {
            let first_read =
                async || store.read(&self.key, 0..self.header_len() + FIRST_READ).await;
            let first = self.first_bytes.get_or_try_init(first_read).await?;
            let range = self.range(first, index).ok_or_else(|| Flaw::new("its header is wrong"));
            let range = range.map_err(store.damage_in(&self.key))?;
            let bytes = match crate::read::slice(first, &range) {
                Some(bytes) => bytes,
                None => store.read(&self.key, range).await?,
            };
            Part::decode(&bytes).map(Arc::new).map_err(store.damage_in(&self.key))
        };
        self.parts[index].get_or_try_init(load).await.cloned()
    }

    fn header_len(&self) -> u64 {
        (MAGIC.len() + 8 + 8 * self.parts.len()) as u64
    }

    /// The byte range of a part within the table, or `None` if the header is wrong.
    fn range(&self, header: &[u8], index: usize) -> Option<Range<u64>> {
        let (words, _) = header.strip_prefix(MAGIC)?.as_chunks();
        let word = |n: usize| words.get(n).copied().map(u64::from_le_bytes);
        let (start, end) = (if index == 0 { 0 } else { word(index)? }, word(index + 1)?);
        let sound = word(0)? == self.parts.len() as u64 && end.checked_sub(start)? <= MAX_PART_LEN;
        sound.then_some(start.checked_add(self.header_len())?..end.checked_add(self.header_len())?)
    }
}

/// The packs that some locations lie in, each with the length that it must have to hold them.
#[derive(Default, PartialEq)]
pub(crate) struct PackUse(pub HashMap<PackId, u64>);

impl PackUse {
    pub fn of(parts: &[Part]) -> Self {
        let mut used = Self::default();
        used.add(parts.iter().flat_map(Part::locations));
        used
    }

    pub fn keys(&self) -> impl Iterator<Item = String> {
        self.0.keys().copied().map(key::pack)
    }
    pub fn add(&mut self, locations: impl Iterator<Item = Location>) {
        for location in locations {
            let end = self.0.entry(location.pack).or_default();
            *end = location.range().end.max(*end);
        }
    }
}
