//! Tells compression by content, since media types and file names are often wrong.

use std::fs::File;
use std::io::{self, Cursor, Read};

use flate2::read::MultiGzDecoder;

use super::header::{self, BLOCK};
use crate::error::flaw;

#[derive(PartialEq, Eq)]
enum Form {
    Tar,
    Gzip,
    Zstd,
    Unsupported(&'static str),
    Unknown,
}

fn sniff(reader: impl Read) -> io::Result<(Form, Vec<u8>)> {
    let mut start = Vec::new();
    reader.take(BLOCK).read_to_end(&mut start)?;
    let form = match start[..] {
        // A tar starts with a name, which can look like anything.
        _ if header::is_sound(&start) => Form::Tar,
        [0x1f, 0x8b, ..] => Form::Gzip,
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Form::Zstd,
        [0xfd, b'7', b'z', b'X', b'Z', ..] => Form::Unsupported("xz"),
        [b'B', b'Z', b'h', ..] => Form::Unsupported("bzip2"),
        _ => Form::Unknown,
    };
    Ok((form, start))
}

pub(crate) fn looks_like_tar(file: &File) -> bool {
    sniff(file).is_ok_and(|(form, _)| form != Form::Unknown)
}

pub(super) fn is_plain(file: &File) -> io::Result<bool> {
    Ok(matches!(sniff(file)?.0, Form::Tar | Form::Unknown))
}

pub(crate) fn decompress<'a>(mut reader: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let (form, start) = sniff(&mut reader)?;
    let reader = Cursor::new(start).chain(reader);
    Ok(match form {
        Form::Tar | Form::Unknown => Box::new(reader),
        Form::Gzip => Box::new(MultiGzDecoder::new(reader)),
        // It refuses a window of more than 128 MiB.
        Form::Zstd => Box::new(zstd::Decoder::new(reader)?),
        Form::Unsupported(name) => {
            return Err(flaw(format!("it is compressed with {name}; use gzip, zstd or none")));
        }
    })
}
