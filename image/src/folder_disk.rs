//! Turns a folder of the host into a disk that goes to a VM, and not to the store.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use mvm_store::PageRun;

use crate::context::ImportContext;
use crate::disk::Disk;
use crate::{Error, Result, folder};

/// A folder's files as they are, laid out as EROFS. Their data has yet to be read.
pub struct FolderDisk {
    path: PathBuf,
    disk: Disk,
}

impl FolderDisk {
    /// Walks the folder at the absolute `path`. `scratch` is for temporary files.
    pub async fn plan(path: &Path, scratch: &Path) -> Result<Self> {
        let ((context, _cancel_on_drop), path) =
            (ImportContext::start(scratch, Arc::default()), path.to_owned());
        let plan = move |context: &ImportContext| {
            if path.is_relative() {
                return Err(Error::invalid(path.display(), "the path is not absolute"));
            } else if !fs::metadata(&path).map_err(Error::reading(path.display()))?.is_dir() {
                return Err(Error::invalid(
                    path.display(),
                    "it is no folder; give the folder that holds it",
                ));
            }
            let (tree, _) = folder::read(&path, context)?;
            let disk = Disk::erofs(tree).map_err(Error::reading(path.display()))?;
            Ok(Self { path, disk })
        };
        context.run(plan).await
    }

    pub fn pages(&self) -> u32 {
        self.disk.pages()
    }

    /// Calls `write` with each run of the disk's pages. The pages between the runs are zero.
    pub async fn read<E: From<Error>, F: Future<Output = Result<(), E>>>(
        self,
        mut write: impl FnMut(PageRun) -> F,
    ) -> Result<(), E> {
        let (runs, producer) = self.disk.stream(Arc::default());
        let mut runs = runs.map_err(|cause| Error::reading(self.path.display())(cause));
        while let Some(run) = runs.next().await {
            write(run?).await?;
        }
        Ok(producer.await.map_err(Error::from)?)
    }
}
