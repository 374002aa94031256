//! Decompresses kernels and modules.

use std::io::{self, Read};

/// The most that a stream may expand to. No kernel or module is anywhere near this large.
const MAX_SIZE: u64 = 1 << 30;

/// Decodes the gzip, xz or zstd stream that `bytes` starts with, and ignores what follows it.
/// Gives `None` for any other format.
pub(crate) fn decompress(bytes: &[u8]) -> io::Result<Option<Vec<u8>>> {
    let decoder: Box<dyn Read> = match bytes {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::GzDecoder::new(bytes)),
        [0xfd, b'7', b'z', b'X', b'Z', ..] => Box::new(liblzma::bufread::XzDecoder::new(bytes)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(bytes)?.single_frame()),
        _ => return Ok(None),
    };
    let mut plain = Vec::new();
    if decoder.take(MAX_SIZE).read_to_end(&mut plain)? as u64 == MAX_SIZE {
        return Err(io::Error::other("it expands to more than 1 GiB"));
    }
    Ok(Some(plain))
}
