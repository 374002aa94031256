//! Chunks, the unit of compression, encryption and verification. A chunk is a codec byte followed
//! by up to 64 KiB of data in that codec. In an encrypted map, all of that is encrypted.

use std::cell::RefCell;
use std::io;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use zstd::bulk::{Compressor, Decompressor};

use crate::ChunkId;
use crate::crypto::Secret;
use crate::error::Flaw;

const RAW: u8 = 0;
const ZSTD: u8 = 1;
const ZSTD_LEVEL: i32 = 1;

thread_local! {
    // Setting a context up costs as much as coding a small chunk.
    static COMPRESSOR: RefCell<Compressor<'static>> = RefCell::default();
    static DECOMPRESSOR: RefCell<Decompressor<'static>> = RefCell::default();
    /// Where the pages of a chunk are joined.
    static JOINED: RefCell<Vec<u8>> = RefCell::default();
}

/// A chunk's stored bytes, which are known to match its id.
#[derive(Clone, Debug)]
pub(crate) struct Chunk {
    id: ChunkId,
    stored: Bytes,
}

/// What a reader needs of a chunk besides its location: its id, and its key if it is encrypted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ChunkRef {
    pub id: ChunkId,
    pub key: Option<Secret>,
}

/// How a writer compresses and encrypts chunks.
#[derive(Clone, Copy)]
pub(crate) struct Coding {
    pub compress: bool,
    /// The secret from which each chunk's key is derived. Without one, chunks are not encrypted.
    pub salt: Option<Secret>,
}

impl Coding {
    /// Compresses and encrypts up to `Chunk::MAX_PLAIN` bytes into a chunk.
    pub fn encode(&self, plain: &[u8]) -> (ChunkRef, Chunk) {
        assert!(plain.len() <= Chunk::MAX_PLAIN, "writers cut chunks to size");
        let mut stored = self.pack(plain);
        let key = self.salt.map(|salt| salt.seal_convergently(&mut stored));
        let id = ChunkId::of(&stored);
        (ChunkRef { id, key }, Chunk { id, stored: stored.into() })
    }

    /// Like `encode`, for pages that lie apart.
    pub fn encode_pages(&self, pages: &[Bytes]) -> (ChunkRef, Chunk) {
        JOINED.with_borrow_mut(|joined| {
            joined.clear();
            pages.iter().for_each(|page| joined.extend_from_slice(page));
            self.encode(joined)
        })
    }

    /// Returns a codec byte and the data, compressed if that is allowed and makes it shorter.
    pub fn pack(&self, plain: &[u8]) -> Vec<u8> {
        let compress = |compressor: &mut Compressor| -> io::Result<Vec<u8>> {
            compressor.set_compression_level(ZSTD_LEVEL)?;
            compressor.compress(plain)
        };
        let packed = self.compress.then(|| COMPRESSOR.with_borrow_mut(compress));
        let (codec, data) = match &packed {
            Some(Ok(packed)) if packed.len() < plain.len() => (ZSTD, &packed[..]),
            _ => (RAW, plain),
        };
        let mut bytes = Vec::with_capacity(1 + data.len() + Secret::TAG_LEN);
        bytes.push(codec);
        bytes.extend_from_slice(data);
        bytes
    }
}

impl Chunk {
    pub const MAX_PLAIN: usize = 64 << 10;
    pub const MAX_STORED: usize = 1 + Self::MAX_PLAIN + Secret::TAG_LEN;

    pub fn verify(id: ChunkId, stored: Bytes) -> Result<Self, Flaw> {
        if ChunkId::of(&stored) != id {
            return Err(Flaw::new(format!("chunk {id:.12} does not match its hash")));
        }
        Ok(Self { id, stored })
    }

    /// Decrypts and decompresses the chunk.
    pub fn decode(&self, key: Option<Secret>) -> Result<Bytes, Flaw> {
        let Some(key) = key else { return decompress(&self.stored, Self::MAX_PLAIN) };
        let opened = key.open_convergent(&self.stored);
        decompress(
            &opened.ok_or_else(|| Flaw::new("a chunk's key is wrong"))?.into(),
            Self::MAX_PLAIN,
        )
    }

    pub fn id(&self) -> ChunkId {
        self.id
    }

    pub fn stored(&self) -> &Bytes {
        &self.stored
    }
}

/// Reverses `Coding::pack`, and refuses data that would be longer than `limit`.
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
impl Coding {
    pub const PLAIN: Self = Self { compress: true, salt: None };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn incompressible_data_grows_by_a_byte_and_a_tag() {
        let mut noise = vec![0; Chunk::MAX_PLAIN];
        blake3::Hasher::new().finalize_xof().fill(&mut noise);
        for (salt, len) in
            [(None, Chunk::MAX_PLAIN + 1), (Some(Secret::random()), Chunk::MAX_STORED)]
        {
            let (reference, chunk) = Coding { compress: true, salt }.encode(&noise);
            assert_eq!(chunk.stored().len(), len);
            assert_eq!(chunk.decode(reference.key).unwrap(), noise);
        }
    }

    #[test]
    fn a_key_follows_from_the_salt_and_the_very_bytes_that_it_encrypts() {
        let [one, other] = [(); 2].map(|()| Some(Secret::random()));
        let encode = |compress, salt| Coding { compress, salt }.encode(&[7; 4096]).0;
        assert_eq!(encode(true, one), encode(true, one));
        assert_ne!(encode(true, one).key, encode(true, other).key);
        assert_ne!(encode(true, one).key, encode(false, one).key);
    }

    #[test]
    fn a_small_chunk_cannot_expand_past_the_limit() {
        let bomb = Bytes::from(Coding::PLAIN.pack(&vec![7; Chunk::MAX_PLAIN + 1]));
        assert!(bomb.len() < 100);
        let chunk = Chunk::verify(ChunkId::of(&bomb), bomb).unwrap();
        assert!(chunk.decode(None).unwrap_err().to_string().contains("within bounds"));
    }
}
