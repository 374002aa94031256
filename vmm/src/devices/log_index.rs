//! The index of a VM's log, which says when each run of bytes was written, and by which stream.
//!
//! The index is a file of fixed-size entries in the order of their offsets. An entry covers the
//! bytes up to the next entry's offset, and is written before those bytes are.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// Where a run of the log's bytes came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum LogSource {
    Serial = 1,
    /// The standard output of the guest's command.
    Stdout = 2,
    Stderr = 3,
}

/// One entry of the index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogEntry {
    /// Where the run begins in the log.
    pub offset: u64,
    /// The host's time when the run began.
    pub time: SystemTime,
    pub source: LogSource,
}

impl LogEntry {
    /// An entry is the source's byte, the offset in seven bytes, and the nanoseconds since the Unix
    /// epoch in eight. The numbers are little-endian.
    pub const SIZE: usize = 16;

    pub fn encode(&self) -> [u8; Self::SIZE] {
        let nanos = self.time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
        (nanos << 64 | u128::from(self.offset << 8 | self.source as u64)).to_le_bytes()
    }

    /// Returns `None` for bytes that are no entry, such as the zeroes of a trimmed index.
    pub fn decode(bytes: &[u8; Self::SIZE]) -> Option<Self> {
        let source = match bytes[0] {
            1 => LogSource::Serial,
            2 => LogSource::Stdout,
            3 => LogSource::Stderr,
            _ => return None,
        };
        let offset = u64::from_le_bytes(*bytes.first_chunk()?) >> 8;
        let time = UNIX_EPOCH + Duration::from_nanos(u64::from_le_bytes(*bytes.last_chunk()?));
        Some(Self { offset, time, source })
    }
}
