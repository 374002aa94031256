//! Detects a tar's compression from its first bytes, since media types and file names are often
//! wrong.

use std::fs::File;
use std::io::{self, Cursor, Read};

use flate2::read::MultiGzDecoder;

use super::header::{self, BLOCK};
use crate::error::flaw;

#[derive(PartialEq, Eq)]
enum Format {
    Tar,
    Gzip,
    Zstd,
    Unsupported(&'static str),
    Unknown,
}

/// Reads the first block, and returns its format along with the bytes that were read.
fn sniff(reader: impl Read) -> io::Result<(Format, Vec<u8>)> {
    let mut start = Vec::new();
    reader.take(BLOCK).read_to_end(&mut start)?;
    let format = match start[..] {
        // A tar starts with a name, which can look like anything.
        _ if header::is_sound(&start) => Format::Tar,
        [0x1f, 0x8b, ..] => Format::Gzip,
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Format::Zstd,
        [0xfd, b'7', b'z', b'X', b'Z', ..] => Format::Unsupported("xz"),
        [b'B', b'Z', b'h', ..] => Format::Unsupported("bzip2"),
        _ => Format::Unknown,
    };
    Ok((format, start))
}

pub(crate) fn looks_like_tar(file: &File) -> bool {
    sniff(file).is_ok_and(|(format, _)| format != Format::Unknown)
}

/// Whether the file is not compressed.
pub(super) fn is_plain(file: &File) -> io::Result<bool> {
    Ok(matches!(sniff(file)?.0, Format::Tar | Format::Unknown))
}

/// Wraps `reader` in the decoder that its first bytes call for.
pub(crate) fn decompress<'a>(mut reader: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let (format, start) = sniff(&mut reader)?;
    let reader = Cursor::new(start).chain(reader);
    Ok(match format {
        Format::Tar | Format::Unknown => Box::new(reader),
        Format::Gzip => Box::new(MultiGzDecoder::new(reader)),
        // The decoder refuses a window of more than 128 MiB.
        Format::Zstd => Box::new(zstd::Decoder::new(reader)?),
        Format::Unsupported(name) => {
            return Err(flaw(format!("it is compressed with {name}; use gzip, zstd or none")));
        }
    })
}
