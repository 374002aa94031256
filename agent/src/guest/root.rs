//! Mounts the guest's file systems: the image, a writable layer over it, added disks, and the
//! system mounts that programs expect in a container.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, chroot, symlink};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags, mount, umount2};

use crate::Context;
use crate::protocol::Mount;

/// A tmpfs for the files that belong to this VM, and not to its image.
const PER_VM_FOLDER: &str = "/run/mvm";
const HOSTS: &str = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n";
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
const NONE: Option<&str> = None;

/// The source, mount point, type and options of each system mount.
const SYSTEM_MOUNTS: &[[&str; 4]] = &[
    ["proc", "/proc", "proc", ""],
    ["sysfs", "/sys", "sysfs", ""],
    ["devtmpfs", "/dev", "devtmpfs", "mode=755"],
    ["devpts", "/dev/pts", "devpts", "gid=5,mode=620,ptmxmode=666"],
    ["shm", "/dev/shm", "tmpfs", "mode=1777"],
    ["mqueue", "/dev/mqueue", "mqueue", ""],
    ["cgroup", "/sys/fs/cgroup", "cgroup2", ""],
    ["mvm", PER_VM_FOLDER, "tmpfs", "mode=755,size=1m"],
];

/// The paths that the image lacked, and that the agent created as mount points. An export omits
/// them.
#[derive(Default)]
pub(super) struct MountPoints(Vec<PathBuf>);

/// Mounts `/dev` in the initramfs, so that the agent can open the disks and the mailbox.
pub(super) fn mount_devices() -> io::Result<()> {
    fs::create_dir_all("/dev")?;
    mount_file_system("devtmpfs", Path::new("/dev"), "devtmpfs", MsFlags::empty(), "")
}

/// The path of a file in `/run/mvm`. Files such as `/etc/hosts` are bind mounts of these, because
/// they differ between clones and must not end up in a committed image.
pub(super) fn per_vm_file(name: &str) -> PathBuf {
    Path::new(PER_VM_FOLDER).join(name)
}

/// Creates or replaces an empty file in `/run/mvm` that all users can read, and opens it for
/// writing.
pub(super) fn create_read_only(name: &str) -> io::Result<File> {
    let file = tempfile::NamedTempFile::new_in(PER_VM_FOLDER)?;
    file.as_file().set_permissions(Permissions::from_mode(0o444))?;
    Ok(file.persist(per_vm_file(name))?)
}

/// Mounts a file over the kernel's `boot_id`, which cannot be changed, and returns it for writing.
pub(super) fn mount_over_boot_id() -> io::Result<File> {
    let file = create_read_only("boot_id")?;
    bind_mount(&per_vm_file("boot_id"), Path::new(BOOT_ID)).map(|()| file)
}

/// Mounts the root file system and the disks in `mounts`, and switches every thread from the
/// initramfs to that root.
pub(super) fn enter(mounts: &[Mount]) -> io::Result<MountPoints> {
    ["/image", "/layer", "/root", "/proc"].into_iter().try_for_each(fs::create_dir_all)?;
    // A user namespace may mount a procfs only if another procfs exists with nothing mounted over
    // its files. The guest's `/proc` has a mount over `boot_id`, so this one stays in the
    // initramfs.
    mount_file_system("proc", Path::new("/proc"), "proc", MsFlags::MS_NOSUID, "")?;
    mount_file_system("/dev/vda", Path::new("/image"), "erofs", MsFlags::MS_RDONLY, "")?;
    // Initialising the inode tables would write to all of a sparse disk.
    mount_file_system(
        "/dev/vdb",
        Path::new("/layer"),
        "ext4",
        MsFlags::MS_NOATIME,
        "discard,noinit_itable",
    )?;
    ["/layer/upper", "/layer/work"].into_iter().try_for_each(fs::create_dir)?;
    let image_root = fs::metadata("/image")?;
    chown("/layer/upper", Some(image_root.uid()), Some(image_root.gid()))?;
    fs::set_permissions("/layer/upper", image_root.permissions())?;
    // The last three options preserve hard links, allow renaming folders, and keep inode numbers
    // stable.
    let options = "lowerdir=/image,upperdir=/layer/upper,workdir=/layer/work,index=on,redirect_dir=on,xino=on";
    mount_file_system("overlay", Path::new("/root"), "overlay", MsFlags::MS_NOATIME, options)?;
    std::env::set_current_dir("/root")?;
    mount(Some("."), "/", NONE, MsFlags::MS_MOVE, NONE).context("enter the root")?;
    chroot(".")?;

    let mut created = MountPoints::default();
    for &[source, path, kind, options] in SYSTEM_MOUNTS {
        created.create(Path::new(path), true)?;
        mount_file_system(source, Path::new(path), kind, MsFlags::MS_NOSUID, options)?;
    }
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}"))?;
    }
    for (name, text) in [("hostname", ""), ("hosts", HOSTS), ("resolv.conf", "")] {
        let path = Path::new("/etc").join(name);
        fs::write(per_vm_file(name), text)?;
        // The image may have a dangling link here, such as to systemd-resolved's file. Mount on the
        // link's target in that case.
        let path = if path.exists() {
            path
        } else {
            fs::read_link(&path).map_or(path, |to| Path::new("/etc").join(to))
        };
        created.create(&path, false)?;
        bind_mount(&per_vm_file(name), &path)?;
    }
    for (letter, disk) in ('c'..).zip(mounts) {
        if let Some(path) = &disk.path {
            created.create(path, true)?;
            mount_disk(&format!("/dev/vd{letter}"), path, disk.read_only)?;
        }
    }
    Ok(created)
}

impl MountPoints {
    /// Creates a mount point if it is missing, and records each path that had to be created.
    fn create(&mut self, path: &Path, is_folder: bool) -> io::Result<()> {
        let missing = path.ancestors().take_while(|path| !path.exists());
        self.0.extend(missing.map(Path::to_owned));
        let created = match path.parent() {
            _ if path.exists() => Ok(()),
            Some(parent) if !is_folder => {
                fs::create_dir_all(parent).and_then(|()| File::create(path).map(drop))
            }
            _ => fs::create_dir_all(path),
        };
        created.context(format_args!("create {}", path.display()))
    }

    /// Calls `read` with a bind mount of the root that has no other mounts inside it, and with the
    /// paths of the created mount points under that bind mount.
    pub fn with_bare_root(
        &self,
        read: impl FnOnce(&Path, &[PathBuf]) -> io::Result<()>,
    ) -> io::Result<()> {
        // The folder must not be removed on drop: if it were still mounted, that would delete the
        // root's files.
        let view = tempfile::tempdir_in(PER_VM_FOLDER)?.keep();
        bind_mount(Path::new("/"), &view)?;
        let paths = self.0.iter().filter_map(|path| Some(view.join(path.strip_prefix("/").ok()?)));
        let result = read(&view, &Vec::from_iter(paths));
        umount2(&view, MntFlags::MNT_DETACH)?;
        result.and(fs::remove_dir(view))
    }
}

/// Mounts an added disk, trying each file system that the kernel supports.
fn mount_disk(device: &str, path: &Path, read_only: bool) -> io::Result<()> {
    let flags = MsFlags::MS_SILENT
        | MsFlags::MS_NOATIME
        | if read_only { MsFlags::MS_RDONLY } else { MsFlags::empty() };
    let known = fs::read_to_string("/proc/filesystems")?;
    let kinds: Vec<&str> = known.lines().filter_map(|line| line.strip_prefix('\t')).collect();
    // Try ext4 first, because it also mounts ext2 and ext3, and supports `discard`.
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

fn mount_file_system(
    source: &str,
    path: &Path,
    kind: &str,
    flags: MsFlags,
    options: &str,
) -> io::Result<()> {
    match mount(Some(source), path, Some(kind), flags, Some(options)) {
        Err(Errno::ENODEV) => Err(io::Error::other(format!("the kernel has no {kind}"))),
        other => other.context(format_args!("mount {source} as {kind}")),
    }
}

fn bind_mount(source: &Path, path: &Path) -> io::Result<()> {
    mount(Some(source), path, NONE, MsFlags::MS_BIND, NONE)
        .context(format_args!("mount on {}", path.display()))
}
