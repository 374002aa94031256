//! The entries, in foyer's hybrid cache.
//!
//! Memory is managed by S3-FIFO. Every entry is also written to flash, which is a log whose oldest block is
//! freed first. An entry that has had a hit is *protected*, and is written again before its block is freed.
//! A scan's entries are written once and never read, so a scan of any length displaces no protected entry.
//!
//! foyer can rewrite entries by itself, but keeps their old sequence numbers. Its recovery then drops the
//! rest of each such block.

use std::collections::BTreeMap;
use std::fs::{DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, UNIX_EPOCH};

use foyer::{BlockEngineConfig, Cache, CacheBuilder, DeviceBuilder, FifoConfig, FileDeviceBuilder};
use foyer::{HybridCache, HybridCacheBuilder, HybridCachePolicy, S3FifoConfig, Source};

use crate::log_state::LogState;
use crate::{Error, Options};

const BLOCK: u64 = 4 << 20;
const MIN_MEMORY: u64 = 4 << 20;
pub(crate) const MIN_DISK: u64 = 16 * BLOCK;
/// So many blocks hold no entry that can be relied on: they are kept clean, half written or being freed.
const SPARE_BLOCKS: u64 = 5;
/// At most this share of the flash is protected, so that new entries get the chance of a hit too. It
/// also bounds the rewrites, on a large flash to about three for each new entry.
const PROTECTED_PERCENT: u64 = 70;
/// On flash, an entry has a header, and is padded to a multiple of this.
const ALIGNMENT: usize = 4096;
const HEADER: usize = 64;
/// Writers wait for the flash after so many bytes. foyer would drop what its queue cannot hold.
const MAX_UNWRITTEN: u64 = BLOCK / 4;

pub(crate) struct Entries {
    /// A value is followed by its `Trailer`.
    cache: HybridCache<Vec<u8>, Vec<u8>>,
    /// The size on flash of each protected entry, by its key's hash. The entry whose last hit is oldest
    /// loses its protection first.
    protected: Cache<u64, usize>,
    /// The keys of the entries that have been protected, by their positions.
    to_rewrite: parking_lot::Mutex<BTreeMap<u64, Vec<u8>>>,
    /// How far the log may grow past an entry before the entry is written again.
    max_age: u64,
    log: tokio::sync::Mutex<Log>,
    memory_hits: AtomicU64,
    flash_hits: AtomicU64,
    misses: AtomicU64,
    /// Its lock keeps a second server out of the folder.
    _file: File,
}

/// A position counts the bytes that have ever been written to the log.
struct Log {
    end: u64,
    /// The end at the last wait for the flash.
    written: u64,
    state: LogState,
}

#[derive(Clone, Copy)]
struct Trailer {
    /// In seconds since 1970.
    expiry: u64,
    position: u64,
}

impl Entries {
    /// Opens the folder, with the entries that an earlier server has left there.
    pub async fn open(options: &Options) -> Result<Self, Error> {
        let least_disk = MIN_DISK.max(options.memory_bytes);
        for (flag, bytes, least) in [
            ("--memory", options.memory_bytes, MIN_MEMORY),
            ("--disk", options.disk_bytes(), least_disk),
        ] {
            if bytes < least {
                return Err(Error::Invalid(format!("{flag} must be at least {} MiB", least >> 20)));
            }
        }
        Self::open_folder(options)
            .await
            .map_err(|cause| Error::Folder { folder: options.folder.clone(), cause })
    }

    async fn open_folder(options: &Options) -> io::Result<Self> {
        let size = |bytes: u64| usize::try_from(bytes).unwrap_or(usize::MAX);
        // Its parents are not made, since a missing one may be flash that is not mounted.
        if !options.folder.exists() {
            DirBuilder::new().mode(0o700).create(&options.folder)?;
        }
        let state = LogState::new(open_private(&options.folder.join("state"))?);
        // The last server's last block is not filled up.
        let (end, path) = (state.end() + BLOCK, options.folder.join("entries"));
        let log = Log { end, written: end, state: state.clone() };
        let file = open_private(&path)?;
        file.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => io::Error::other("another server has it"),
            TryLockError::Error(cause) => cause,
        })?;
        // foyer's indexes take a little of each block too.
        let max_age = (options.disk_bytes() - SPARE_BLOCKS * BLOCK) / 100 * 97;
        let most_protected = (options.disk_bytes() / 100 * PROTECTED_PERCENT).min(max_age / 10 * 9);
        let protected = CacheBuilder::new(size(most_protected))
            .with_shards(1)
            .with_eviction_config(FifoConfig::default())
            .with_weighter(|_, &bytes: &usize| bytes);
        // Without direct I/O, the page cache would hold the hot entries a second time.
        let device = FileDeviceBuilder::new(path)
            .with_capacity(size(options.disk_bytes()))
            .with_direct(true)
            .build();
        let flash = BlockEngineConfig::new(device.map_err(io::Error::other)?)
            .with_block_size(size(BLOCK))
            .with_buffer_pool_size(size(8 * BLOCK))
            .with_eviction_pickers(vec![Box::new(state)])
            .with_clean_block_threshold(2);
        let cache = HybridCacheBuilder::new()
            .with_policy(HybridCachePolicy::WriteOnInsertion)
            .memory(size(options.memory_bytes))
            .with_eviction_config(S3FifoConfig::default())
            .with_weighter(|key: &Vec<u8>, value: &Vec<u8>| key.len() + value.len() + 2 * HEADER)
            .storage()
            .with_engine_config(flash);
        let (cache, protected) =
            (cache.build().await.map_err(io::Error::other)?, protected.build());
        let (to_rewrite, memory_hits, flash_hits, misses) = Default::default();
        Ok(Self {
            cache,
            protected,
            to_rewrite,
            max_age,
            log: log.into(),
            memory_hits,
            flash_hits,
            misses,
            _file: file,
        })
    }

    pub async fn get(&self, key: &Vec<u8>) -> Option<Vec<u8>> {
        let Some((value, trailer, source)) = self.read(key).await else {
            self.misses.fetch_add(1, Relaxed);
            return None;
        };
        let hits = if source == Source::Disk { &self.flash_hits } else { &self.memory_hits };
        hits.fetch_add(1, Relaxed);
        self.protected.insert(self.cache.memory().hash(key), size_on_flash(key, &value));
        self.to_rewrite.lock().entry(trailer.position).or_insert_with(|| key.clone());
        Some(value)
    }

    /// Writes an entry, and then the protected entries that have come near the log's start.
    pub async fn set(&self, key: Vec<u8>, value: Vec<u8>, lifetime: Duration) {
        let mut log = self.log.lock().await;
        self.append(&mut log, key, &value, now() + lifetime.as_secs()).await;
        while let Some((position, key)) = self.take_oldest(log.end) {
            if self.protected.contains(&self.cache.memory().hash(&key))
                && let Some((value, trailer, _)) = self.read(&key).await
                && trailer.position == position
            {
                self.to_rewrite.lock().insert(log.end, key.clone());
                self.append(&mut log, key, &value, trailer.expiry).await;
            }
        }
    }

    fn take_oldest(&self, end: u64) -> Option<(u64, Vec<u8>)> {
        let mut entries = self.to_rewrite.lock();
        Some(entries.first_entry().filter(|it| it.key() + self.max_age <= end)?.remove_entry())
    }

    /// An entry that has expired, or that cannot be read, is a miss.
    async fn read(&self, key: &Vec<u8>) -> Option<(Vec<u8>, Trailer, Source)> {
        let entry = self.cache.get(key).await.ok()??;
        let (rest, &position) = entry.value().split_last_chunk()?;
        let (value, &expiry) = rest.split_last_chunk()?;
        let [expiry, position] = [expiry, position].map(u64::from_le_bytes);
        (expiry > now()).then(|| (value.to_vec(), Trailer { expiry, position }, entry.source()))
    }

    async fn append(&self, log: &mut Log, key: Vec<u8>, value: &[u8], expiry: u64) {
        let trailer = [expiry, log.end].map(u64::to_le_bytes);
        log.end += size_on_flash(&key, value) as u64;
        self.cache.insert(key, [value, trailer.as_flattened()].concat());
        if log.end - log.written >= MAX_UNWRITTEN {
            self.flush(log).await;
        }
    }

    async fn flush(&self, log: &mut Log) {
        self.cache.storage().wait().await;
        log.written = log.end;
        log.state.set_end(log.end);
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
        self.flush(&mut *self.log.lock().await).await;
        self.cache.close().await.map_err(io::Error::other)
    }
}

fn open_private(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)
}

fn size_on_flash(key: &[u8], value: &[u8]) -> usize {
    (HEADER + key.len() + value.len()).next_multiple_of(ALIGNMENT)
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
    async fn five_times_the_memory_outlasts_a_restart_and_a_scan_of_more_than_the_flash() {
        let folder = tempfile::tempdir().unwrap();
        let (listen, folder) = (([127, 0, 0, 1], 0).into(), folder.path().to_owned());
        let options =
            Options { listen, memory_bytes: MEMORY, folder, disk_bytes: None, password: None };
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
        assert_eq!(pass(&entries, 10_000..15_120).await, 5120);
        entries.close().await.unwrap();
        drop(entries);

        let entries = Entries::open(&options).await.unwrap();
        let misses = pass(&entries, WORKING_SET).await;
        assert!(misses * 100 < WORKING_SET.len(), "{misses}");
        assert!(entries.cache.memory().usage() as u64 <= MEMORY);
    }
}
