//! The record, in mvm's home folder, of which store was found at each location.
//!
//! An unmounted store looks like a place where no store has been made yet. Only this record tells
//! the two apart after a restart.

use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use mvm_files::{Durability, folder_of, replace, sync_folder};
use serde::{Deserialize, Serialize};

use super::dir::unless_absent;
use crate::id::Salt;
use crate::{ContentHash, Error, Result};

/// The record of one location, as a file and a spelling for each way to write that location. If the
/// list is empty, nothing is recorded.
#[derive(Clone, Default)]
pub(crate) struct KnownStore(Vec<(PathBuf, String)>);

/// The JSON content of a record's file.
#[derive(Serialize, Deserialize)]
struct Record {
    /// The location in plain text, for a person who looks through the folder.
    location: String,
    /// The store's id. It is `None` if a VM or a pool shows that there is a store, but the store
    /// has not been read since.
    id: Option<Salt>,
}

impl KnownStore {
    pub fn new(folder: &Path, mut spellings: Vec<String>) -> Self {
        spellings.dedup();
        let file = |location: &str| format!("{:.32}.json", ContentHash::of(location.as_bytes()));
        Self(spellings.into_iter().map(|it| (folder.join(file(&it)), it)).collect())
    }

    /// The id of the store that belongs at the location, if one was ever found there.
    pub fn id(&self) -> Result<Option<Salt>> {
        for (path, _) in &self.0 {
            if let Some(bytes) = unless_absent(fs::read(path)).map_err(failure("read", path))? {
                let record: Record = serde_json::from_slice(&bytes).map_err(|_| {
                    let cause = "it is damaged; run `mvm store forget`";
                    failure("read", path)(io::Error::new(ErrorKind::InvalidData, cause))
                })?;
                if record.id.is_some() {
                    return Ok(record.id);
                }
            }
        }
        Ok(None)
    }

    /// Whether a store belongs at the location, even if its id is not known.
    pub fn is_recorded(&self) -> bool {
        self.0.iter().any(|(path, _)| path.exists())
    }

    /// Records durably that a store belongs at the location.
    pub fn remember(&self, id: Option<Salt>) -> Result<()> {
        for (path, location) in &self.0 {
            let record = serde_json::json!(Record { location: location.clone(), id });
            write_durably(path, &format!("{record}\n")).map_err(failure("write", path))?;
        }
        Ok(())
    }

    /// Deletes the record, and returns whether there was one.
    pub fn forget(&self) -> Result<bool> {
        let mut was_known = false;
        for (path, _) in &self.0 {
            let removed = fs::remove_file(path).and_then(|()| sync_folder(path));
            was_known |= unless_absent(removed).map_err(failure("remove", path))?.is_some();
        }
        Ok(was_known)
    }
}

fn write_durably(path: &Path, text: &str) -> io::Result<()> {
    let folder = folder_of(path);
    if !folder.is_dir() {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        sync_folder(folder)?;
    }
    replace(path, text.as_bytes(), Durability::Synced)
}

fn failure(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::Io { action, object: path.display().to_string(), cause }
}
