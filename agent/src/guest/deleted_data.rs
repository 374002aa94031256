//! Removes what the guest has deleted from the writable layer's disk, so that no capture has it.
//!
//! Ext4 discards a deleted file's blocks only after the next journal commit, and the journal itself
//! holds old copies of folders and inodes. It also forgets the discards that it has queued, in a crash
//! and when it runs out of space.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::statvfs::fstatvfs;

use super::{processes, sys};

/// How long a capture waits for the kernel to discard freed blocks.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(10);
const SECTOR: u64 = 512;

/// What has been done about the deleted data since the boot.
#[derive(Default)]
pub(super) struct DeletedData {
    /// The disk's count of writes when the journal was last erased.
    writes_at_erase: Option<u64>,
    /// The disk's traffic when its free blocks were last trimmed.
    traffic_at_trim: u64,
    /// Whether the last boot ended in a crash, and nothing has been trimmed since.
    has_crashed: bool,
}

/// The disk's counters since the boot.
struct DiskCounters {
    writes: u64,
    /// The bytes written and discarded.
    traffic: u64,
}

impl DeletedData {
    /// For a disk that an earlier boot has used. Call it before the disk is mounted.
    pub fn of_used_disk() -> io::Result<Self> {
        /// The offset of the superblock's `s_feature_incompat`, and its flag for an open journal.
        const FEATURES: u64 = 1024 + 0x60;
        const NEEDS_RECOVERY: u8 = 4;
        let mut features = [0];
        File::open("/dev/vdb")?.read_exact_at(&mut features, FEATURES)?;
        Ok(Self { has_crashed: features[0] & NEEDS_RECOVERY != 0, ..Self::default() })
    }

    /// Discards the deleted files' blocks and erases the journal, in the ext4 that holds `folder`. If the
    /// guest has written nothing since the last call, this does no I/O.
    pub fn discard(&mut self, folder: &File) -> io::Result<()> {
        match sys::checkpoint_journal(folder, false) {
            // The layer has no journal, or the kernel is older than 5.14.
            Err(Errno::ENODEV | Errno::ENOTTY) => return Ok(()),
            other => other?,
        }
        if self.writes_at_erase == Some(DiskCounters::read()?.writes) {
            return Ok(());
        }
        sys::checkpoint_journal(folder, true)?;
        // Ext4 discards from a work queue, and has no call that waits for it.
        let began = Instant::now();
        while processes::is_unbound_work_running() && began.elapsed() < DISCARD_TIMEOUT {
            sleep((began.elapsed() / 4).max(Duration::from_micros(100)));
        }
        let after = DiskCounters::read()?;
        if self.has_crashed || may_have_been_full(folder, after.traffic - self.traffic_at_trim)? {
            sys::trim_free_blocks(folder)?;
            (self.traffic_at_trim, self.has_crashed) = (DiskCounters::read()?.traffic, false);
        }
        self.writes_at_erase = Some(after.writes);
        Ok(())
    }
}

/// Whether the file system may have run out of space during so many bytes of `traffic`. The kernel does
/// not record that. But what has filled it is still there, or was written or discarded meanwhile.
///
/// Trimming at every capture would read the bitmaps of the whole disk, and slow each fork down.
fn may_have_been_full(folder: &File, traffic: u64) -> io::Result<bool> {
    let usage = fstatvfs(folder)?;
    let reached = (usage.blocks() - usage.blocks_available()) + traffic / usage.fragment_size();
    Ok(reached > usage.blocks() / 4 * 3 || usage.files_free() < usage.files() / 4)
}

impl DiskCounters {
    fn read() -> io::Result<Self> {
        let text = fs::read_to_string("/sys/block/vdb/stat")?;
        let field = |index| text.split_whitespace().nth(index)?.parse::<u64>().ok();
        let parse = || Some(Self { writes: field(4)?, traffic: (field(6)? + field(13)?) * SECTOR });
        parse().ok_or_else(|| io::Error::other("the disk's counters have an unknown form"))
    }
}
