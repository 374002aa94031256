//! A cache of files that are slow to make. Each file ends in the hash of its content, so damage is
//! detected and only costs time.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use mvm_files::{Durability, folder_of, replace};

/// The length of a cached file's content, if the file exists and matches its hash.
pub(crate) fn check(path: &Path) -> Option<u64> {
    let file = File::open(path).ok()?;
    let len = file.metadata().ok()?.len().checked_sub(blake3::OUT_LEN as u64)?;
    let mut recorded = [0; blake3::OUT_LEN];
    file.read_exact_at(&mut recorded, len).ok()?;
    (blake3::Hasher::new().update_reader(file.take(len)).ok()?.finalize() == recorded)
        .then_some(len)
}

/// The content of a cached file, if the file exists and matches its hash.
pub(crate) fn read(path: &Path) -> Option<Vec<u8>> {
    let mut content = fs::read(path).ok()?;
    let recorded = content.split_off(content.len().checked_sub(blake3::OUT_LEN)?);
    (blake3::hash(&content) == *recorded).then_some(content)
}

/// Writes `content` and its hash to `path`, atomically.
pub(crate) fn write(path: &Path, content: &[u8]) -> io::Result<()> {
    fs::create_dir_all(folder_of(path))?;
    let hash = blake3::hash(content);
    replace(path, &[content, hash.as_bytes().as_slice()].concat(), Durability::Unsynced)
}
