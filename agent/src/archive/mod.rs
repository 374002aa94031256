//! Files as a tar, for `cp` in both directions and for `image commit`.
//!
//! An archive for `cp` has one entry at its top, named `item`. What that is called once unpacked is
//! for the caller to say, never for the side that packed it.

mod pack;
mod unpack;

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub use self::pack::pack;
pub(crate) use self::pack::pack_root;
pub use self::unpack::unpack;

const ITEM: &str = "item";

/// What a copy of `source` is called inside a folder. `None` is for `FOLDER/.` and its like, which
/// stand for what the folder holds.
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
        unpack(&archive[..], target, name_of(source).as_deref())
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
        let _ = unpack(&archive(&[("item/../../../outside/a", None)])[..], &target, None);
        let _ =
            unpack(&archive(&[("item/l", Some(&outside)), ("item/l/b", None)])[..], &target, None);
        assert!(
            unpack(&archive(&[("item/c", None), ("item/d", None)])[..700], &target, None).is_err()
        );
        assert_eq!(names(&target), [""; 0]);
        // A link that one copy leaves must not lead the next astray.
        unpack(&archive(&[("item/l", Some(&outside))])[..], &target, None).unwrap();
        assert!(unpack(&archive(&[("item/l/e", None)])[..], &target, None).is_err());
        assert_eq!(names(&outside), [""; 0]);
    }
}
