//! Builds the guest's file systems: the image, a writable layer over it, and what containers expect.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, chroot, symlink};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags, mount, umount2};

use crate::Context;
use crate::protocol::Mount;

/// A tmpfs with what belongs to this one VM.
const OWN: &str = "/run/mvm";
const HOSTS: &str = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n";
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
const NONE: Option<&str> = None;

/// Source, mount point, type and options.
const SYSTEM: &[[&str; 4]] = &[
    ["proc", "/proc", "proc", ""],
    ["sysfs", "/sys", "sysfs", ""],
    ["devtmpfs", "/dev", "devtmpfs", "mode=755"],
    ["devpts", "/dev/pts", "devpts", "gid=5,mode=620,ptmxmode=666"],
    ["shm", "/dev/shm", "tmpfs", "mode=1777"],
    ["mqueue", "/dev/mqueue", "mqueue", ""],
    ["cgroup", "/sys/fs/cgroup", "cgroup2", ""],
    ["mvm", OWN, "tmpfs", "mode=755,size=1m"],
];

/// The paths that the image lacked, and that were made to mount something on.
#[derive(Default)]
pub(super) struct MountPoints(Vec<PathBuf>);

pub(super) fn mount_devices() -> io::Result<()> {
    fs::create_dir_all("/dev")?;
    attach("devtmpfs", Path::new("/dev"), "devtmpfs", MsFlags::empty(), "")
}

/// The file behind `/etc/NAME`. Those differ between clones, and belong in no image.
pub(super) fn own_file(name: &str) -> PathBuf {
    Path::new(OWN).join(name)
}

/// Puts a new, empty file among the VM's own, which all users can read.
pub(super) fn create_read_only(name: &str) -> io::Result<File> {
    let file = tempfile::NamedTempFile::new_in(OWN)?;
    file.as_file().set_permissions(Permissions::from_mode(0o444))?;
    Ok(file.persist(own_file(name))?)
}

/// Mounts a file over the kernel's `boot_id`, which cannot be changed, and returns it for writing.
pub(super) fn cover_boot_id() -> io::Result<File> {
    let file = create_read_only("boot_id")?;
    bind(&own_file("boot_id"), Path::new(BOOT_ID)).map(|()| file)
}

/// Leaves the initramfs, for every thread.
pub(super) fn enter(mounts: &[Mount]) -> io::Result<MountPoints> {
    ["/image", "/layer", "/root", "/proc"].into_iter().try_for_each(fs::create_dir_all)?;
    // A user namespace may mount a procfs only if there is one with nothing mounted over its files.
    // This one stays behind in the initramfs for that, since the guest's has `boot_id` covered.
    attach("proc", Path::new("/proc"), "proc", MsFlags::MS_NOSUID, "")?;
    attach("/dev/vda", Path::new("/image"), "erofs", MsFlags::MS_RDONLY, "")?;
    // Initialising the inode tables would write to all of a sparse disk.
    attach("/dev/vdb", Path::new("/layer"), "ext4", MsFlags::MS_NOATIME, "discard,noinit_itable")?;
    ["/layer/upper", "/layer/work"].into_iter().try_for_each(fs::create_dir)?;
    let top = fs::metadata("/image")?;
    chown("/layer/upper", Some(top.uid()), Some(top.gid()))?;
    fs::set_permissions("/layer/upper", top.permissions())?;
    // With these, hard links hold, folders can be renamed, and inode numbers stay as they are.
    let options = "lowerdir=/image,upperdir=/layer/upper,workdir=/layer/work,index=on,redirect_dir=on,xino=on";
    attach("overlay", Path::new("/root"), "overlay", MsFlags::MS_NOATIME, options)?;
    std::env::set_current_dir("/root")?;
    mount(Some("."), "/", NONE, MsFlags::MS_MOVE, NONE).context("enter the root")?;
    chroot(".")?;

    let mut made = MountPoints::default();
    for &[source, path, kind, options] in SYSTEM {
        made.make(Path::new(path), true)?;
        attach(source, Path::new(path), kind, MsFlags::MS_NOSUID, options)?;
    }
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}"))?;
    }
    for (name, text) in [("hostname", ""), ("hosts", HOSTS), ("resolv.conf", "")] {
        let path = Path::new("/etc").join(name);
        fs::write(own_file(name), text)?;
        // A link to where a daemon would put the file leads nowhere, until this makes that.
        let path = if path.exists() {
            path
        } else {
            fs::read_link(&path).map_or(path, |to| Path::new("/etc").join(to))
        };
        made.make(&path, false)?;
        bind(&own_file(name), &path)?;
    }
    for (letter, disk) in ('c'..).zip(mounts) {
        if let Some(path) = &disk.path {
            made.make(path, true)?;
            attach_disk(&format!("/dev/vd{letter}"), path, disk.read_only)?;
        }
    }
    Ok(made)
}

impl MountPoints {
    fn make(&mut self, path: &Path, is_folder: bool) -> io::Result<()> {
        let missing = path.ancestors().take_while(|path| !path.exists());
        self.0.extend(missing.map(Path::to_owned));
        let made = match path.parent() {
            _ if path.exists() => Ok(()),
            Some(parent) if !is_folder => {
                fs::create_dir_all(parent).and_then(|()| File::create(path).map(drop))
            }
            _ => fs::create_dir_all(path),
        };
        made.context(format_args!("create {}", path.display()))
    }

    /// Calls `read` with a view of the root that has nothing mounted in it, and with these paths
    /// as they are in that view.
    pub fn with_bare_root(
        &self,
        read: impl FnOnce(&Path, &[PathBuf]) -> io::Result<()>,
    ) -> io::Result<()> {
        // Not removed on drop, since that would reach into the root if it were still mounted.
        let view = tempfile::tempdir_in(OWN)?.keep();
        bind(Path::new("/"), &view)?;
        let paths = self.0.iter().filter_map(|path| Some(view.join(path.strip_prefix("/").ok()?)));
        let result = read(&view, &Vec::from_iter(paths));
        umount2(&view, MntFlags::MNT_DETACH)?;
        result.and(fs::remove_dir(view))
    }
}

fn attach_disk(device: &str, path: &Path, read_only: bool) -> io::Result<()> {
    let flags = MsFlags::MS_SILENT
        | MsFlags::MS_NOATIME
        | if read_only { MsFlags::MS_RDONLY } else { MsFlags::empty() };
    let known = fs::read_to_string("/proc/filesystems")?;
    let kinds: Vec<&str> = known.lines().filter_map(|line| line.strip_prefix('\t')).collect();
    // ext4 also mounts its forerunners, and knows `discard`.
    for &kind in ["ext4"].iter().chain(&kinds) {
        let options = if kind == "ext4" { "discard,noinit_itable" } else { "" };
        match mount(Some(device), path, Some(kind), flags, Some(options)) {
            Err(Errno::EINVAL) => {}
            other => return other.context(format_args!("mount a disk on {}", path.display())),
        }
    }
    let (path, kinds) = (path.display(), kinds.join(", "));
    Err(io::Error::other(format!("the disk for {path} has none of the file systems {kinds}")))
}

fn attach(source: &str, path: &Path, kind: &str, flags: MsFlags, options: &str) -> io::Result<()> {
    match mount(Some(source), path, Some(kind), flags, Some(options)) {
        Err(Errno::ENODEV) => Err(io::Error::other(format!("the kernel has no {kind}"))),
        other => other.context(format_args!("mount {source} as {kind}")),
    }
}

fn bind(source: &Path, path: &Path) -> io::Result<()> {
    mount(Some(source), path, NONE, MsFlags::MS_BIND, NONE)
        .context(format_args!("mount on {}", path.display()))
}
