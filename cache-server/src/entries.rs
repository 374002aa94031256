//! The entries, in foyer's hybrid cache.
//!
//! Memory is managed by S3-FIFO. Every entry is also written to flash, which is a log whose oldest block is
//! freed first. An entry that has had a hit is *protected*, and is written again when its block is freed.
//! A scan's entries are written once and never read, so a scan of any length displaces no protected entry.

use std::fs::{DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, UNIX_EPOCH};

use foyer::{BlockEngineConfig, Cache, CacheBuilder, DeviceBuilder, FifoConfig, FileDeviceBuilder};
use foyer::{HybridCache, HybridCacheBuilder, HybridCachePolicy, S3FifoConfig, Source, Statistics};
use foyer::{StorageFilter, StorageFilterCondition, StorageFilterResult};
use tokio::sync::Mutex;

use crate::{Error, Options};

const FILE: &str = "entries";
const BLOCK: usize = 4 << 20;
const MIN_MEMORY: u64 = 4 << 20;
const MIN_DISK: u64 = 16 * BLOCK as u64;
/// At most this share of the flash is protected, so that new entries get the chance of a hit too. It
/// also bounds the rewrites, to a little over two for each new entry.
const PROTECTED_PERCENT: usize = 70;
/// On flash, an entry has a header, and is padded to a multiple of this.
const ALIGNMENT: usize = 4096;
const HEADER: usize = 64;
/// Writers wait for the flash after so many bytes. foyer would drop what its queue cannot hold.
const MAX_UNWRITTEN: usize = BLOCK;

pub(crate) struct Entries {
    /// A value is followed by its expiry, in seconds since 1970.
    cache: HybridCache<Vec<u8>, Vec<u8>>,
    protected: Protected,
    unwritten_bytes: Mutex<usize>,
    memory_hits: AtomicU64,
    flash_hits: AtomicU64,
    misses: AtomicU64,
    /// Its lock keeps a second server out of the folder.
    _file: File,
}

/// The expiry and the size on flash of each protected entry, by its key's hash. The entry whose last hit
/// is oldest loses its protection first.
#[derive(Clone, Debug)]
struct Protected(Cache<u64, (u64, usize)>);

impl StorageFilterCondition for Protected {
    fn filter(&self, _: &Arc<Statistics>, hash: u64, _: usize) -> StorageFilterResult {
        match self.0.get(&hash).is_some_and(|entry| entry.0 > now()) {
            true => StorageFilterResult::Admit,
            false => StorageFilterResult::Reject,
        }
    }
}

impl Entries {
    /// Opens the folder, with the entries that an earlier server has left there.
    pub async fn open(options: &Options) -> Result<Self, Error> {
        if options.memory_bytes < MIN_MEMORY
            || options.disk_bytes < MIN_DISK.max(options.memory_bytes)
        {
            let [memory, disk] = [MIN_MEMORY, MIN_DISK].map(|bytes| bytes >> 20);
            return Err(Error::Invalid(format!(
                "it needs {memory} MiB of --memory, and a --disk of {disk} MiB that is no smaller than the memory"
            )));
        }
        Self::open_folder(options)
            .await
            .map_err(|cause| Error::Folder { folder: options.folder.clone(), cause })
    }

    async fn open_folder(options: &Options) -> io::Result<Self> {
        let [memory, disk] = [options.memory_bytes, options.disk_bytes]
            .map(|it| usize::try_from(it).unwrap_or(usize::MAX));
        DirBuilder::new().recursive(true).mode(0o700).create(&options.folder)?;
        let path = options.folder.join(FILE);
        let file = File::options().append(true).create(true).mode(0o600).open(&path)?;
        file.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => io::Error::other("another server has it"),
            TryLockError::Error(cause) => cause,
        })?;
        let protected = CacheBuilder::new(disk / 100 * PROTECTED_PERCENT)
            .with_eviction_config(FifoConfig::default())
            .with_weighter(|_, &(_, bytes): &(u64, usize)| bytes);
        let protected = Protected(protected.build());
        // Without direct I/O, the page cache would hold the hot entries a second time.
        let device = FileDeviceBuilder::new(path).with_capacity(disk).with_direct(true).build();
        let flash = BlockEngineConfig::new(device.map_err(io::Error::other)?)
            .with_block_size(BLOCK)
            .with_buffer_pool_size(8 * BLOCK)
            .with_clean_block_threshold(2)
            .with_reinsertion_filter(StorageFilter::new().with_condition(protected.clone()));
        let cache = HybridCacheBuilder::new()
            .with_policy(HybridCachePolicy::WriteOnInsertion)
            .memory(memory)
            .with_eviction_config(S3FifoConfig::default())
            .with_weighter(|key: &Vec<u8>, value: &Vec<u8>| key.len() + value.len() + 2 * HEADER)
            .storage()
            .with_engine_config(flash);
        let cache = cache.build().await.map_err(io::Error::other)?;
        let (unwritten_bytes, memory_hits, flash_hits, misses) = Default::default();
        Ok(Self { cache, protected, unwritten_bytes, memory_hits, flash_hits, misses, _file: file })
    }

    /// An entry that has expired, or that cannot be read, is a miss.
    pub async fn get(&self, key: &Vec<u8>) -> Option<Vec<u8>> {
        let entry = self.cache.get(key).await.ok().flatten();
        let found = entry.as_ref().and_then(|entry| {
            let (value, &expiry) = entry.value().split_last_chunk()?;
            Some((entry, value, u64::from_le_bytes(expiry))).filter(|&(.., expiry)| expiry > now())
        });
        let Some((entry, value, expiry)) = found else {
            self.misses.fetch_add(1, Relaxed);
            return None;
        };
        let hits =
            if entry.source() == Source::Disk { &self.flash_hits } else { &self.memory_hits };
        hits.fetch_add(1, Relaxed);
        let bytes = (HEADER + key.len() + value.len()).next_multiple_of(ALIGNMENT);
        self.protected.0.insert(entry.hash(), (expiry, bytes));
        Some(value.to_vec())
    }

    pub async fn set(&self, key: Vec<u8>, value: Vec<u8>, lifetime: Duration) {
        let mut unwritten = self.unwritten_bytes.lock().await;
        *unwritten += (HEADER + key.len() + value.len()).next_multiple_of(ALIGNMENT);
        self.cache.insert(key, [&value[..], &(now() + lifetime.as_secs()).to_le_bytes()].concat());
        if *unwritten >= MAX_UNWRITTEN {
            self.cache.storage().wait().await;
            *unwritten = 0;
        }
    }

    /// The figures of `INFO`, under Redis's names where it has them.
    pub fn counters(&self) -> [(&'static str, u64); 4] {
        let [memory, flash, misses] =
            [&self.memory_hits, &self.flash_hits, &self.misses].map(|it| it.load(Relaxed));
        let used = self.cache.memory().usage() as u64;
        [
            ("keyspace_hits", memory + flash),
            ("keyspace_misses", misses),
            ("flash_hits", flash),
            ("used_memory", used),
        ]
    }

    pub async fn close(&self) -> io::Result<()> {
        self.cache.close().await.map_err(io::Error::other)
    }
}

fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    const MEMORY: u64 = 8 << 20;
    /// The entries that have five times the memory's size.
    const WORKING_SET: Range<u32> = 0..2560;

    fn value(number: u32) -> Vec<u8> {
        number.to_le_bytes().repeat(4096)
    }

    /// Reads the entries as a host would, which writes each that it misses. Returns how many it missed.
    async fn pass(entries: &Entries, numbers: Range<u32>) -> usize {
        let mut misses = 0;
        for number in numbers {
            let key = number.to_string().into_bytes();
            match entries.get(&key).await {
                Some(found) => assert!(found == value(number)),
                None => {
                    misses += 1;
                    entries.set(key, value(number), Duration::from_secs(3600)).await;
                }
            }
        }
        misses
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn five_times_the_memory_outlasts_a_restart_and_a_scan_of_three_times_the_flash() {
        let folder = tempfile::tempdir().unwrap();
        let (listen, folder) = (([127, 0, 0, 1], 0).into(), folder.path().to_owned());
        let options = Options {
            listen,
            memory_bytes: MEMORY,
            folder,
            disk_bytes: 10 * MEMORY,
            password: None,
        };
        let entries = Entries::open(&options).await.unwrap();
        assert_eq!(pass(&entries, WORKING_SET).await, WORKING_SET.len());
        let refusal = Entries::open(&options).await.err().unwrap().to_string();
        assert!(refusal.ends_with("another server has it"), "{refusal}");
        entries.set(b"old".to_vec(), vec![1], Duration::ZERO).await;
        assert_eq!(entries.get(&b"old".to_vec()).await, None);
        entries.close().await.unwrap();
        drop(entries);

        let entries = Entries::open(&options).await.unwrap();
        assert_eq!(pass(&entries, WORKING_SET).await, 0);
        assert_eq!(pass(&entries, 10_000..25_360).await, 15_360);
        let misses = pass(&entries, WORKING_SET).await;
        assert!(misses * 100 < WORKING_SET.len(), "{misses}");
        assert!(entries.cache.memory().usage() as u64 <= MEMORY);
    }
}
