//! Files as the SDKs see them, and the steps on files that several routes share.

use std::collections::BTreeMap;
use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use serde_json::{Value, json};

use crate::error::{Code, Error, Result};
use crate::users::{Database, GROUP, PASSWD};

/// The extended attributes that hold a file's metadata.
pub(crate) const METADATA_PREFIX: &str = "user.e2b.";
const MAX_LISTED: usize = 100_000;
/// The end of the year 9999, after which RFC 3339 has no form.
const LAST_SECOND: u64 = 253_402_300_799;

/// The names of the owners and groups.
pub(crate) struct Names([Database; 2]);

impl Names {
    pub fn read() -> Self {
        Self([PASSWD, GROUP].map(Database::read))
    }

    /// The `EntryInfo` of a file. A link has the type and the mode of its target, if that exists.
    pub fn describe(&self, path: &Path) -> Result<Value> {
        let own = path.symlink_metadata().map_err(Error::at(path))?;
        let target = own.is_symlink().then(|| path.canonicalize().or_else(|_| path.read_link()));
        let followed =
            if own.is_symlink() { path.metadata().unwrap_or(own.clone()) } else { own.clone() };
        let kind = match &followed {
            it if it.is_dir() => "FILE_TYPE_DIRECTORY",
            it if it.is_symlink() => "FILE_TYPE_SYMLINK",
            _ => "FILE_TYPE_FILE",
        };
        Ok(json!({
            "name": name_of(path),
            "type": kind,
            "path": path.to_string_lossy(),
            "size": own.len().to_string(),
            "mode": followed.mode() & 0o777,
            "permissions": permissions(&own),
            "owner": self.0[0].name_of(own.uid()),
            "group": self.0[1].name_of(own.gid()),
            "modifiedTime": timestamp(own.mtime(), own.mtime_nsec()),
            "symlinkTarget": target.transpose()?.as_deref().map(Path::to_string_lossy),
            "metadata": metadata_of(path),
        }))
    }
}

pub(crate) fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned()
}

pub(crate) fn timestamp(seconds: i64, nanoseconds: i64) -> String {
    let seconds = u64::try_from(seconds).unwrap_or(0).min(LAST_SECOND);
    let time = UNIX_EPOCH + Duration::new(seconds, nanoseconds.try_into().unwrap_or(0));
    humantime::format_rfc3339_micros(time).to_string()
}

/// As `ls -l` shows them.
fn permissions(file: &Metadata) -> String {
    let kind = if file.is_dir() {
        'd'
    } else if file.is_symlink() {
        'l'
    } else {
        '-'
    };
    let bits = "rwxrwxrwx".chars().zip((0..9).rev());
    [kind]
        .into_iter()
        .chain(bits.map(|(letter, bit)| if file.mode() >> bit & 1 == 1 { letter } else { '-' }))
        .collect()
}

pub(crate) fn metadata_of(path: &Path) -> BTreeMap<String, String> {
    let read = |name: std::ffi::OsString| {
        let key = name.to_str()?.strip_prefix(METADATA_PREFIX)?.to_owned();
        Some((key, String::from_utf8_lossy(&xattr::get_deref(path, &name).ok()??).into_owned()))
    };
    xattr::list_deref(path).into_iter().flatten().filter_map(read).collect()
}

/// The paths in a folder, down to `depth` levels. Each folder's are sorted, and follow it.
pub(crate) fn list(folder: &Path, depth: u32) -> Result<Vec<PathBuf>> {
    let (mut found, mut pending) = (Vec::new(), vec![(folder.to_owned(), 0)]);
    while let Some((path, level)) = pending.pop() {
        if level < depth.max(1) && (level == 0 || !path.is_symlink() && path.is_dir()) {
            let entries = match fs::read_dir(&path) {
                Err(error) if level > 0 && error.kind() == ErrorKind::NotFound => continue,
                entries => entries.map_err(Error::at(&path))?,
            };
            let mut inner =
                Vec::from_iter(entries.flatten().take(MAX_LISTED + 1).map(|it| it.path()));
            inner.sort();
            pending.extend(inner.into_iter().rev().map(|path| (path, level + 1)));
        }
        found.extend((level > 0).then_some(path));
        if found.len() + pending.len() > MAX_LISTED {
            return Err(
                Code::OutOfRange.error(format!("a listing has at most {MAX_LISTED} entries"))
            );
        }
    }
    Ok(found)
}

/// Makes a folder and those above it. The new ones belong to `owner`.
pub(crate) fn create_folders(path: &Path, (uid, gid): (u32, u32)) -> Result<()> {
    let missing = Vec::from_iter(path.ancestors().take_while(|folder| !folder.exists()));
    let create = |folder: &Path| match fs::create_dir(folder) {
        // Another request may be making it too.
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        created => created.and_then(|()| chown(folder, Some(uid), Some(gid))),
    };
    missing.into_iter().rev().try_for_each(|folder| create(folder).map_err(Error::at(folder)))
}

/// Removes a file, or a folder with all that it holds.
pub(crate) fn remove(path: &Path) -> io::Result<()> {
    if path.symlink_metadata()?.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
}
