//! Fills the jail's folder, and makes it the root of this process.

use std::fs::{self, File, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use nix::sys::stat::{Mode, SFlag, mknod, umask};
use nix::unistd::{chdir, chroot, pivot_root};

use crate::process::loaded_libraries;

/// The jail's folder for sockets and temporary files.
pub(crate) const RUN: &str = "/run";
/// The jail gets those of these devices that the host has.
const DEVICES: [&str; 5] =
    ["/dev/kvm", "/dev/net/tun", "/dev/null", "/dev/urandom", "/dev/userfaultfd"];
const VMM: &str = "mvm-vmm";
const NONE: Option<&str> = None;

/// The program that is to run in the jail.
pub(crate) struct Program {
    /// Its file's name as it was given, by which callers find the jail.
    pub name: String,
    path: PathBuf,
}

impl Program {
    pub fn find(given: &Path) -> Result<Self> {
        let path = given.canonicalize().ok().filter(|path| path.is_file());
        let name = given.file_name().and_then(|name| name.to_str()).map(str::to_owned);
        let (path, name) =
            path.zip(name).with_context(|| format!("{} is no file", given.display()))?;
        Ok(Self { name, path })
    }

    pub fn is_mvm(&self) -> bool {
        self.path.ends_with("mvm") || std::env::current_exe().is_ok_and(|own| own == self.path)
    }

    /// The host's files that the program needs, each with its path in the jail. mvm needs its VMM, and
    /// the libraries that this process has loaded too.
    fn files(&self) -> Vec<(PathBuf, PathBuf)> {
        let mut files = vec![(self.path.clone(), Path::new("/").join(&self.name))];
        if self.is_mvm() {
            files.push((self.path.with_file_name(VMM), Path::new("/").join(VMM)));
            files.extend(loaded_libraries().into_iter().map(|path| (path.clone(), path)));
        }
        files
    }
}

/// Only the root folder, `RUN` and the devices belong to `owner`. The program's files are mounted
/// read-only, in a mount namespace that ends with the jail. Returns the file for the pid, since root must
/// open nothing in the jail once `owner` can change it.
pub(crate) fn enter(folder: &Path, program: &Program, (uid, gid): (u32, u32)) -> Result<File> {
    let old_umask = umask(Mode::from_bits_truncate(0o022));
    fs::create_dir_all(folder)?;
    // An earlier VM with this id must not change the folder while root works in it.
    chown(folder, Some(0), Some(0))?;
    fs::set_permissions(folder, Permissions::from_mode(0o700))?;
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE)?;
    mount(Some(folder), folder, NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE)?;
    for (source, inside) in program.files() {
        let bind = || {
            let target = clear_place(folder, &inside)?;
            File::create_new(&target)?;
            mount(Some(&source), &target, NONE, MsFlags::MS_BIND, NONE)?;
            let flags =
                MsFlags::MS_BIND | MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY | MsFlags::MS_NOSUID;
            Ok::<_, anyhow::Error>(mount(NONE, &target, NONE, flags, NONE)?)
        };
        bind().with_context(|| format!("cannot add {}", source.display()))?;
    }
    for (path, device) in DEVICES.iter().filter_map(|&it| Some((it, fs::metadata(it).ok()?))) {
        let target = clear_place(folder, path.as_ref())?;
        mknod(&target, SFlag::S_IFCHR, Mode::S_IRUSR | Mode::S_IWUSR, device.rdev())
            .with_context(|| format!("cannot make {path}"))?;
        chown(target, Some(uid), Some(gid))?;
    }
    for inside in ["/proc", RUN] {
        let path = folder.join(&inside[1..]);
        ensure!(!path.is_symlink(), "{} is a link; remove the old jail", path.display());
        fs::create_dir_all(path)?;
    }
    let pid_file =
        File::create_new(clear_place(folder, format!("/{}.pid", program.name).as_ref())?)?;
    chdir(folder)?;
    match pivot_root(".", ".") {
        Ok(()) => umount2(".", MntFlags::MNT_DETACH),
        // A host that runs from its initramfs has no root to pivot from.
        Err(Errno::EINVAL) => chroot("."),
        Err(errno) => Err(errno),
    }?;
    chdir("/")?;
    [RUN, "/"].into_iter().try_for_each(|path| chown(path, Some(uid), Some(gid)))?;
    umask(old_umask);
    Ok(pid_file)
}

/// Whether `folder` is the root of a process.
pub(crate) fn is_in_use(folder: &Path) -> Result<bool> {
    let identity = |path: &Path| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
    let Some(own) = identity(folder) else { return Ok(false) };
    Ok(fs::read_dir("/proc")?.flatten().any(|it| identity(&it.path().join("root")) == Some(own)))
}

/// Makes the folders above a file of the jail, removes an old file there, and returns its path on the
/// host. It follows no link that an earlier VM may have left.
fn clear_place(root: &Path, inside: &Path) -> Result<PathBuf> {
    let mut path = root.to_owned();
    for name in inside.iter().skip(1) {
        if !path.is_symlink() && !path.exists() {
            fs::create_dir(&path)?;
        }
        let found = path.symlink_metadata()?;
        let is_roots = found.is_dir() && found.uid() == 0 && name != "..";
        ensure!(is_roots, "{} is no folder of root's; remove the old jail", path.display());
        path.push(name);
    }
    match fs::remove_file(&path) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
        _ => Ok(path),
    }
}
