//! Reads the small text files that an operator writes.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

const MAX_SIZE: u64 = 1 << 20;

/// Reads a UTF-8 file of at most 1 MiB, without its byte order mark if it has one.
pub fn read_text(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    if File::open(path)?.take(MAX_SIZE + 1).read_to_end(&mut bytes)? as u64 > MAX_SIZE {
        return Err(io::Error::other("it is larger than the limit of 1 MiB"));
    }
    let text = str::from_utf8(&bytes).map_err(|_| io::Error::other("it is not UTF-8 text"))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
