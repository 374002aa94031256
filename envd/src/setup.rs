//! Gives an image what the SDKs take for granted: a user named `user`, with a home and with `sudo`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

use crate::DEFAULT_USER;
use crate::users::{Database, GROUP, PASSWD};

const FIRST_ID: u32 = 1000;
/// The SDKs run each command in a login shell, and Debian's `/etc/profile` would drop the image's `PATH`.
const PROFILE: &str = "[ -z \"${MVM_PATH-}\" ] || PATH=$MVM_PATH\nunset MVM_PATH\n";

/// It changes nothing that is there already.
pub(crate) fn prepare_image() -> io::Result<()> {
    create(Path::new("/etc/profile.d/00-mvm-path.sh"), PROFILE, 0o644)?;
    let (users, groups) = (Database::read(PASSWD), Database::read(GROUP));
    if users.id_of("root").is_none() {
        append(PASSWD, "root:x:0:0::/root:/bin/sh")?;
    }
    if users.id_of(DEFAULT_USER).is_some() {
        return Ok(());
    }
    let is_free =
        |id: &u32| users.id_of(&id.to_string()).or(groups.id_of(&id.to_string())).is_none();
    let uid = (FIRST_ID..).find(is_free).ok_or(io::ErrorKind::OutOfMemory)?;
    let (gid, home) = (groups.id_of(DEFAULT_USER), Path::new("/home").join(DEFAULT_USER));
    if gid.is_none() {
        append(GROUP, &format!("{DEFAULT_USER}:x:{uid}:"))?;
    }
    let (gid, shell) = (gid.unwrap_or(uid), crate::process::shell());
    // With `*` for a password, the user needs no entry in /etc/shadow.
    append(PASSWD, &format!("{DEFAULT_USER}:*:{uid}:{gid}::{}:{shell}", home.display()))?;
    fs::create_dir_all(&home)?;
    chown(&home, Some(uid), Some(gid))?;
    for entry in fs::read_dir("/etc/skel").into_iter().flatten().flatten() {
        let copy = home.join(entry.file_name());
        if entry.path().is_file() && !copy.exists() {
            fs::copy(entry.path(), &copy)?;
            chown(copy, Some(uid), Some(gid))?;
        }
    }
    create(
        Path::new("/etc/sudoers.d/mvm"),
        &format!("{DEFAULT_USER} ALL=(ALL:ALL) NOPASSWD: ALL\n"),
        0o440,
    )
}

/// Lets any user write to these volumes, since each sandbox's image has its own ids for its users.
pub(crate) fn open_volumes(paths: &[&str]) -> io::Result<()> {
    paths.iter().try_for_each(|path| fs::set_permissions(path, fs::Permissions::from_mode(0o777)))
}

fn create(path: &Path, text: &str, mode: u32) -> io::Result<()> {
    if !path.exists() {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::write(path, text)?;
        fs::set_permissions(path, fs::Permissions::from_mode(mode))?;
    }
    Ok(())
}

fn append(path: &str, line: &str) -> io::Result<()> {
    let is_mid_line = fs::read(path).is_ok_and(|old| old.last().is_some_and(|&last| last != b'\n'));
    let mut file = File::options().append(true).create(true).open(path)?;
    writeln!(file, "{}{line}", if is_mid_line { "\n" } else { "" })
}
