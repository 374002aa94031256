//! Writes initramfs archives, in cpio's "newc" format.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::{env, fs};

use cpio::newc::{self, Builder, ModeFileType};

use crate::{Error, Module};

/// An uncompressed archive for the kernel to unpack as its first root. The same files always give
/// the same bytes.
#[derive(Default)]
pub struct Initramfs {
    /// The content of each path, or `None` for a folder. The paths are sorted, so each folder
    /// precedes what it holds.
    entries: BTreeMap<String, Option<Vec<u8>>>,
}

impl Initramfs {
    /// An archive with this machine's `/bin/busybox`, which runs `script` as `/init`.
    pub fn with_busybox(script: &str) -> Result<Self, Error> {
        let mut archive = Self::default();
        archive.add("bin/busybox", static_busybox().ok_or(Error::NoBusybox)?);
        archive.add("init", script.as_bytes().to_vec());
        Ok(archive)
    }

    /// Adds an executable file, owned by root, and the folders above it.
    pub fn add(&mut self, path: &str, bytes: Vec<u8>) {
        for (end, _) in path.match_indices('/') {
            self.entries.insert(path[..end].to_owned(), None);
        }
        self.entries.insert(path.to_owned(), Some(bytes));
    }

    /// Adds modules to `folder`, under names that sort in the order given, which is the order to
    /// load them in.
    pub fn add_modules(&mut self, folder: &str, modules: Vec<Module>) {
        for (index, module) in modules.into_iter().enumerate() {
            self.add(&format!("{folder}/{index:02}-{}.ko", module.name), module.bytes);
        }
    }

    pub fn write_to(&self, mut target: impl Write) -> io::Result<()> {
        for (inode, (path, content)) in (1..).zip(&self.entries) {
            let kind = content.as_ref().map_or(ModeFileType::Directory, |_| ModeFileType::Regular);
            let bytes = content.as_deref().unwrap_or_default();
            let len = bytes.len().try_into().map_err(io::Error::other)?;
            let entry = Builder::new(path).ino(inode).mode(0o755).set_mode_file_type(kind);
            let mut entry = entry.write(&mut target, len);
            entry.write_all(bytes)?;
            entry.finish()?;
        }
        newc::trailer(target)?.flush()
    }
}

/// Finds a statically linked busybox. Debian's two busybox packages install to the same path, and
/// only one of them runs without a libc.
fn static_busybox() -> Option<Vec<u8>> {
    const LOADER: &[u8] = b"/ld-linux";
    let is_static =
        |program: &Vec<u8>| !program.windows(LOADER.len()).take(4096).any(|w| w == LOADER);
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = env::split_paths(&path).chain(["/bin".into()]);
    folders.filter_map(|folder| fs::read(folder.join("busybox")).ok()).find(is_static)
}
