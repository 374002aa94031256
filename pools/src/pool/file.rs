//! How a pool's file is read, written and removed.
//!
//! A pool outlives a crash of the host, so each change is durable when its function returns. The
//! file holds credentials, page keys and a service's metadata, so it is encrypted.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mvm_crypto::RecordKey;
use mvm_files::{Durability, sync_folder};
use mvm_runtime::{Error, Result, StandbySpec};
use serde::{Deserialize, Serialize};

use crate::spec::{PoolSpec, ServiceSettings};

/// The plain text, as a JSON array. 0.1.0 wrote this to the file without encrypting it.
#[derive(Deserialize)]
struct Plain(StandbySpec, u32, #[serde(default)] Option<ServiceSettings>);

#[derive(Serialize, Deserialize)]
struct Encrypted {
    sealed: String,
}

/// The file of one pool.
pub(super) struct PoolFile {
    pub path: PathBuf,
    pub key: Arc<RecordKey>,
}

impl PoolFile {
    /// Reads the file. One that 0.1.0 wrote is written again, encrypted.
    pub fn load(&self) -> io::Result<PoolSpec> {
        let bytes = fs::read(&self.path)?;
        if !bytes.starts_with(b"[") {
            let Encrypted { sealed } = serde_json::from_slice(&bytes)?;
            return parse(&self.key.decrypt(&sealed)?);
        }
        let spec = parse(&bytes)?;
        // The old file is still there, for the next daemon to try again.
        self.write(&spec).unwrap_or_else(|error| tracing::warn!("{error}"));
        Ok(spec)
    }

    pub fn write(&self, spec: &PoolSpec) -> Result<()> {
        let write = || {
            let plain = serde_json::to_vec(&(&*spec.standby, spec.size, spec.service.as_deref()))?;
            let bytes = serde_json::to_vec(&Encrypted { sealed: self.key.encrypt(plain)? })?;
            if !self.path.try_exists()? {
                sync_ancestors(&self.path)?;
            }
            mvm_files::replace(&self.path, &bytes, Durability::Synced)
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

fn parse(plain: &[u8]) -> io::Result<PoolSpec> {
    let Plain(standby, size, service) = serde_json::from_slice(plain)?;
    Ok(PoolSpec { standby: Arc::new(standby), size, service: service.map(Arc::new) })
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
