//! The context of the blocking part of an import: its temporary files, its progress, and its
//! cancellation.

use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use mvm_store::Progress;
use tokio::task::spawn_blocking;

use crate::data::DataFile;
use crate::{Error, Result};

/// What the blocking steps of one import need from their caller.
#[derive(Clone)]
pub(crate) struct ImportContext {
    scratch: PathBuf,
    /// Whether temporary files are encrypted. If the image will be encrypted, its files must not
    /// reach the host's disk in the clear.
    pub encrypts_scratch: bool,
    pub progress: Arc<Progress>,
    cancelled: Arc<AtomicBool>,
}

/// Cancels the import when dropped. Otherwise a download would outlive a caller who has given up on
/// it.
pub(crate) struct CancelGuard(Arc<AtomicBool>);

impl Drop for CancelGuard {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

impl ImportContext {
    pub fn start(scratch: &Path, progress: Arc<Progress>) -> (Self, CancelGuard) {
        let cancelled = Arc::<AtomicBool>::default();
        let (scratch, guard) = (scratch.to_owned(), CancelGuard(cancelled.clone()));
        (Self { scratch, encrypts_scratch: false, progress, cancelled }, guard)
    }

    /// Runs a step of the import on the blocking pool.
    pub async fn run<T: Send + 'static>(
        &self,
        step: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let context = self.clone();
        spawn_blocking(move || step(&context)).await?
    }

    /// Fails if the import has been cancelled.
    pub fn check_cancelled(&self) -> io::Result<()> {
        if self.cancelled.load(Relaxed) {
            Err(io::Error::other("it was cancelled"))
        } else {
            Ok(())
        }
    }

    /// Creates an unnamed temporary file.
    pub fn scratch_file(&self) -> Result<Arc<DataFile>> {
        let create = || {
            fs::create_dir_all(&self.scratch)?;
            let file = tempfile::tempfile_in(&self.scratch)?;
            Ok(if self.encrypts_scratch {
                DataFile::encrypted(file)
            } else {
                DataFile::plain(file)
            })
        };
        create().map_err(|cause| self.scratch_failed(cause))
    }

    pub fn scratch_failed(&self, cause: io::Error) -> Error {
        Error::Scratch { folder: self.scratch.clone(), cause }
    }

    /// Wraps a reader so that it counts its bytes as progress, and fails once the import is
    /// cancelled. The caller adds the expected size to the total.
    pub fn meter<R: Read>(&self, reader: R) -> impl Read {
        Metered { reader, context: self }
    }
}

struct Metered<'a, R> {
    reader: R,
    context: &'a ImportContext,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.context.check_cancelled()?;
        let count = self.reader.read(buffer)?;
        let progress = &self.context.progress;
        progress.advance(count as u64);
        // A stream's length is not known ahead, so the total grows with it.
        progress.expect(progress.done().saturating_sub(progress.total()));
        Ok(count)
    }
}
