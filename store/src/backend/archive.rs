//! Objects as the members of one tar file. Unpacked, it is a directory store.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::task::spawn_blocking;

use super::{Backend, Entry};
use crate::{Error, Namespace, Result, key};

const BLOCK: u64 = 512;
const END_LEN: u64 = 2 * BLOCK;
/// Eight times what a snapshot of 1 TiB has.
const MAX_MEMBERS: usize = 1 << 20;

pub(crate) struct Archive {
    name: String,
    file: Arc<File>,
    index: Mutex<Index>,
}

#[derive(Default)]
struct Index {
    members: HashMap<String, Range<u64>>,
    end: u64,
}

impl Archive {
    /// Writes to an empty file.
    pub fn create(name: String, file: File) -> Self {
        Self { name, file: Arc::new(file), index: Mutex::default() }
    }

    /// It has the members up to the first that is cut off or wrong. Also says whether that is all.
    pub fn open(name: String, file: File) -> io::Result<(Self, bool)> {
        let (len, mut index) = (file.metadata()?.len(), Index::default());
        let mut tar = tar::Archive::new(&file);
        for member in tar.entries_with_seek()?.raw(true).take(MAX_MEMBERS).map_while(Result::ok) {
            let start = member.raw_file_position();
            let Some(end) = start.checked_add(member.size()).filter(|&end| end <= len) else {
                break;
            };
            index.members.insert(String::from_utf8_lossy(&member.path_bytes()).into(), start..end);
            index.end = end.next_multiple_of(BLOCK);
        }
        let is_whole = index.end + END_LEN <= len;
        Ok((Self { name, file: Arc::new(file), index: Mutex::new(index) }, is_whole))
    }

    /// Ends it, and makes it durable.
    pub async fn finish(&self) -> Result<()> {
        let len = self.index.lock().end + END_LEN;
        self.with_file("write", move |file| file.set_len(len).and_then(|()| file.sync_all())).await
    }

    async fn with_file<T: Send + 'static>(
        &self,
        action: &'static str,
        work: impl FnOnce(&File) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (file, object) = (self.file.clone(), self.name.clone());
        spawn_blocking(move || work(&file)).await?.map_err(|cause| Error::Io {
            action,
            object,
            cause,
        })
    }
}

#[async_trait]
impl Backend for Archive {
    fn identity(&self) -> String {
        format!("archive {}", self.name)
    }

    async fn read(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        let member = self.index.lock().members.get(key).cloned();
        let member =
            member.ok_or_else(|| Error::Missing { object: format!("{}/{key}", self.name) })?;
        let [start, end] =
            [range.start, range.end].map(|it| member.end.min(member.start.saturating_add(it)));
        self.with_file("read", move |file| {
            let mut bytes = vec![0; usize::try_from(end - start).map_err(io::Error::other)?];
            file.read_exact_at(&mut bytes, start).map(|()| bytes.into())
        })
        .await
    }

    async fn write(&self, key: &str, bytes: Bytes) -> Result<()> {
        // No one else uses the file, and it has one name.
        if key::is_transient(key) || key.starts_with(key::ids(Namespace::Snapshots)) {
            return Ok(());
        }
        let (path, len) = (key.to_owned(), bytes.len() as u64);
        let start = {
            let mut index = self.index.lock();
            let start = index.end + BLOCK;
            index.members.insert(path.clone(), start..start + len);
            index.end = (start + len).next_multiple_of(BLOCK);
            start
        };
        self.with_file("write", move |file| {
            let mut header = tar::Header::new_ustar();
            header.set_path(path)?;
            header.set_size(len);
            header.set_mode(0o600);
            header.set_uid(0);
            header.set_gid(0);
            header.set_cksum();
            file.write_all_at(header.as_bytes(), start - BLOCK)?;
            file.write_all_at(&bytes, start)
        })
        .await
    }

    async fn create(&self, key: &str, bytes: Bytes) -> Result<bool> {
        let exists = self.index.lock().members.contains_key(key);
        if exists { Ok(false) } else { self.write(key, bytes).await.map(|()| true) }
    }

    /// Nothing in it is found by a listing.
    async fn list(&self, _: &str, _: &str) -> Result<Vec<Entry>> {
        Ok(Vec::new())
    }

    async fn rename(&self, _: &str, _: &str) -> Result<()> {
        self.with_file("change", |_| Err(ErrorKind::Unsupported.into())).await
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.index.lock().members.remove(key);
        Ok(())
    }
}
