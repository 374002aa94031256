//! Builds the workload's view of the file system, in its own mount namespace: the image under its
//! writable layer, the mounts that Docker gives a container, and the VM's disks.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{OpenOptionsExt, chroot, symlink};
use std::path::{Path, PathBuf};

use nix::mount::{MsFlags, mount};

use super::layer::ROOT;
use super::mounts::{AddedPaths, DATA_ONLY, NONE, mount_new};
use super::{devices, disks, vm_files};
use crate::Context;
use crate::protocol::Boot;

const DEV_FLAGS: MsFlags = MsFlags::MS_NOSUID.union(MsFlags::MS_STRICTATIME);
const PTS_FLAGS: MsFlags = MsFlags::MS_NOSUID.union(MsFlags::MS_NOEXEC);

/// The source, mount point, type, flags and options of each system mount.
const SYSTEM_MOUNTS: &[(&str, &str, &str, MsFlags, &str)] = &[
    ("proc", "/proc", "proc", DATA_ONLY, ""),
    ("tmpfs", "/dev", "tmpfs", DEV_FLAGS, "mode=755,size=65536k"),
    ("devpts", "/dev/pts", "devpts", PTS_FLAGS, "gid=5,mode=620,ptmxmode=666"),
    ("sysfs", "/sys", "sysfs", DATA_ONLY, ""),
    ("cgroup", "/sys/fs/cgroup", "cgroup2", DATA_ONLY, ""),
    ("mqueue", "/dev/mqueue", "mqueue", DATA_ONLY, ""),
    ("shm", "/dev/shm", "tmpfs", DATA_ONLY, "mode=1777"),
];

/// How [`enter`] reaches one of the agent's paths. While it runs, absolute paths lead into the
/// workload's root, and the working folder is the agent's root.
pub(super) fn outside(path: impl AsRef<Path>) -> PathBuf {
    path.as_ref().components().skip(1).collect()
}

/// Makes the workload's root the root of this process and of its mount namespace, and mounts all
/// that belongs in it. Returns the paths that it has added, and a folder of each writable volume.
///
/// The agent's mounts stay in the namespace, hidden below the new root. One of them is needed: a
/// user namespace may mount a procfs only if another exists with nothing mounted over its files,
/// and the workload's `/proc` has a mount over `boot_id`.
pub(super) fn enter(boot: &Boot, is_first_boot: bool) -> io::Result<(AddedPaths, Vec<File>)> {
    let agent_root = File::open("/")?;
    std::env::set_current_dir(ROOT)?;
    mount(Some("."), "/", NONE, MsFlags::MS_MOVE, NONE).context("enter the root")?;
    chroot(".")?;
    nix::unistd::fchdir(agent_root)?;

    let mut added = AddedPaths::default();
    for &(source, path, kind, flags, options) in SYSTEM_MOUNTS {
        added.create_folder(Path::new(path))?;
        mount_new(source, path, kind, flags, options)?;
    }
    devices::populate().context("fill /dev")?;
    let volumes = disks::mount_all(&boot.mounts, &boot.volumes, is_first_boot, &mut added)?;
    vm_files::mount(&mut added)?;
    // Programs, and systemd among them, look for this file to learn that they are in a container.
    // A root that is full or read-only goes without these two.
    let create_marker = |path| File::options().create_new(true).write(true).mode(0o755).open(path);
    let _ = added.create(Path::new("/.dockerenv"), |path| create_marker(path).map(drop));
    let _ = added.create(Path::new("/etc/mtab"), |path| symlink("/proc/mounts", path));
    boot.main
        .folder
        .iter()
        .try_for_each(fs::create_dir_all)
        .context("create the working folder")?;
    std::env::set_current_dir("/")?;
    Ok((added, volumes))
}
