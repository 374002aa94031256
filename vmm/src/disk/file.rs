//! An overlay's file, whose sectors may be encrypted with AES-256-XTS.
//!
//! Each file has a key of its own. The VMM reads and writes only as many bytes as its disk has, so
//! the daemon can keep the key after them, encrypted in turn.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;

use aes::Aes256;
use aes::cipher::KeyInit;
use mvm_wire::Fd;
use serde::{Deserialize, Serialize};
use xts_mode::{Xts128, get_tweak_default};

use crate::memory::PageSet;

const SECTOR: usize = 512;

/// The two AES keys of one overlay: for the data, and for the tweak.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct OverlayKey([[u8; 32]; 2]);

impl OverlayKey {
    pub fn random() -> io::Result<Self> {
        let mut halves = [[0; 32]; 2];
        getrandom::fill(halves.as_flattened_mut())?;
        Ok(Self(halves))
    }
}

/// An open overlay, which encrypts and decrypts if it has a key.
pub struct OverlayFile {
    pub(super) file: File,
    cipher: Option<Xts128<Aes256>>,
}

impl OverlayFile {
    pub fn new(file: Fd, key: Option<OverlayKey>) -> io::Result<Self> {
        let cipher = |OverlayKey([data, tweak])| {
            Xts128::new(Aes256::new(&data.into()), Aes256::new(&tweak.into()))
        };
        Ok(Self { file: file.into_owned()?, cipher: key.map(cipher) })
    }

    /// The file, unless it is encrypted.
    pub(super) fn plain(&self) -> Option<&File> {
        self.cipher.is_none().then_some(&self.file)
    }

    /// Reads and decrypts. The offset and the length must be whole sectors.
    pub fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let first = first_sector(offset, buffer.len())?;
        self.file.read_exact_at(buffer, offset)?;
        self.cipher.iter().for_each(|it| it.decrypt_area(buffer, SECTOR, first, get_tweak_default));
        Ok(())
    }

    /// Encrypts and writes. The offset and the length must be whole sectors.
    pub fn write(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let first = first_sector(offset, bytes.len())?;
        let Some(cipher) = &self.cipher else { return self.file.write_all_at(bytes, offset) };
        let mut bytes = bytes.to_vec();
        cipher.encrypt_area(&mut bytes, SECTOR, first, get_tweak_default);
        self.file.write_all_at(&bytes, offset)
    }

    /// Encrypts the plain content that another program, such as mke2fs, has put in the file.
    /// Returns those of the first `count` pages that hold that content.
    pub(super) fn adopt_content(&self, count: u32) -> io::Result<PageSet> {
        let pages = &PageSet::with_data_in(&self.file)? & &PageSet::from(0..count);
        for run in pages.runs(256).filter(|_| self.cipher.is_some()) {
            let (mut bytes, offset) = (vec![0; run.bytes()], run.offset() as u64);
            self.file.read_exact_at(&mut bytes, offset)?;
            self.write(&bytes, offset)?;
        }
        Ok(pages)
    }
}

fn first_sector(offset: u64, len: usize) -> io::Result<u128> {
    let is_whole = offset.is_multiple_of(SECTOR as u64) && len.is_multiple_of(SECTOR);
    Ok(is_whole.then(|| u128::from(offset / SECTOR as u64)).ok_or(ErrorKind::InvalidInput)?)
}
