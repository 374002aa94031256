//! Copies a folder of the host into a disk layer. Like the VM's other files, the copy stays on this
//! host and goes with the VM.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::Arc;

use mvm_crypto::RecordKey;
use mvm_image::FolderDisk;
use mvm_store::{PAGE_SIZE, PageRun};
use mvm_vmm::{DiskChanges, DiskLayer, DiskShape, OverlayFile, OverlayKey, PageSet};
use mvm_wire::Fd;
use tokio::task::spawn_blocking;

use super::folder::write_key;
use crate::error::{Error, Result};

/// Returns a disk without a base, and its content. That lies in an unnamed file in `scratch`, which the
/// VM's folder will get a link to. With a `record_key`, the file is encrypted.
pub(crate) async fn copy_host_folder(
    source: &Path,
    scratch: &Path,
    record_key: Option<&RecordKey>,
) -> Result<(DiskShape, DiskChanges)> {
    let disk = FolderDisk::plan(source, scratch).await?;
    // Only a writable disk can have layers. The guest mounts it read-only.
    let shape = DiskShape { pages: disk.pages(), read_only: false };
    let failed = || Error::file("copy a folder into", scratch);
    let (mut layer, file) = empty_layer(scratch, shape, record_key).map_err(failed())?;
    let file = Arc::new(file);
    disk.read(|PageRun { first, data }| {
        let count = u32::try_from(data.len() / PAGE_SIZE).unwrap_or(0);
        layer.pages |= &PageSet::from(first.0..first.0 + count);
        let file = file.clone();
        async move {
            spawn_blocking(move || file.write(&data, first.byte_offset())).await?.map_err(failed())
        }
    })
    .await?;
    Ok((shape, DiskChanges { layers: vec![layer], discarded: PageSet::default() }))
}

/// Returns a layer that has no pages yet, and its file opened for writing.
fn empty_layer(
    scratch: &Path,
    shape: DiskShape,
    record_key: Option<&RecordKey>,
) -> io::Result<(DiskLayer, OverlayFile)> {
    let file = fs::create_dir_all(scratch).and_then(|()| tempfile::tempfile_in(scratch))?;
    file.set_len(shape.bytes())?;
    let key = record_key.map(|_| OverlayKey::random()).transpose()?;
    record_key.map_or(Ok(()), |record_key| write_key(&file, shape, key, record_key))?;
    let read_only = Fd::new(File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))?);
    let layer = DiskLayer { file: read_only, key, pages: PageSet::default(), id: 0 };
    Ok((layer, OverlayFile::new(Fd::new(file), key)?))
}
