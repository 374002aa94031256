//! The archives that the SDKs upload for a build's `COPY` steps. Each key has a folder of its own.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use axum::body::Body;
use axum::http::StatusCode;
use futures::TryStreamExt;
use parking_lot::Mutex;
use tempfile::{NamedTempFile, TempDir};
use tokio::io::AsyncWriteExt;

use crate::error::{Error, Result};
use crate::ids::{self, Owner, Token};
use crate::records;

/// How long an archive is kept after its last use, and how long a URL for an upload is valid.
const LIFETIME: Duration = Duration::from_secs(3600);
/// The room that one key's archives share, and how many there may be.
const MAX_BYTES: u64 = 16 << 30;
const MAX_FILES: usize = 1000;

pub(crate) struct Uploads {
    folder: PathBuf,
    /// The file that each URL's ticket may write.
    tickets: Mutex<HashMap<String, (PathBuf, Instant)>>,
}

impl Uploads {
    /// Starts empty, since no build outlives a gateway.
    pub fn new(folder: PathBuf) -> Result<Self> {
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        records::create_folder(&folder)?;
        Ok(Self { folder, tickets: Mutex::default() })
    }

    /// Returns a new folder with a link to each of these archives.
    pub fn gather<'a>(
        &self,
        owner: &Owner,
        hashes: impl Iterator<Item = &'a str>,
    ) -> Result<TempDir> {
        let context = TempDir::new_in(&self.folder)?;
        for hash in BTreeSet::from_iter(hashes) {
            fs::hard_link(self.path(owner, hash)?, context.path().join(format!("{hash}.tar")))
                .map_err(|_| Error::invalid(format!("the archive {hash} has not been uploaded")))?;
        }
        Ok(context)
    }

    /// The path of the archive that the SDK knows by `hash`.
    fn path(&self, owner: &Owner, hash: &str) -> Result<PathBuf> {
        ids::check_name("an archive's hash", hash)?;
        Ok(self.folder.join(&owner.0).join(format!("{hash}.tar")))
    }

    /// Says whether the archive is there, and returns a ticket with which it can be written once.
    pub fn offer(&self, owner: &Owner, hash: &str) -> Result<(bool, Token)> {
        let path = self.path(owner, hash)?;
        let folder = mvm_files::folder_of(&path);
        records::create_folder(folder)?;
        let is_present =
            File::open(&path).and_then(|file| file.set_modified(SystemTime::now())).is_ok();
        for entry in fs::read_dir(folder)?.flatten() {
            if entry.metadata()?.modified()?.elapsed().is_ok_and(|age| age > LIFETIME) {
                fs::remove_file(entry.path())?;
            }
        }
        let (mut tickets, ticket) = (self.tickets.lock(), Token::new()?);
        tickets.retain(|_, (_, issued)| issued.elapsed() < LIFETIME);
        let open = tickets.values().filter(|(other, _)| other.starts_with(folder)).count();
        if open.max(fs::read_dir(folder)?.count()) >= MAX_FILES {
            return Err(Error::too_many(MAX_FILES, "uploads in an hour"));
        }
        tickets.insert(ticket.0.clone(), (path, Instant::now()));
        Ok((is_present, ticket))
    }

    pub async fn receive(&self, ticket: &str, body: Body) -> Result<()> {
        let found =
            self.tickets.lock().remove(ticket).filter(|(_, issued)| issued.elapsed() < LIFETIME);
        let (path, _) =
            found.ok_or_else(|| Error::unauthorized("this URL is used up or unknown"))?;
        let folder = mvm_files::folder_of(&path);
        let (file, temporary) = NamedTempFile::new_in(folder)?.into_parts();
        let (mut file, mut pieces, mut unchecked) =
            (tokio::fs::File::from_std(file), body.into_data_stream(), 0);
        while let Some(piece) = pieces.try_next().await.map_err(Error::invalid)? {
            // The folder is measured anew, since other uploads may be filling it too.
            if unchecked == 0 && bytes_in(folder)? > MAX_BYTES {
                let message =
                    format!("a key's uploads of an hour have at most {} GiB", MAX_BYTES >> 30);
                return Err(Error::new(StatusCode::PAYLOAD_TOO_LARGE, message));
            }
            unchecked =
                Some(unchecked + piece.len()).filter(|&bytes| bytes < 16 << 20).unwrap_or(0);
            file.write_all(&piece).await?;
        }
        file.flush().await?;
        temporary.persist(path).map_err(Error::internal)
    }
}

fn bytes_in(folder: &Path) -> Result<u64> {
    Ok(fs::read_dir(folder)?.flatten().filter_map(|entry| Some(entry.metadata().ok()?.len())).sum())
}
