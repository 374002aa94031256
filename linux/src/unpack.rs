//! Extracts the ELF kernel from a bzImage and caches it, so that no guest spends its boot on
//! decompression.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::cache;
use crate::compression::decompress;

const MAX_PAYLOAD: u32 = 256 << 20;

/// The path of `kernel`'s ELF form in the folder `cache`, which is written if need be. Returns
/// `None` if the kernel is no bzImage, or is compressed in a way that only its own boot code can
/// undo.
pub fn cached_elf(kernel: &File, cache: &Path) -> io::Result<Option<PathBuf>> {
    let Some(payload) = payload(kernel) else { return Ok(None) };
    let path = cache.join(blake3::hash(&payload).to_hex().as_str());
    if cache::check(&path).is_some() {
        return Ok(Some(path));
    }
    let Some(elf) = decompress(&payload)? else { return Ok(None) };
    // The cache appends a hash, which an ELF loader never looks at.
    cache::write(&path, &elf)?;
    Ok(Some(path))
}

/// Whether the file has the magic word of the x86 boot protocol's setup header.
pub fn is_bzimage(kernel: &File) -> bool {
    let mut magic = [0; 4];
    kernel.read_exact_at(&mut magic, 0x202).is_ok() && magic == *b"HdrS"
}

/// Reads the compressed kernel out of a bzImage. The offsets are those of the x86 boot protocol's
/// setup header.
fn payload(kernel: &File) -> Option<Vec<u8>> {
    let mut header = [0; 0x250];
    kernel.read_exact_at(&mut header, 0).ok()?;
    let word = |offset: usize| header[offset..].first_chunk().copied().map(u32::from_le_bytes);
    let (setup_sectors, offset, len) = (header[0x1f1], word(0x248)?, word(0x24c)?);
    if !is_bzimage(kernel) || len > MAX_PAYLOAD {
        return None;
    }
    let mut payload = vec![0; len as usize];
    let start = (u64::from(setup_sectors) + 1) * 512 + u64::from(offset);
    kernel.read_exact_at(&mut payload, start).ok().map(|()| payload)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::Read;

    use super::*;

    const ELF: &[u8] = b"\x7fELF and so on";

    /// The kernel's build appends the plain size to the compressed stream.
    fn bzimage(compressed: &[u8]) -> File {
        let payload = [compressed, &[14, 0, 0, 0]].concat();
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(&[1], 0x1f1).unwrap();
        file.write_all_at(b"HdrS", 0x202).unwrap();
        file.write_all_at(&16u32.to_le_bytes(), 0x248).unwrap();
        file.write_all_at(&u32::try_from(payload.len()).unwrap().to_le_bytes(), 0x24c).unwrap();
        file.write_all_at(&payload, 1024 + 16).unwrap();
        file
    }

    #[test]
    fn each_compression_that_distributions_use_is_undone() {
        let mut gzip = Vec::new();
        flate2::read::GzEncoder::new(ELF, Default::default()).read_to_end(&mut gzip).unwrap();
        let cache = tempfile::tempdir().unwrap();
        for packed in
            [gzip, liblzma::encode_all(ELF, 1).unwrap(), zstd::encode_all(ELF, 1).unwrap()]
        {
            let path = cached_elf(&bzimage(&packed), cache.path()).unwrap().unwrap();
            assert_eq!(&fs::read(path).unwrap()[..ELF.len()], ELF);
        }
        assert_eq!(cached_elf(&bzimage(b"\x89LZO"), cache.path()).unwrap(), None);
    }

    #[test]
    fn a_damaged_cache_entry_is_made_again() {
        let (kernel, cache) =
            (bzimage(&zstd::encode_all(ELF, 1).unwrap()), tempfile::tempdir().unwrap());
        let path = cached_elf(&kernel, cache.path()).unwrap().unwrap();
        let good = fs::read(&path).unwrap();
        fs::write(&path, [b"X", &good[1..]].concat()).unwrap();
        assert_eq!(fs::read(cached_elf(&kernel, cache.path()).unwrap().unwrap()).unwrap(), good);
    }
}
