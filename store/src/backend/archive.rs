//! A back end that keeps objects as the members of one tar file, for `mvm snapshot export` and
//! `import`. Unpacked, the file is a directory store.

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

/// The size of a tar block, and of a member's header.
const BLOCK: u64 = 512;
/// The length of a tar's end marker.
const END_LEN: u64 = 2 * BLOCK;
/// The most members that are read. It is eight times what a snapshot of 1 TiB has.
const MAX_MEMBERS: usize = 1 << 20;

/// A tar file as a store's back end.
pub(crate) struct Archive {
    name: String,
    file: Arc<File>,
    index: Mutex<Index>,
}

/// The byte range of each member's data, and the offset at which the next member would start.
#[derive(Default)]
struct Index {
    members: HashMap<String, Range<u64>>,
    end: u64,
}

impl Archive {
    /// Starts a new archive in `file`, which must be empty.
    pub fn create(name: String, file: File) -> Self {
        Self { name, file: Arc::new(file), index: Mutex::default() }
    }

    /// Indexes the members of `file`, up to the first that is cut off or malformed. The flag says
    /// whether the file is complete, with room for its end marker.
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

    /// Writes the end marker, and syncs the file.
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
        // Leases and id hints are left out, since no one else uses the file and it holds one name.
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

    /// Always empty. An archive's objects are only ever read by their keys.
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
