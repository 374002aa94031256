//! A back end in memory that can fail on cue. Its clock is the runtime's, which a test can pause.

use std::time::{Duration, UNIX_EPOCH};

use async_trait::async_trait;
use tokio::time::Instant;

use super::*;

#[derive(Default)]
pub struct Memory {
    pub objects: Mutex<BTreeMap<String, Bytes>>,
    pub fault: Mutex<Option<Fault>>,
    times: Mutex<BTreeMap<String, SystemTime>>,
    began: std::sync::OnceLock<Instant>,
}

/// Lets `after` more changes through, besides those to leases.
#[derive(Clone, Copy)]
pub struct Fault {
    pub after: usize,
    pub kind: FaultKind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FaultKind {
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
        let now = UNIX_EPOCH
            + Duration::from_secs(1 << 30)
            + self.began.get_or_init(Instant::now).elapsed();
        self.times.lock().insert(key.to_owned(), now);
        let cause = io::ErrorKind::StorageFull.into();
        let failure = Error::Io { action: "write", object: key.to_owned(), cause };
        let mut fault = self.fault.lock();
        match &mut *fault {
            _ if key::is_transient(key) => {}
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

    pub fn keys(&self, folder: &str) -> Vec<String> {
        self.objects.lock().keys().filter(|key| key.starts_with(folder)).cloned().collect()
    }

    pub fn flip(&self, key: &str, bit: usize) {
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
            let modified = self.times.lock().get(key).copied().unwrap_or(UNIX_EPOCH);
            file.starts_with(prefix).then(|| Entry {
                file: file.to_owned(),
                size: bytes.len() as u64,
                modified,
            })
        };
        Ok(self.objects.lock().iter().filter_map(entry).collect())
    }

    async fn rename(&self, from: &str, to: &str) -> Result<()> {
        self.write(to, self.read(from, 0..u64::MAX).await?).await?;
        self.delete(from).await
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.change(key, true, |objects| drop(objects.remove(key)))
    }
}
