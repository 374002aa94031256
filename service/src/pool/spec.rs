//! What a pool's file holds, and how that file is read, written and removed.
//!
//! A pool outlives a crash of the host, so each change is durable when its function returns. The
//! file holds credentials, page keys and a service's metadata, so it is encrypted.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mvm_store::{IfTaken, Name, StagedFile, sync_folder};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::host::Host;
use crate::launch::Recipe;
use crate::proxy::ServiceSettings;
use crate::record_key::RecordKey;

#[derive(Clone)]
pub(crate) struct Spec {
    pub recipe: Arc<Recipe>,
    pub size: u32,
    /// If the pool is a service's.
    pub service: Option<Arc<ServiceSettings>>,
}

/// The plain text. The first release wrote this array to the file as it is.
#[derive(Deserialize)]
struct Written(Recipe, u32, #[serde(default)] Option<ServiceSettings>);

#[derive(Serialize, Deserialize)]
struct Sealed {
    sealed: String,
}

/// The file of one pool.
pub(super) struct SpecFile {
    path: PathBuf,
    key: Arc<RecordKey>,
}

impl SpecFile {
    pub fn new(host: &Host, pool: &Name) -> Self {
        Self { path: host.home.pools().join(pool.as_str()), key: host.record_key.clone() }
    }

    /// Also encrypts a file that the first release wrote.
    pub fn load(&self) -> io::Result<Spec> {
        let bytes = fs::read(&self.path)?;
        if !bytes.starts_with(b"[") {
            let Sealed { sealed } = serde_json::from_slice(&bytes)?;
            return parse(&self.key.open(&sealed)?);
        }
        let spec = parse(&bytes)?;
        // The old file is still there, for the next service to try again.
        self.write(&spec).unwrap_or_else(|error| tracing::warn!("{error}"));
        Ok(spec)
    }

    pub fn write(&self, spec: &Spec) -> Result<()> {
        let write = || {
            let plain = serde_json::to_vec(&(&*spec.recipe, spec.size, spec.service.as_deref()))?;
            let bytes = serde_json::to_vec(&Sealed { sealed: self.key.seal(plain)? })?;
            if !self.path.try_exists()? {
                sync_ancestors(&self.path)?;
            }
            let place = || {
                let staged = StagedFile::new(&self.path, IfTaken::Replace)?;
                staged.with(|mut file| file.write_all(&bytes))?;
                staged.place()
            };
            place().map_err(io::Error::other)
        };
        write().map_err(Error::file("write", &self.path))
    }

    pub fn remove(&self) -> Result<()> {
        let removed = match fs::remove_file(&self.path) {
            // An earlier call may have failed between the removal and the sync.
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            other => other,
        };
        removed.and_then(|()| sync_folder(&self.path)).map_err(Error::file("remove", &self.path))
    }
}

fn parse(plain: &[u8]) -> io::Result<Spec> {
    let Written(recipe, size, service) = serde_json::from_slice(plain)?;
    Ok(Spec { recipe: Arc::new(recipe), size, service: service.map(Arc::new) })
}

/// Makes the folders that lead to `file` durable, up to their mount point. The home may be new, and
/// its folders are not synced when they are made.
fn sync_ancestors(file: &Path) -> io::Result<()> {
    let device = |path: &Path| path.metadata().map(|folder| folder.dev());
    for folder in file.ancestors().skip(1) {
        match folder.parent() {
            Some(parent) if device(parent)? == device(folder)? => sync_folder(folder)?,
            _ => break,
        }
    }
    Ok(())
}
