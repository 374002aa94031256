//! Packs and unpacks tar archives, for `mvm cp` in both directions and for `mvm image commit`.
//!
//! An archive for `cp` has one top-level entry, named `item`. The side that unpacks the archive
//! chooses the real name, so an untrusted guest cannot choose it.

mod pack;
mod unpack;

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub use self::pack::pack;
pub(crate) use self::pack::pack_root;
pub use self::unpack::{Links, unpack};

const ITEM: &str = "item";

/// The name that a copy of `source` gets inside a target folder. It is `None` for a path such as
/// `FOLDER/.`, which means the folder's contents.
pub fn name_of(source: &Path) -> Option<PathBuf> {
    let is_content = source.as_os_str().as_bytes().ends_with(b"/.");
    source.file_name().filter(|_| !is_content).map(PathBuf::from)
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::io;
    use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

    use super::*;

    fn copy(source: &Path, target: &Path) -> io::Result<()> {
        let mut archive = Vec::new();
        pack(source, &mut archive)?;
        unpack(&archive[..], target, name_of(source).as_deref(), Links::AreFollowed)
    }

    fn names(folder: &Path) -> Vec<String> {
        let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name());
        let mut names: Vec<String> = entries.map(|name| name.into_string().unwrap()).collect();
        names.sort();
        names
    }

    #[test]
    fn targets_mean_what_they_do_to_cp() {
        let root = tempfile::tempdir().unwrap();
        let at = |path: &str| root.path().join(path);
        let long = "n".repeat(200);
        fs::create_dir_all(at("from/sub")).unwrap();
        fs::create_dir_all(at("to/sub")).unwrap();
        fs::write(at("to/sub/kept"), "").unwrap();
        fs::write(at("from/sub").join(&long), "text").unwrap();
        fs::set_permissions(at("from/sub").join(&long), Permissions::from_mode(0o4751)).unwrap();
        symlink(format!("/{long}"), at("from/link")).unwrap();

        copy(&at("from"), &at("new")).unwrap();
        copy(&at("from"), &at("to")).unwrap();
        copy(&at("from/."), &at("to")).unwrap();
        copy(&at("from/sub").join(&long), &at("file")).unwrap();
        assert_eq!(names(root.path()), ["file", "from", "new", "to"]);
        assert_eq!(names(&at("new")), ["link", "sub"]);
        assert_eq!(names(&at("to")), ["from", "link", "sub"]);
        assert_eq!(names(&at("to/sub")), ["kept", &long]);
        assert_eq!(fs::read_link(at("to/link")).unwrap(), Path::new("/").join(&long));
        assert_eq!(fs::read_to_string(at("file")).unwrap(), "text");
        assert_eq!(at("file").metadata().unwrap().mode() & 0o7777, 0o751);

        for (source, target) in
            [("from", "file"), ("file", "absent/"), ("file", "absent/x"), ("absent", "x")]
        {
            assert!(copy(&at(source), &at(target)).is_err(), "{source} to {target}");
        }
        assert_eq!(names(root.path()), ["file", "from", "new", "to"]);
    }

    #[test]
    fn what_exists_is_written_into_and_a_conflict_changes_nothing() {
        let root = tempfile::tempdir().unwrap();
        let at = |path: &str| root.path().join(path);
        ["from/lib", "to/usr"].into_iter().for_each(|path| fs::create_dir_all(at(path)).unwrap());
        ["from/a", "from/lib/x", "from/z", "private"]
            .into_iter()
            .for_each(|path| fs::write(at(path), path).unwrap());
        fs::set_permissions(at("private"), Permissions::from_mode(0o600)).unwrap();
        symlink("private", at("link")).unwrap();
        symlink("a//b/./c", at("from/odd")).unwrap();
        copy(Path::new("/proc/version"), &at("link")).unwrap();
        assert_eq!(fs::read(at("private")).unwrap(), fs::read("/proc/version").unwrap());
        assert!(
            at("link").is_symlink() && at("private").metadata().unwrap().mode() & 0o777 == 0o600
        );

        nix::unistd::mkfifo(&at("pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| copy(&at("from/a"), &at("pipe")).unwrap());
            assert_eq!(fs::read_to_string(at("pipe")).unwrap(), "from/a");
        });

        fs::write(at("to/lib"), "").unwrap();
        assert!(copy(&at("from/."), &at("to")).is_err());
        assert_eq!(names(&at("to")), ["lib", "usr"]);
        fs::remove_file(at("to/lib")).and_then(|()| symlink("usr", at("to/lib"))).unwrap();
        copy(&at("from/."), &at("to")).unwrap();
        assert_eq!(names(&at("to/usr")), ["x"]);
        assert_eq!(fs::read_link(at("to/odd")).unwrap().as_os_str(), "a//b/./c");
    }

    #[test]
    fn an_endless_name_is_refused() {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(tar::EntryType::GNULongName);
        header.set_size(1 << 40);
        header.set_cksum();
        let (archive, target) = (
            io::Read::chain(&header.as_bytes()[..], io::repeat(b'n')),
            tempfile::tempdir().unwrap(),
        );
        let error = unpack(archive, target.path(), None, Links::AreReplaced).unwrap_err();
        assert!(error.to_string().ends_with("headers are too long"), "{error}");
    }

    #[test]
    fn an_archive_writes_nothing_outside_its_target_nor_when_it_is_cut_off() {
        let root = tempfile::tempdir().unwrap();
        let (outside, target) = (root.path().join("outside"), root.path().join("target"));
        [&outside, &target].into_iter().for_each(|folder| fs::create_dir(folder).unwrap());
        let archive = |entries: &[(&str, Option<&Path>)]| {
            let mut tar = tar::Builder::new(Vec::new());
            for (path, link) in entries {
                let mut header = tar::Header::new_gnu();
                header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
                header.set_size(0);
                if let Some(link) = link {
                    header.set_entry_type(tar::EntryType::Symlink);
                    header.set_link_name(link).unwrap();
                }
                header.set_cksum();
                tar.append(&header, io::empty()).unwrap();
            }
            tar.into_inner().unwrap()
        };
        let _ = unpack(
            &archive(&[("item/../../../outside/a", None)])[..],
            &target,
            None,
            Links::AreReplaced,
        );
        let _ = unpack(
            &archive(&[("item/l", Some(&outside)), ("item/l/b", None)])[..],
            &target,
            None,
            Links::AreReplaced,
        );
        assert!(
            unpack(
                &archive(&[("item/c", None), ("item/d", None)])[..700],
                &target,
                None,
                Links::AreReplaced
            )
            .is_err()
        );
        assert_eq!(names(&target), [""; 0]);
        // A link that one copy leaves must not lead the next astray.
        unpack(&archive(&[("item/l", Some(&outside))])[..], &target, None, Links::AreReplaced)
            .unwrap();
        assert!(
            unpack(&archive(&[("item/l/e", None)])[..], &target, None, Links::AreReplaced).is_err()
        );
        assert_eq!(names(&outside), [""; 0]);
    }
}
