//! Fills an empty volume with the image's files at its mount path, as Docker does.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::Path;

use nix::fcntl::AT_FDCWD;
use nix::sys::stat::{Mode, SFlag, UtimensatFlags, mknod, utimensat};
use nix::sys::time::TimeSpec;

use crate::Context;

/// Makes `folder` a copy of `source` if it is missing, or with `refills`, if it is empty. A missing
/// `source` gives an empty folder. After a crash, `folder` is either as it was or a whole copy.
pub(super) fn fill(folder: &Path, source: &Path, refills: bool) -> io::Result<()> {
    let is_wanted = match fs::read_dir(folder) {
        Ok(mut entries) => refills && source.exists() && entries.next().is_none(),
        Err(error) if error.kind() == io::ErrorKind::NotFound => true,
        Err(error) => return Err(error),
    };
    if !is_wanted {
        return Ok(());
    }
    let staged = folder.with_extension("new");
    if staged.exists() {
        fs::remove_dir_all(&staged)?;
    }
    fs::create_dir_all(&staged)?;
    if source.exists() {
        copy_tree(&source.canonicalize()?, &staged)?;
    }
    let file_system = File::open(&staged)?;
    nix::unistd::syncfs(&file_system)?;
    fs::rename(staged, folder)?;
    Ok(nix::unistd::syncfs(&file_system)?)
}

/// Copies all that is in the folder `from`, and its attributes, to the existing folder `to`.
fn copy_tree(from: &Path, to: &Path) -> io::Result<()> {
    let (mut folders, mut done) = (vec![(from.to_owned(), to.to_owned(), from.metadata()?)], 0);
    let mut first_links = HashMap::new();
    while let Some((from, to, _)) = folders.get(done).cloned() {
        done += 1;
        for entry in fs::read_dir(from)? {
            let entry = entry?;
            let (from, to, metadata) =
                (entry.path(), to.join(entry.file_name()), entry.metadata()?);
            if metadata.is_dir() {
                fs::create_dir(&to)?;
                folders.push((from, to, metadata));
                continue;
            }
            if metadata.nlink() > 1 {
                match first_links.entry((metadata.dev(), metadata.ino())) {
                    Entry::Vacant(first) => drop(first.insert(to.clone())),
                    Entry::Occupied(first) => {
                        fs::hard_link(first.get(), to)?;
                        continue;
                    }
                }
            }
            copy_file(&from, &to, &metadata).context(format_args!("copy {}", from.display()))?;
        }
    }
    // Folders come last, since filling one changes its time, and would apply its default ACL.
    folders.iter().try_for_each(|(from, to, metadata)| copy_attributes(from, to, metadata))
}

/// Copies anything but a folder.
fn copy_file(from: &Path, to: &Path, metadata: &Metadata) -> io::Result<()> {
    if metadata.is_symlink() {
        symlink(fs::read_link(from)?, to)?;
    } else if metadata.is_file() {
        fs::copy(from, to)?;
    } else {
        let kind = SFlag::from_bits_truncate(metadata.mode()) & SFlag::S_IFMT;
        mknod(to, kind, Mode::empty(), metadata.rdev())?;
    }
    copy_attributes(from, to, metadata)
}

fn copy_attributes(from: &Path, to: &Path, metadata: &Metadata) -> io::Result<()> {
    // The owner comes first, since changing it clears set-id bits and file capabilities.
    lchown(to, Some(metadata.uid()), Some(metadata.gid()))?;
    if !metadata.is_symlink() {
        fs::set_permissions(to, metadata.permissions())?;
    }
    for name in xattr::list(from)? {
        xattr::get(from, &name)?.map_or(Ok(()), |value| xattr::set(to, &name, &value))?;
    }
    let time = TimeSpec::new(metadata.mtime(), metadata.mtime_nsec());
    Ok(utimensat(AT_FDCWD, to, &time, &time, UtimensatFlags::NoFollowSymlink)?)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{FileTypeExt, PermissionsExt};
    use std::time::UNIX_EPOCH;

    use super::*;

    #[test]
    fn only_an_empty_volume_is_filled_and_a_cut_off_copy_is_made_again() {
        let root = tempfile::tempdir().unwrap();
        let at = |path: &str| root.path().join(path);
        let stat = |path: &str| at(path).symlink_metadata().unwrap();
        for folder in ["image/sub", "data", "data.new/half"] {
            fs::create_dir_all(at(folder)).unwrap();
        }
        fs::write(at("image/sub/file"), "text").unwrap();
        fs::hard_link(at("image/sub/file"), at("image/same")).unwrap();
        symlink("../absent", at("image/link")).unwrap();
        nix::unistd::mkfifo(&at("image/pipe"), Mode::S_IRWXU).unwrap();
        fs::set_permissions(at("image/same"), fs::Permissions::from_mode(0o4750)).unwrap();
        fs::set_permissions(at("image"), fs::Permissions::from_mode(0o1710)).unwrap();
        File::open(at("image/sub")).unwrap().set_modified(UNIX_EPOCH).unwrap();

        fill(&at("data"), &at("image"), false).unwrap();
        assert_eq!(fs::read_dir(at("data")).unwrap().count(), 0);
        fill(&at("data"), &at("image"), true).unwrap();
        assert_eq!(fs::read_dir(at("data")).unwrap().count(), 4);
        assert_eq!([stat("data").mode(), stat("data/same").mode()], [0o41710, 0o104750]);
        assert_eq!(stat("data/same").ino(), stat("data/sub/file").ino());
        assert_eq!(fs::read_link(at("data/link")).unwrap(), Path::new("../absent"));
        assert!(stat("data/pipe").file_type().is_fifo() && stat("data/sub").mtime() == 0);

        fs::write(at("data/same"), "mine").unwrap();
        fill(&at("data"), &at("image"), true).unwrap();
        assert_eq!(fs::read_to_string(at("data/sub/file")).unwrap(), "mine");
        fill(&at("other"), &at("absent"), false).unwrap();
        assert!(stat("other").is_dir());
    }
}
