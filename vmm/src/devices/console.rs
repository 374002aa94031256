//! The VM's log: one file for the serial output and the command's output, with an index beside it.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use mvm_wire::Fd;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::Mutex;

use super::{LogEntry, LogSource};
use crate::error::{Context, Result};

/// How much is kept of the log's end, and of its index's end. What is older becomes a hole in the
/// file, so that offsets stay valid.
pub const MAX_LOG: u64 = 16 << 20;
/// The hole grows by this much at a time. It also stays this far behind the oldest byte that
/// readers may ask for.
const TRIM_STEP: u64 = 1 << 20;
/// For how long one source's output shares an entry of the index, and so a time.
const ENTRY_SPAN: Duration = Duration::from_millis(4);

/// Where the guest's output goes. It is a file, so that no slow reader can hold the guest up. As a
/// `Write`, it takes the serial output.
#[derive(Clone)]
pub(crate) struct Console {
    files: Arc<Mutex<Files>>,
    /// An eventfd that is signalled after each write, for readers that follow the file.
    notifier: Fd,
}

struct Files {
    log: TrimmedFile,
    index: Option<TrimmedFile>,
    last_entry: Option<LogEntry>,
}

/// A file that is appended to, and that gives up the space of all but its end.
struct TrimmedFile {
    file: File,
    len: u64,
}

impl Console {
    /// Goes on at the ends of `log` and `index`.
    pub fn new(log: File, index: Option<File>) -> Result<Self> {
        let notifier = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        let notifier = Fd::new(OwnedFd::from(notifier.context("create an eventfd")?));
        let (log, index) = (TrimmedFile::new(log)?, index.map(TrimmedFile::new).transpose()?);
        Ok(Self { files: Arc::new(Mutex::new(Files { log, index, last_entry: None })), notifier })
    }

    pub fn notifier(&self) -> Fd {
        self.notifier.clone()
    }

    pub fn append(&self, source: LogSource, bytes: &[u8]) -> io::Result<()> {
        self.files.lock().append(source, bytes, SystemTime::now())?;
        nix::unistd::write(&self.notifier, &1u64.to_ne_bytes())?;
        Ok(())
    }
}

impl Files {
    fn append(&mut self, source: LogSource, bytes: &[u8], time: SystemTime) -> io::Result<()> {
        let is_covered = self.last_entry.is_some_and(|last| {
            last.source == source && time.duration_since(last.time).is_ok_and(|it| it < ENTRY_SPAN)
        });
        if !is_covered && let Some(index) = &mut self.index {
            let entry = LogEntry { offset: self.log.len, time, source };
            index.write_all(&entry.encode())?;
            self.last_entry = Some(entry);
        }
        self.log.write_all(bytes)
    }
}

impl TrimmedFile {
    fn new(mut file: File) -> Result<Self> {
        let len = file.seek(SeekFrom::End(0)).context("find the log's end")?;
        Ok(Self { file, len })
    }
}

impl Write for TrimmedFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.file.write(bytes)?;
        let step = self.len / TRIM_STEP;
        self.len += written as u64;
        if self.len / TRIM_STEP > step && self.len > MAX_LOG + TRIM_STEP {
            let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
            fallocate(&self.file, punch, 0, (self.len - MAX_LOG - TRIM_STEP).cast_signed())?;
        }
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Write for Console {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.append(LogSource::Serial, bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{FileExt, MetadataExt};
    use std::time::UNIX_EPOCH;

    use super::*;

    #[test]
    fn a_log_keeps_its_end_and_gives_up_the_space_before_it() {
        let log = tempfile::tempfile().unwrap();
        let mut console = Console::new(log.try_clone().unwrap(), None).unwrap();
        (0..500).for_each(|_| console.write_all(&[b'x'; 100_000]).unwrap());
        let (file, mut kept) = (log.metadata().unwrap(), vec![0; MAX_LOG.try_into().unwrap()]);
        log.read_exact_at(&mut kept, file.len() - MAX_LOG).unwrap();
        assert!(file.len() == 50_000_000 && kept.iter().all(|&byte| byte == b'x'));
        assert!(file.blocks() * 512 < MAX_LOG + 3 * TRIM_STEP);
    }

    #[test]
    fn the_index_gets_an_entry_for_another_source_a_later_time_and_a_new_vmm() {
        use LogSource::*;
        let [log, index] = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        let at = |millis| UNIX_EPOCH + Duration::from_millis(millis);
        let first_vmm = [(Serial, 10), (Serial, 11), (Stdout, 11), (Stdout, 20), (Stderr, 20)];
        for writes in [&first_vmm[..], &[(Stderr, 21)]] {
            let console = Console::new(log.reopen().unwrap(), index.reopen().ok()).unwrap();
            for &(source, millis) in writes {
                console.files.lock().append(source, b"ab", at(millis)).unwrap();
            }
        }
        let bytes = std::fs::read(&index).unwrap();
        let entries = bytes.as_chunks().0.iter().map(|bytes| LogEntry::decode(bytes).unwrap());
        let expected =
            [(0, 10, Serial), (4, 11, Stdout), (6, 20, Stdout), (8, 20, Stderr), (10, 21, Stderr)];
        let entry = |(offset, millis, source)| LogEntry { offset, time: at(millis), source };
        assert_eq!(entries.collect::<Vec<_>>(), expected.map(entry));
        assert_eq!(std::fs::read(&log).unwrap(), b"ab".repeat(6));
    }
}
