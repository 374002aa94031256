use std::time::Duration;

use futures::future::join_all;

use super::*;
use crate::cache::DiskCache;
use crate::chunk::{Chunk, Coding};
use crate::store::ReadMode;

fn chunks(seeds: Range<u32>) -> Vec<Chunk> {
    seeds.map(|seed| Coding::PLAIN.encode(&page(2 * seed + 1).repeat(4)[..4000]).1).collect()
}

async fn hits(cache: &DiskCache, chunks: &[Chunk]) -> usize {
    cache.get(chunks.iter().map(Chunk::id).collect()).await.len()
}

fn size(folder: &std::path::Path) -> u64 {
    let files =
        std::fs::read_dir(folder).unwrap().flatten().flat_map(|it| std::fs::read_dir(it.path()));
    files.flatten().map(|file| file.unwrap().metadata().unwrap().len().next_multiple_of(4096)).sum()
}

#[tokio::test]
async fn a_scan_of_ten_times_the_disk_cache_keeps_the_hot_set_and_the_limit() {
    let (folder, limit) = (tempfile::tempdir().unwrap(), 400 * 4096);
    // Two processes share the folder.
    let (caches, hot) = ([(); 2].map(|()| DiskCache::new(folder.path(), limit)), chunks(0..200));
    caches[0].put_now(hot.clone()).await.unwrap();
    assert_eq!(hits(&caches[0], &hot).await, 200);
    for (cache, scanned) in caches.iter().cycle().zip(chunks(1000..5000).chunks(16)) {
        assert_eq!(hits(cache, scanned).await, 0);
        cache.put_now(scanned.to_vec()).await.unwrap();
        assert!(size(folder.path()) <= limit);
    }
    assert_eq!(hits(&caches[1], &hot).await, 200);
}

#[tokio::test]
async fn a_new_hot_set_takes_the_place_of_one_that_fills_the_disk_cache() {
    let folder = tempfile::tempdir().unwrap();
    let cache = DiskCache::new(folder.path(), 400 * 4096);
    for set in [chunks(0..390), chunks(1000..1250)] {
        for part in set.chunks(10) {
            cache.put_now(part.to_vec()).await.unwrap();
            assert_eq!(hits(&cache, part).await, 10);
        }
        assert_eq!(hits(&cache, &set).await, set.len());
    }
}

/// Each read of a pack takes the next of `delays`, and 10 ms after those.
struct Slow(Arc<Memory>, Mutex<Vec<u64>>);

#[async_trait::async_trait]
impl Backend for Slow {
    fn identity(&self) -> String {
        self.0.identity()
    }

    async fn read(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        let delay = self.1.lock().pop().unwrap_or(10);
        tokio::time::sleep(Duration::from_millis(delay)).await;
        self.0.read(key, range).await
    }

    async fn write(&self, key: &str, bytes: Bytes) -> Result<()> {
        self.0.write(key, bytes).await
    }

    async fn create(&self, key: &str, bytes: Bytes) -> Result<bool> {
        self.0.create(key, bytes).await
    }

    async fn list(&self, folder: &str, prefix: &str) -> Result<Vec<Entry>> {
        self.0.list(folder, prefix).await
    }

    async fn rename(&self, from: &str, to: &str) -> Result<()> {
        self.0.rename(from, to).await
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.0.delete(key).await
    }
}

/// A leaf that is loaded, so that each of its chunks is one request away.
async fn slow_leaf(folder: &std::path::Path) -> (MapReader, Arc<Slow>) {
    let (store, memory) = new_store();
    let (snapshot, slow) = (
        save(&store, "s", 128, None, &noise(0..128)).await.unwrap().snapshot,
        Arc::new(Slow(memory, Mutex::default())),
    );
    let map = reader(&cached(slow.clone(), folder), &snapshot);
    map.leaf(LeafNo(0)).await.unwrap();
    (map, slow)
}

async fn read_page(map: MapReader, number: u32) {
    let read =
        map.leaf(LeafNo(0)).await.unwrap().unwrap().read(|page| page.0 == number).await.unwrap();
    assert!(read.contains(&(PageNo(number), page(2 * number + 1))));
}

#[tokio::test(start_paused = true)]
async fn misses_for_one_chunk_at_once_make_one_fetch() {
    let folder = tempfile::tempdir().unwrap();
    let (map, _) = slow_leaf(folder.path()).await;
    let (traffic, urgent) = (map.store().traffic(), map.through(map.store().urgent()));
    let before = traffic.requests();
    join_all((0..16).map(|number| read_page([&map, &urgent][number as usize % 2].clone(), number)))
        .await;
    assert_eq!(traffic.requests() - before, 1);
    let stats = map.store().shared_state.caches.stats();
    assert_eq!((stats.disk.hits, stats.disk.misses, stats.store.hits), (0, 3, 3));
}

#[tokio::test(start_paused = true)]
async fn a_slow_chunk_that_one_caller_wants_many_times_is_fetched_once() {
    let (folder, chunk, asked) = (tempfile::tempdir().unwrap(), chunks(0..1), Mutex::new(vec![]));
    let fetch = async |ids: Vec<ChunkId>| {
        asked.lock().extend(ids);
        tokio::time::sleep(Duration::from_secs(3600)).await;
        Ok(chunk.clone())
    };
    let (stores, id) = (Stores::new(folder.path().to_owned()), chunk[0].id());
    let found = stores.shared_state.caches.get(vec![id; 6], ReadMode::FillCaches, fetch).await;
    assert_eq!((found.unwrap().len(), asked.lock().clone()), (1, vec![id]));
}

#[tokio::test(start_paused = true)]
async fn a_fault_waits_neither_for_a_late_reply_nor_for_a_late_prefetch() {
    let folder = tempfile::tempdir().unwrap();
    let (map, slow) = slow_leaf(folder.path()).await;
    let (urgent, began) = (map.through(map.store().urgent()), tokio::time::Instant::now());
    *slow.1.lock() = vec![3_600_000; 3];
    tokio::spawn(read_page(map.clone(), 0));
    tokio::time::sleep(Duration::from_millis(1)).await;
    read_page(urgent, 1).await;
    // The clock is simulated, and the three late replies take an hour.
    assert!(began.elapsed() < Duration::from_secs(1));
    assert_eq!(map.store().shared_state.caches.stats().hedged_requests, 2);
}

#[tokio::test(start_paused = true)]
async fn a_prefetched_chunk_is_shared_at_once_and_reaches_the_disk_later() {
    let folder = tempfile::tempdir().unwrap();
    let (map, _) = slow_leaf(folder.path()).await;
    let store = map.store();
    store.flush_cache().await;
    let (size_before, requests) = (size(folder.path()), store.traffic().requests());
    read_page(map.through(store.prefetching()), 0).await;
    // The clock is simulated. It stands still while any write is under way.
    tokio::time::sleep(Duration::from_millis(100)).await;
    assert_eq!(size(folder.path()), size_before);
    read_page(map.clone(), 1).await;
    assert_eq!(store.traffic().requests() - requests, 1);
    store.flush_cache().await;
    assert!(size(folder.path()) > size_before);
}
