//! The unit of compression and verification: a codec byte, then up to 64 KiB in that codec.

use std::cell::RefCell;
use std::io;

use bytes::Bytes;
use zstd::bulk::{Compressor, Decompressor};

use crate::ChunkId;
use crate::error::Flaw;

const RAW: u8 = 0;
const ZSTD: u8 = 1;
const ZSTD_LEVEL: i32 = 1;

thread_local! {
    // Setting a context up costs as much as coding a small chunk.
    static COMPRESSOR: RefCell<Compressor<'static>> = RefCell::default();
    static DECOMPRESSOR: RefCell<Decompressor<'static>> = RefCell::default();
}

/// Stored bytes that are known to match their id.
#[derive(Clone, Debug)]
pub(crate) struct Chunk {
    id: ChunkId,
    stored: Bytes,
}

impl Chunk {
    pub const MAX_PLAIN: usize = 64 << 10;
    pub const MAX_STORED: usize = Self::MAX_PLAIN + 1;

    pub fn encode(plain: &[u8]) -> Self {
        assert!(plain.len() <= Self::MAX_PLAIN, "writers cut chunks to size");
        let stored = compress(plain);
        Self { id: ChunkId::of(&stored), stored: stored.into() }
    }

    pub fn verify(id: ChunkId, stored: Bytes) -> Result<Self, Flaw> {
        if ChunkId::of(&stored) != id {
            return Err(Flaw::new(format!("chunk {id:.12} does not match its hash")));
        }
        Ok(Self { id, stored })
    }

    pub fn decode(&self) -> Result<Bytes, Flaw> {
        decompress(&self.stored, Self::MAX_PLAIN)
    }

    pub fn id(&self) -> ChunkId {
        self.id
    }

    pub fn stored(&self) -> &Bytes {
        &self.stored
    }
}

/// Gives a codec byte and the shorter of the two codings.
pub(crate) fn compress(plain: &[u8]) -> Vec<u8> {
    let packed = COMPRESSOR.with_borrow_mut(|compressor| -> io::Result<Vec<u8>> {
        compressor.set_compression_level(ZSTD_LEVEL)?;
        compressor.compress(plain)
    });
    match packed {
        Ok(packed) if packed.len() < plain.len() => [&[ZSTD], &packed[..]].concat(),
        _ => [&[RAW], plain].concat(),
    }
}

pub(crate) fn decompress(stored: &Bytes, limit: usize) -> Result<Bytes, Flaw> {
    match stored.split_first() {
        Some((&RAW, plain)) if plain.len() <= limit => Ok(stored.slice(1..)),
        Some((&ZSTD, packed)) => {
            let size = zstd::zstd_safe::get_frame_content_size(packed).ok().flatten();
            let size = size.and_then(|size| usize::try_from(size).ok()).filter(|&n| n <= limit);
            let size =
                size.ok_or_else(|| Flaw::new("compressed data has no size within bounds"))?;
            DECOMPRESSOR
                .with_borrow_mut(|decompressor| decompressor.decompress(packed, size))
                .map(Bytes::from)
                .map_err(|cause| Flaw::new(format!("it does not decompress ({cause})")))
        }
        _ => Err(Flaw::new("it has an unknown codec, or is too long")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn incompressible_data_grows_by_one_byte() {
        let mut noise = vec![0; Chunk::MAX_PLAIN];
        blake3::Hasher::new().finalize_xof().fill(&mut noise);
        let chunk = Chunk::encode(&noise);
        assert_eq!(chunk.stored().len(), Chunk::MAX_STORED);
        assert_eq!(chunk.decode().unwrap(), noise);
    }

    #[test]
    fn a_small_chunk_cannot_expand_past_the_limit() {
        let bomb = Bytes::from(compress(&vec![7; Chunk::MAX_PLAIN + 1]));
        assert!(bomb.len() < 100);
        let chunk = Chunk::verify(ChunkId::of(&bomb), bomb).unwrap();
        assert!(chunk.decode().unwrap_err().to_string().contains("within bounds"));
    }
}
