//! The bodies of `/drives/ID`.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use mvm_vmm::DriveFile;
use mvm_wire::Fd;
use serde::{Deserialize, Serialize};

use super::RateLimiter;

/// The body of `PUT /drives/ID`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Drive {
    pub drive_id: String,
    path_on_host: Option<PathBuf>,
    pub(super) is_root_device: bool,
    partuuid: Option<String>,
    is_read_only: Option<bool>,
    cache_type: Option<CacheType>,
    /// It has no effect, because the VMM chooses the thread for each request.
    io_engine: Option<IoEngine>,
    pub(super) rate_limiter: Option<RateLimiter>,
    socket: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum CacheType {
    Unsafe,
    Writeback,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum IoEngine {
    Sync,
    Async,
}

/// The body of `PATCH /drives/ID`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DriveUpdate {
    pub drive_id: String,
    pub path_on_host: Option<PathBuf>,
    rate_limiter: Option<RateLimiter>,
}

impl Drive {
    /// Opens the drive's file or block device for the VMM.
    pub fn open(&self) -> Result<DriveFile> {
        ensure!(self.socket.is_none(), "mvm does not support a drive's socket (vhost-user)");
        let path = self.path_on_host.as_ref().context("a drive needs a path_on_host")?;
        let (read_only, can_flush) =
            (self.is_read_only == Some(true), self.cache_type == Some(CacheType::Writeback));
        let open = || {
            let kind = path.metadata()?.file_type();
            ensure!(!kind.is_dir() && !kind.is_fifo(), "it is no file or device");
            let mut file = File::options().read(true).write(!read_only).open(path)?;
            Ok(DriveFile {
                bytes: file.seek(SeekFrom::End(0))?,
                file: Fd::new(file),
                read_only,
                can_flush,
            })
        };
        open().with_context(|| format!("cannot open the drive {}", path.display()))
    }

    /// This drive with `update` applied.
    pub fn with(&self, update: DriveUpdate) -> Self {
        Self {
            path_on_host: update.path_on_host.or(self.path_on_host.clone()),
            rate_limiter: RateLimiter::merge(self.rate_limiter, update.rate_limiter),
            ..self.clone()
        }
    }

    /// The kernel's `root=` arguments, if this drive is the root device.
    pub(super) fn root_arguments(&self) -> Option<String> {
        let device =
            self.partuuid.as_ref().map_or("/dev/vda".to_owned(), |id| format!("PARTUUID={id}"));
        let mode = if self.is_read_only == Some(true) { "ro" } else { "rw" };
        self.is_root_device.then(|| format!("root={device} {mode}"))
    }
}
