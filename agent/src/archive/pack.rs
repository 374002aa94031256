//! Writes a file, a folder or a whole root file system as a tar archive.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::sys::stat::{major, minor};
use tar::{Builder, EntryType, Header};

use super::ITEM;
use crate::Context;
use mvm_wire::stream::MAX_DATA;

/// Files in /proc and /sys report this size or zero, whatever they hold. So a file of up to this
/// size is read to its end to find its real length.
const PSEUDO_FILE_SIZE: u64 = 4096;
/// The most that is read from such a file.
const MAX_PSEUDO_FILE_BYTES: u64 = 16 << 20;

/// Writes one archive.
struct Packer<'a, W: Write> {
    tar: Builder<BufWriter<W>>,
    /// Whether to keep what only an image needs: device nodes, FIFOs and extended attributes.
    is_image: bool,
    /// Paths to leave out if they are empty or links.
    omitted: &'a [PathBuf],
    /// The first name under which each file with several links was packed, by device and inode.
    hard_links: HashMap<(u64, u64), PathBuf>,
}

/// Packs a file or a folder for `cp`. If `source` is a symbolic link, it is followed. Links inside
/// a folder are packed as links.
pub fn pack(source: &Path, target: impl Write) -> io::Result<()> {
    let metadata = source.metadata().context(format_args!("read {}", source.display()))?;
    if !metadata.is_dir() && !metadata.is_file() {
        return Err(io::Error::other(format!(
            "{} is neither a file nor a folder",
            source.display()
        )));
    }
    Packer::new(target, false, &[]).run(source, Path::new(ITEM), &metadata)
}

/// Packs a whole root file system for an image. Each path in `omitted` is left out if it is empty
/// or a link.
pub(crate) fn pack_root(root: &Path, omitted: &[PathBuf], target: impl Write) -> io::Result<()> {
    Packer::new(target, true, omitted).run(root, Path::new("."), &root.metadata()?)
}

impl<'a, W: Write> Packer<'a, W> {
    fn new(target: W, is_image: bool, omitted: &'a [PathBuf]) -> Self {
        let tar = Builder::new(BufWriter::with_capacity(MAX_DATA, target));
        Self { tar, is_image, omitted, hard_links: HashMap::new() }
    }

    /// Packs `source` and everything below it, depth first, and finishes the archive.
    fn run(mut self, source: &Path, name: &Path, metadata: &Metadata) -> io::Result<()> {
        let mut pending = vec![(source.to_owned(), name.to_owned(), metadata.clone())];
        while let Some((path, name, metadata)) = pending.pop() {
            let shown = if self.is_image {
                Path::new("/").join(&name).components().collect()
            } else {
                path.clone()
            };
            let children = self
                .add(&path, &name, &metadata)
                .context(format_args!("copy {}", shown.display()))?;
            for (child, metadata) in children.into_iter().rev() {
                pending.push((path.join(&child), name.join(&child), metadata));
            }
        }
        self.tar.into_inner()?.flush()
    }

    /// Adds one entry to the archive. For a folder, it returns the children that are still to be
    /// added.
    fn add(
        &mut self,
        path: &Path,
        name: &Path,
        metadata: &Metadata,
    ) -> io::Result<Vec<(PathBuf, Metadata)>> {
        let kind = metadata.file_type();
        let is_special = kind.is_char_device() || kind.is_block_device() || kind.is_fifo();
        if kind.is_socket() || is_special && !self.is_image || self.is_omitted(path) {
            return Ok(Vec::new());
        }
        let mut header = Header::new_gnu();
        header.set_metadata(metadata);
        header.set_size(0);
        if !kind.is_dir() && metadata.nlink() > 1 {
            match self.hard_links.entry((metadata.dev(), metadata.ino())) {
                Entry::Vacant(first) => drop(first.insert(name.to_owned())),
                Entry::Occupied(first) => {
                    header.set_entry_type(EntryType::Link);
                    return self
                        .tar
                        .append_link(&mut header, name, first.get())
                        .map(|()| Vec::new());
                }
            }
        }
        if self.is_image {
            self.add_attributes(path)?;
        }
        if kind.is_symlink() {
            // `append_link` would normalise the target, so use it only if the target is too long
            // for the header.
            let target = fs::read_link(path)?;
            match header.set_link_name_literal(target.as_os_str().as_encoded_bytes()) {
                Ok(()) => self.tar.append_data(&mut header, name, io::empty())?,
                Err(_) => self.tar.append_link(&mut header, name, target)?,
            }
        } else if kind.is_file() && metadata.len() <= PSEUDO_FILE_SIZE {
            let mut content = Vec::new();
            if File::open(path)?.take(MAX_PSEUDO_FILE_BYTES).read_to_end(&mut content)? as u64
                == MAX_PSEUDO_FILE_BYTES
            {
                return Err(io::Error::other("it is far longer than its size says"));
            }
            header.set_size(content.len() as u64);
            self.tar.append_data(&mut header, name, &content[..])?;
        } else if kind.is_file() {
            header.set_size(metadata.len());
            let mut content = File::open(path)?.take(metadata.len());
            self.tar.append_data(&mut header, name, &mut content)?;
            if content.limit() > 0 {
                return Err(io::Error::other("it is shorter than its size says"));
            }
        } else {
            header
                .set_device_major(major(metadata.rdev()).try_into().map_err(io::Error::other)?)?;
            header
                .set_device_minor(minor(metadata.rdev()).try_into().map_err(io::Error::other)?)?;
            self.tar.append_data(&mut header, name, io::empty())?;
        }
        if kind.is_dir() { entries(path) } else { Ok(Vec::new()) }
    }

    /// Whether `path` is listed in `omitted`, and holds nothing but other omitted paths.
    fn is_omitted(&self, path: &Path) -> bool {
        let is_empty = || match path.symlink_metadata() {
            Ok(file) if file.is_dir() => entries(path)
                .is_ok_and(|all| all.iter().all(|(name, _)| self.is_omitted(&path.join(name)))),
            file => file.is_ok_and(|file| file.is_symlink() || file.len() == 0),
        };
        self.omitted.iter().any(|omitted| omitted == path) && is_empty()
    }

    /// Adds a PAX header with the extended attributes of `path`, for the entry that follows.
    fn add_attributes(&mut self, path: &Path) -> io::Result<()> {
        let mut records = Vec::new();
        for name in xattr::list(path)? {
            let key = name
                .to_str()
                .ok_or_else(|| io::Error::other("an attribute's name is not UTF-8"))?;
            records.extend(
                xattr::get(path, &name)?.map(|value| (format!("SCHILY.xattr.{key}"), value)),
            );
        }
        self.tar.append_pax_extensions(records.iter().map(|(key, value)| (&key[..], &value[..])))
    }
}

/// The entries of a folder, sorted by name.
fn entries(folder: &Path) -> io::Result<Vec<(PathBuf, Metadata)>> {
    let entry = |entry: io::Result<fs::DirEntry>| {
        entry.and_then(|entry| Ok((PathBuf::from(entry.file_name()), entry.metadata()?)))
    };
    let mut entries: Vec<_> = fs::read_dir(folder)?.map(entry).collect::<io::Result<_>>()?;
    entries.sort_by(|a, b| a.0.cmp(&b.0));
    Ok(entries)
}
