//! The log file that takes the guest's serial output.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use mvm_wire::Fd;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::error::{Context, Result};

/// How much of the log's end is kept. Older output becomes a hole in the file, so that offsets stay
/// valid.
pub const MAX_LOG: u64 = 16 << 20;
/// The hole grows by this much at a time. It also stays this far behind the oldest byte that
/// readers may ask for.
const TRIM_STEP: u64 = 1 << 20;

/// Where the guest's serial output goes. It is a file, so that no slow reader can hold the guest
/// up.
#[derive(Clone)]
pub(crate) struct Console {
    log: Arc<File>,
    len: u64,
    /// An eventfd that is signalled after each write, for readers that follow the file.
    notifier: Fd,
}

impl Console {
    pub fn new(log: File) -> Result<Self> {
        let notifier = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        let notifier = Fd::new(OwnedFd::from(notifier.context("create an eventfd")?));
        Ok(Self { log: Arc::new(log), len: 0, notifier })
    }

    pub fn notifier(&self) -> Fd {
        self.notifier.clone()
    }
}

impl Write for Console {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = (&*self.log).write(bytes)?;
        nix::unistd::write(&self.notifier, &1u64.to_ne_bytes())?;
        let step = self.len / TRIM_STEP;
        self.len += written as u64;
        if self.len / TRIM_STEP > step && self.len > MAX_LOG + TRIM_STEP {
            let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
            fallocate(&self.log, punch, 0, (self.len - MAX_LOG - TRIM_STEP).cast_signed())?;
        }
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{FileExt, MetadataExt};

    use super::*;

    #[test]
    fn a_log_keeps_its_end_and_gives_up_the_space_before_it() {
        let log = tempfile::tempfile().unwrap();
        let mut console = Console::new(log.try_clone().unwrap()).unwrap();
        (0..500).for_each(|_| console.write_all(&[b'x'; 100_000]).unwrap());
        let (file, mut kept) = (log.metadata().unwrap(), vec![0; MAX_LOG.try_into().unwrap()]);
        log.read_exact_at(&mut kept, file.len() - MAX_LOG).unwrap();
        assert!(file.len() == 50_000_000 && kept.iter().all(|&byte| byte == b'x'));
        assert!(file.blocks() * 512 < MAX_LOG + 3 * TRIM_STEP);
    }
}
