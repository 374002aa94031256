//! Tests of whole maps and snapshots, on a back end in memory that can fail on cue.

mod caches;
mod catalog;
mod claims;
mod collection;
mod dirs;
mod encryption;
mod golden;
mod images;
mod maps;
mod memory;
mod packs;
mod reuse;
mod s3;
mod simulation;
mod working_sets;

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use futures::stream;
use mvm_api::{Collected, Problem};
use parking_lot::Mutex;
use proptest::test_runner::{Config, RngSeed};

use self::memory::*;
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
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(future)
}

fn new_store() -> (Store, Arc<Memory>) {
    let memory = Arc::new(Memory::default());
    (handle(memory.clone(), KeySource::None), memory)
}

/// Another host's, with this key.
fn handle(backend: Arc<dyn Backend>, key: KeySource) -> Store {
    let config = StoreConfig::new("/memory".parse().unwrap(), AwsEnv::default(), key);
    Store::new(config, backend, Stores::new("/nonexistent".into()).shared_state)
}

/// One that takes the store for a remote one, and so has caches.
fn cached(backend: Arc<dyn Backend>, folder: &std::path::Path) -> Store {
    let config = StoreConfig::from("s3://memory".parse::<StoreUrl>().unwrap());
    Store::new(config, backend, Stores::new(folder.to_owned()).shared_state)
}

async fn collect(store: &Store, grace_seconds: u64) -> Collected {
    let how = Collection {
        grace: std::time::Duration::from_secs(grace_seconds),
        dry_run: false,
        clear_alarms: false,
    };
    store.collect(how, &Progress::default()).await.unwrap()
}

async fn is_whole(store: &Store, called: &str, pages: &Pages) -> bool {
    read_all(&reader(store, &store.find(&name(called)).await.unwrap())).await.unwrap()
        == expected(pages)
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
