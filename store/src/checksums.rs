//! Remembers a CRC for each chunk that this process has written or read back, so that reading the
//! chunk back again takes no cryptographic hash.
//!
//! A read-back looks for accidental damage, and its bytes are thrown away. It still reads every
//! byte, and a 64-bit CRC finds such damage at a tenth of the cost of BLAKE3. A store that forges a
//! CRC gains nothing, since it could as well change the chunk after the read-back. Whatever uses a
//! chunk's bytes checks the chunk's hash.

use std::collections::HashMap;

use crc_fast::CrcAlgorithm;
use foldhash::fast::RandomState;
use parking_lot::Mutex;

use crate::ChunkId;
use crate::chunk::Chunk;

/// The most chunks that are remembered: up to 7 GiB of pages, in a hash table of 5 MiB.
const MAX_CHUNKS: usize = 7 << 14;

/// The CRCs of chunks whose bytes have matched their ids.
#[derive(Default)]
pub(crate) struct Checksums(Mutex<HashMap<ChunkId, u64, RandomState>>);

impl Checksums {
    pub fn remember(&self, chunk: &Chunk) {
        let checksum = crc(chunk.stored());
        let mut known = self.0.lock();
        if known.len() >= MAX_CHUNKS {
            known.clear();
        }
        known.insert(chunk.id(), checksum);
    }

    /// Whether the chunk is remembered, and `stored` has its CRC.
    pub fn matches(&self, id: ChunkId, stored: &[u8]) -> bool {
        let known = self.0.lock().get(&id).copied();
        known.is_some_and(|checksum| checksum == crc(stored))
    }
}

fn crc(bytes: &[u8]) -> u64 {
    crc_fast::checksum(CrcAlgorithm::Crc64Nvme, bytes)
}
