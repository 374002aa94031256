//! Mounts added disks and volumes in the workload's root, and closes them when the VM ends.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::iter::successors;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::mount::{MsFlags, mount};

use super::layer::{ANONYMOUS_VOLUMES, EXT4_OPTIONS};
use super::mounts::{self, AddedPaths};
use super::root::outside;
use super::{seed, sys};
use crate::Context;
use crate::protocol::{Mount, VOLUME_FOLDER};

/// What is to appear at a mount path.
enum Source {
    Disk { device: String },
    Volume { device: String, top: PathBuf },
    AnonymousVolume { folder: PathBuf },
}

/// The device of the disk that is `index` places after the writable layer.
pub(super) fn device(index: usize) -> String {
    format!("/dev/vd{}", ('c'..='z').nth(index).unwrap_or('?'))
}

/// Mounts `disks`, and an anonymous volume at each path in `anonymous` that has no disk. The caller
/// must have entered the workload's root. Returns an open folder of each writable named volume.
///
/// As in Docker, an empty volume is filled from the image only at a VM's first boot.
pub(super) fn mount_all(
    disks: &[Mount],
    anonymous: &[PathBuf],
    is_first_boot: bool,
    added: &mut AddedPaths,
) -> io::Result<Vec<File>> {
    let mut plan = plan(disks, anonymous);
    plan.iter_mut().for_each(|(path, ..)| *path = follow_broken_links(path));
    plan.iter().try_for_each(|(path, ..)| check_mount_path(path))?;

    // All volumes are filled before any mount hides the image's files.
    let mut writable_volumes = Vec::new();
    for (path, source, read_only) in &plan {
        let mut prepare = || match source {
            Source::Disk { .. } => Ok(()),
            Source::Volume { .. } if is_kernel_path(path) => {
                Err(io::Error::other("the path belongs to the kernel"))
            }
            Source::Volume { device, top } => {
                fs::create_dir_all(top)?;
                mounts::mount_new(device, top, "ext4", MsFlags::MS_NOATIME, EXT4_OPTIONS)?;
                let folder = top.join(VOLUME_FOLDER);
                if *read_only {
                    fs::create_dir_all(folder)?;
                    return mounts::remount(top, MsFlags::MS_RDONLY | MsFlags::MS_NOATIME);
                }
                writable_volumes.push(File::open(top)?);
                seed::fill(&folder, path, is_first_boot)
            }
            Source::AnonymousVolume { folder } => seed::fill(folder, path, is_first_boot),
        };
        prepare().context(format_args!("prepare the volume for {}", path.display()))?;
    }
    for (path, source, read_only) in &plan {
        check_mount_path(path)?;
        added.create_folder(path)?;
        match source {
            Source::Disk { device } => mount_disk(device, path, *read_only)?,
            Source::Volume { top, .. } => mounts::bind(&top.join(VOLUME_FOLDER), path)?,
            Source::AnonymousVolume { folder } => mounts::bind(folder, path)?,
        }
    }
    Ok(writable_volumes)
}

/// Each mount's path, source and read-only flag, with the shallower paths first.
fn plan(disks: &[Mount], anonymous: &[PathBuf]) -> Vec<(PathBuf, Source, bool)> {
    let mut plan: Vec<(PathBuf, _, _)> = Vec::new();
    for (index, disk) in disks.iter().enumerate() {
        let (device, top) = (device(index), outside(format!("/volumes/{index}")));
        let source =
            if disk.is_volume { Source::Volume { device, top } } else { Source::Disk { device } };
        plan.extend(disk.path.clone().map(|path| (path, source, disk.read_only)));
    }
    // An image may name its volume through a link, such as /var/run.
    let resolved = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
    for (index, path) in anonymous.iter().enumerate() {
        // Images with systemd often declare /sys/fs/cgroup, for the host's to be mounted there.
        let is_free = plan.iter().all(|(taken, ..)| resolved(taken) != resolved(path));
        if is_free && !is_kernel_path(path) {
            let folder = outside(ANONYMOUS_VOLUMES).join(index.to_string());
            plan.push((path.clone(), Source::AnonymousVolume { folder }, false));
        }
    }
    plan.sort_by_cached_key(|(path, ..)| resolved(path).components().count());
    plan
}

/// Replaces each link in `path` whose target is missing by that target, which can then be created.
fn follow_broken_links(path: &Path) -> PathBuf {
    const MAX_LINKS: usize = 40;
    let follow = |path: &PathBuf| {
        let link = path.ancestors().find(|it| it.is_symlink() && !it.exists())?;
        let target = link.parent()?.join(fs::read_link(link).ok()?);
        Some(target.components().chain(path.strip_prefix(link).ok()?.components()).collect())
    };
    successors(Some(path.to_owned()), follow).take(MAX_LINKS).last().unwrap_or_default()
}

/// Whether the kernel's files are at `path`, which a volume must neither copy nor hide.
fn is_kernel_path(path: &Path) -> bool {
    path.starts_with("/proc") || path.starts_with("/sys") || path == Path::new("/dev")
}

/// Refuses a path that neither is a folder nor can become one.
fn check_mount_path(path: &Path) -> io::Result<()> {
    let flaw = match path.ancestors().find(|it| it.symlink_metadata().is_ok()) {
        Some(found) if !found.exists() => format!("{} is a broken link", found.display()),
        Some(found) if !found.is_dir() => format!("{} is a file", found.display()),
        _ if path.canonicalize().is_ok_and(|it| it.parent().is_none()) => "it is the root".into(),
        _ => return Ok(()),
    };
    Err(io::Error::other(format!("cannot mount on {}: {flaw}", path.display())))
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
        let options = if kind == "ext4" { EXT4_OPTIONS } else { "" };
        match mount(Some(device), path, Some(kind), flags, Some(options)) {
            Err(Errno::EINVAL) => {}
            other => return other.context(format_args!("mount a disk on {}", path.display())),
        }
    }
    let (path, kinds) = (path.display(), kinds.join(", "));
    Err(io::Error::other(format!("the disk for {path} has none of the file systems {kinds}")))
}

/// Marks each writable disk that the agent has mounted as clean, and blocks all later writes to it.
///
/// The workload may have hidden or moved its mount, so the disk is mounted once more, which leads
/// to the same file system. That fails for a disk that the workload has made read-only, which is
/// clean already.
pub(super) fn close_all(disks: &[Mount]) {
    let is_writable = |(_, disk): &(usize, &Mount)| disk.path.is_some() && !disk.read_only;
    for (index, _) in disks.iter().enumerate().filter(is_writable) {
        let (device, path) = (device(index), PathBuf::from(format!("/closing/{index}")));
        let closed = fs::create_dir_all(&path)
            .and_then(|()| mount_disk(&device, &path, false))
            .and_then(|()| Ok(sys::freeze_file_system(File::open(&path)?)?));
        if let Some(error) = closed.err().filter(|error| error.kind() != ErrorKind::ResourceBusy) {
            super::report(format_args!("cannot close {device}: {error}"));
        }
    }
}
