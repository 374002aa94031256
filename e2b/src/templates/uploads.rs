//! The archives that the SDKs upload for a build's `COPY` steps.
//!
//! Each is an unnamed file, encrypted under a key that is only in memory. So none outlives the gateway,
//! and the host's disk does not show what an encrypted store hides.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::http::StatusCode;
use futures::TryStreamExt;
use mvm_builder::ContextFile;
use mvm_crypto::KeyStream;
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;

use crate::error::{Error, Result};
use crate::ids::{self, Owner, Token};

/// How long an archive is kept after its last use, and how long a URL for an upload is valid.
const LIFETIME: Duration = Duration::from_secs(3600);
const EXPIRY_INTERVAL: Duration = Duration::from_secs(60);
/// The room that one key's archives share, and how many there may be.
const MAX_BYTES: u64 = 16 << 30;
const MAX_FILES: usize = 1000;

pub(crate) struct Uploads {
    /// The folder on whose file system the archives lie.
    folder: PathBuf,
    accounts: Mutex<HashMap<Owner, Account>>,
}

/// What one key has.
#[derive(Default)]
struct Account {
    /// The whole archives by their hashes, each with the time of its last use.
    archives: HashMap<String, (Arc<Archive>, Instant)>,
    /// The hash that each URL's ticket may write, and when it was issued.
    tickets: HashMap<String, (String, Instant)>,
    /// All archives that take room. Some are still arriving, and some only a build has.
    open: Vec<Weak<Archive>>,
}

struct Archive {
    file: File,
    key: KeyStream,
    size: AtomicU64,
}

struct Reader {
    archive: Arc<Archive>,
    offset: u64,
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.archive.file.read_at(buffer, self.offset)?;
        self.archive.key.apply(&mut buffer[..count], self.offset);
        self.offset += count as u64;
        Ok(count)
    }
}

impl Account {
    fn forget_expired(&mut self) {
        self.archives.retain(|_, (_, used)| used.elapsed() < LIFETIME);
        self.tickets.retain(|_, (_, issued)| issued.elapsed() < LIFETIME);
        self.open.retain(|archive| archive.strong_count() > 0);
    }

    fn bytes(&self) -> u64 {
        self.open.iter().filter_map(Weak::upgrade).map(|archive| archive.size.load(Relaxed)).sum()
    }
}

impl Uploads {
    /// Also spawns the task that frees what has expired.
    pub fn start(folder: PathBuf) -> Arc<Self> {
        let uploads = Arc::new(Self { folder, accounts: Mutex::default() });
        let watched = uploads.clone();
        tokio::spawn(async move {
            loop {
                watched.accounts.lock().values_mut().for_each(Account::forget_expired);
                tokio::time::sleep(EXPIRY_INTERVAL).await;
            }
        });
        uploads
    }

    /// Returns each of these archives as the file `HASH.tar`.
    pub fn gather<'a>(
        &self,
        owner: &Owner,
        hashes: impl Iterator<Item = &'a str>,
    ) -> Result<Vec<ContextFile>> {
        let accounts = self.accounts.lock();
        let file = |hash| {
            let (archive, _) =
                accounts.get(owner).and_then(|account| account.archives.get(hash)).ok_or_else(
                    || Error::invalid(format!("the archive {hash} has not been uploaded")),
                )?;
            Ok(ContextFile {
                name: format!("{hash}.tar"),
                mode: 0o600,
                size: archive.size.load(Relaxed),
                content: Box::new(Reader { archive: archive.clone(), offset: 0 }),
            })
        };
        BTreeSet::from_iter(hashes).into_iter().map(file).collect()
    }

    /// Says whether the archive is there, and returns a ticket with which it can be written once.
    pub fn offer(&self, owner: &Owner, hash: &str) -> Result<(bool, Token)> {
        ids::check_name("an archive's hash", hash)?;
        let (mut accounts, ticket) = (self.accounts.lock(), Token::new()?);
        let account = accounts.entry(owner.clone()).or_default();
        if account.tickets.len().max(account.open.len()) >= MAX_FILES {
            return Err(Error::too_many(MAX_FILES, "uploads in an hour"));
        }
        account.tickets.insert(ticket.0.clone(), (hash.to_owned(), Instant::now()));
        let found = account.archives.get_mut(hash).map(|(_, used)| *used = Instant::now());
        Ok((found.is_some(), ticket))
    }

    pub async fn receive(&self, ticket: &str, body: Body) -> Result<()> {
        let (owner, hash, archive) = self.begin(ticket)?;
        let mut file = tokio::fs::File::from_std(archive.file.try_clone()?);
        let mut pieces = body.into_data_stream();
        while let Some(piece) = pieces.try_next().await.map_err(Error::invalid)? {
            let offset = archive.size.fetch_add(piece.len() as u64, Relaxed);
            if self.accounts.lock().get(&owner).map_or(0, Account::bytes) > MAX_BYTES {
                let message =
                    format!("a key's uploads of an hour have at most {} GiB", MAX_BYTES >> 30);
                return Err(Error::new(StatusCode::PAYLOAD_TOO_LARGE, message));
            }
            let mut piece = Vec::from(piece);
            archive.key.apply(&mut piece, offset);
            file.write_all(&piece).await?;
        }
        file.flush().await?;
        let mut accounts = self.accounts.lock();
        accounts.entry(owner).or_default().archives.insert(hash, (archive, Instant::now()));
        Ok(())
    }

    /// Uses a ticket up, and returns whose it was, its hash and an empty archive.
    fn begin(&self, ticket: &str) -> Result<(Owner, String, Arc<Archive>)> {
        for (owner, account) in self.accounts.lock().iter_mut() {
            if let Some((hash, _)) = account.tickets.remove(ticket) {
                let file = tempfile::tempfile_in(&self.folder)?;
                let archive = Arc::new(Archive { file, key: KeyStream::random(), size: 0.into() });
                account.open.push(Arc::downgrade(&archive));
                return Ok((owner.clone(), hash, archive));
            }
        }
        Err(Error::unauthorized("this URL is used up or unknown"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_archive_is_encrypted_on_disk_and_only_its_key_can_build_from_it() {
        let folder = tempfile::tempdir().unwrap();
        let (uploads, own) = (Uploads::start(folder.path().to_owned()), Owner("a".into()));
        let (is_present, ticket) = uploads.offer(&own, "h").unwrap();
        let pieces = futures::stream::iter(["private ", "source"].map(io::Result::Ok));
        uploads.receive(&ticket.0, Body::from_stream(pieces)).await.unwrap();
        assert!(uploads.receive(&ticket.0, Body::empty()).await.is_err());
        assert_eq!((is_present, uploads.offer(&own, "h").unwrap().0), (false, true));

        let file = uploads.gather(&own, ["h", "h"].into_iter()).unwrap().pop().unwrap();
        assert_eq!(
            (file.size, &*io::read_to_string(file.content).unwrap()),
            (14, "private source")
        );
        assert!(uploads.gather(&Owner("b".into()), ["h"].into_iter()).is_err());
        let mut stored = [0; 14];
        uploads.accounts.lock()[&own].archives["h"].0.file.read_exact_at(&mut stored, 0).unwrap();
        assert!(&stored[..8] != b"private " && &stored[8..] != b"source");
    }
}
