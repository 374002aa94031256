//! What the blocking part of an import needs from its caller, and how it is told to stop.

use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use mvm_store::Progress;
use tokio::task::spawn_blocking;

use crate::data::DataFile;
use crate::{Error, Result};

#[derive(Clone)]
pub(crate) struct Work {
    scratch: PathBuf,
    /// The image will be encrypted, so its files must not reach the host's disk in the clear.
    pub encrypts_scratch: bool,
    pub progress: Arc<Progress>,
    stopped: Arc<AtomicBool>,
}

/// Stops the work when dropped. Otherwise a download would outlive the caller who gave up on it.
pub(crate) struct Stop(Arc<AtomicBool>);

impl Drop for Stop {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

impl Work {
    pub fn start(scratch: &Path, progress: Arc<Progress>) -> (Self, Stop) {
        let stopped = Arc::<AtomicBool>::default();
        let (scratch, stop) = (scratch.to_owned(), Stop(stopped.clone()));
        (Self { scratch, encrypts_scratch: false, progress, stopped }, stop)
    }

    pub async fn run<T: Send + 'static>(
        &self,
        step: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let work = self.clone();
        spawn_blocking(move || step(&work)).await?
    }

    pub fn go_on(&self) -> io::Result<()> {
        if self.stopped.load(Relaxed) { Err(io::Error::other("it was cancelled")) } else { Ok(()) }
    }

    pub fn scratch_file(&self) -> Result<Arc<DataFile>> {
        let create = || {
            fs::create_dir_all(&self.scratch)?;
            let file = tempfile::tempfile_in(&self.scratch)?;
            if self.encrypts_scratch {
                DataFile::encrypted(file)
            } else {
                Ok(DataFile::plain(file))
            }
        };
        create().map_err(|cause| self.scratch_failed(cause))
    }

    pub fn scratch_failed(&self, cause: io::Error) -> Error {
        Error::Scratch { folder: self.scratch.clone(), cause }
    }

    /// Counts what is read as progress. The caller says how much to expect.
    pub fn meter<R: Read>(&self, reader: R) -> impl Read {
        Metered { reader, work: self }
    }
}

struct Metered<'a, R> {
    reader: R,
    work: &'a Work,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.work.go_on()?;
        let count = self.reader.read(buffer)?;
        let progress = &self.work.progress;
        progress.advance(count as u64);
        // A stream's length is not known ahead.
        progress.expect(progress.done().saturating_sub(progress.total()));
        Ok(count)
    }
}
