//! Tests of whole maps and snapshots, on a back end in memory that can fail on cue.

mod catalog;
mod dirs;
mod images;
mod maps;
mod packs;
mod reuse;
mod s3;
mod working_sets;

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream;
use parking_lot::Mutex;
use proptest::test_runner::{Config, RngSeed};

use crate::backend::{Backend, Entry};
use crate::*;

/// The same cases on every run. `PROPTEST_RNG_SEED` and `PROPTEST_CASES` explore others.
fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(0x6d76_6d00),
        failure_persistence: None,
        ..Config::default()
    }
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(future)
}

#[derive(Default)]
struct Memory {
    objects: Mutex<BTreeMap<String, Bytes>>,
    fault: Mutex<Option<Fault>>,
}

/// Lets `after` more changes through.
#[derive(Clone, Copy)]
struct Fault {
    after: usize,
    kind: FaultKind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum FaultKind {
    /// The writer is dead: nothing more that it does has any effect.
    Crash,
    /// Writes fail, and deletes work.
    Full,
    /// One change takes effect, and is reported as failed.
    LostReply,
}

impl Memory {
    fn change<T>(
        &self,
        key: &str,
        is_delete: bool,
        change: impl FnOnce(&mut BTreeMap<String, Bytes>) -> T,
    ) -> Result<T> {
        let cause = io::ErrorKind::StorageFull.into();
        let failure = Error::Io { action: "write", object: key.to_owned(), cause };
        let mut fault = self.fault.lock();
        match &mut *fault {
            Some(Fault { after: after @ 1.., .. }) => *after -= 1,
            Some(Fault { kind: FaultKind::Full, .. }) if is_delete => {}
            Some(Fault { kind: FaultKind::LostReply, .. }) => {
                *fault = None;
                change(&mut self.objects.lock());
                return Err(failure);
            }
            Some(_) => return Err(failure),
            None => {}
        }
        Ok(change(&mut self.objects.lock()))
    }

    fn keys(&self, folder: &str) -> Vec<String> {
        self.objects.lock().keys().filter(|key| key.starts_with(folder)).cloned().collect()
    }

    fn flip(&self, key: &str, bit: usize) {
        let mut objects = self.objects.lock();
        let mut bytes = objects[key].to_vec();
        bytes[bit / 8] ^= 1 << (bit % 8);
        objects.insert(key.to_owned(), bytes.into());
    }
}

#[async_trait]
impl Backend for Memory {
    fn identity(&self) -> String {
        format!("{self:p}")
    }

    async fn read(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        let bytes = self.objects.lock().get(key).cloned();
        let bytes = bytes.ok_or_else(|| Error::Missing { object: format!("/memory/{key}") })?;
        let clip = |offset| usize::try_from(offset).unwrap().min(bytes.len());
        Ok(bytes.slice(clip(range.start)..clip(range.end)))
    }

    async fn write(&self, key: &str, bytes: Bytes) -> Result<()> {
        self.change(key, false, |objects| drop(objects.insert(key.to_owned(), bytes)))
    }

    async fn create(&self, key: &str, bytes: Bytes) -> Result<bool> {
        self.change(key, false, |objects| {
            *objects.entry(key.to_owned()).or_insert(bytes.clone()) == bytes
        })
    }

    async fn list(&self, folder: &str, prefix: &str) -> Result<Vec<Entry>> {
        let entry = |(key, bytes): (&String, &Bytes)| {
            let file = key.strip_prefix(folder)?.strip_prefix('/')?;
            file.starts_with(prefix)
                .then(|| Entry { file: file.to_owned(), size: bytes.len() as u64 })
        };
        Ok(self.objects.lock().iter().filter_map(entry).collect())
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.change(key, true, |objects| drop(objects.remove(key)))
    }
}

fn new_store() -> (Store, Arc<Memory>) {
    let memory = Arc::new(Memory::default());
    let config = StoreConfig::new("/memory".parse().unwrap(), AwsEnv::default());
    (Store::new(config, memory.clone(), None), memory)
}

/// Pages by number, each given as the seed of its content.
type Pages = BTreeMap<u32, u32>;

/// Seed 0 is the zero page. Odd seeds give noise, and even ones compress well.
fn page(seed: u32) -> Bytes {
    let mut bytes = vec![0; PAGE_SIZE];
    let len = if seed == 0 {
        0
    } else if seed % 2 == 1 {
        PAGE_SIZE
    } else {
        64
    };
    blake3::Hasher::new()
        .update(&seed.to_le_bytes())
        .finalize_xof()
        .fill(&mut bytes[PAGE_SIZE - len..]);
    bytes.into()
}

/// Pages that neither repeat nor compress.
fn noise(numbers: Range<u32>) -> Pages {
    numbers.map(|number| (number, 2 * number + 1)).collect()
}

fn name(text: &str) -> Name {
    text.parse().unwrap()
}

fn reader(store: &Store, snapshot: &Snapshot) -> MapReader {
    MapReader::new(store.clone(), snapshot.manifest.maps["map"].clone())
}

async fn publish(
    mut draft: Draft,
    size: u32,
    base: Option<&MapReader>,
    changes: &Pages,
) -> Result<Published> {
    let run =
        |(&number, &seed): (&u32, &u32)| Ok(PageRun { first: PageNo(number), data: page(seed) });
    let changes = stream::iter(changes.iter().map(run).collect::<Vec<_>>());
    let root = match draft.write_map(size, base, changes, &Progress::default()).await {
        Ok(root) => root,
        Err(error) => return Err(draft.discard(error).await),
    };
    let manifest = Manifest {
        created: SystemTime::now(),
        parent: None,
        labels: Labels::default(),
        maps: [("map".to_owned(), root)].into(),
        payload: Bytes::from_static(b"payload"),
    };
    draft.publish(manifest, None).await
}

async fn save(
    store: &Store,
    called: &str,
    size: u32,
    base: Option<&MapReader>,
    changes: &Pages,
) -> Result<Published> {
    publish(store.draft(name(called), IfTaken::Replace).await?, size, base, changes).await
}

/// Every page that is not zero.
async fn read_all(map: &MapReader) -> Result<BTreeMap<u32, Bytes>> {
    let mut pages = BTreeMap::new();
    for number in map.root().leaves() {
        let leaf = map.leaf(number).await?.unwrap();
        pages.extend(leaf.read(|_| true).await?.into_iter().map(|(page, bytes)| (page.0, bytes)));
    }
    Ok(pages)
}

fn expected(pages: &Pages) -> BTreeMap<u32, Bytes> {
    pages
        .iter()
        .filter(|&(_, &seed)| seed != 0)
        .map(|(&number, &seed)| (number, page(seed)))
        .collect()
}

async fn problems(store: &Store, depth: Depth) -> Vec<Problem> {
    store.verify(depth, &Progress::default()).await.unwrap().problems
}
