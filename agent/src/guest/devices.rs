//! Fills the workload's `/dev`, which is a tmpfs of its own.
//!
//! It gets the kernel's devices, as a privileged container does, except for the terminals. An init
//! system would otherwise take over the serial console, and hang it up.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;

use nix::libc::{S_IFBLK, S_IFCHR};
use nix::sys::stat::{Mode, SFlag, major, makedev, mknod};

use super::root::outside;

/// The name, mode and minor number of each miscellaneous device whose driver is a module. Opening
/// the device loads the module.
const ON_DEMAND: &[(&str, u32, u64)] =
    &[("net/tun", 0o666, 200), ("fuse", 0o666, 229), ("loop-control", 0o660, 237)];
const MISC_MAJOR: u64 = 10;
const LOOP_MAJOR: u64 = 7;
/// How many loop devices get a node. No node appears for a device that is added later.
const LOOP_DEVICES: u64 = 16;
const LINKS: &[(&str, &str)] = &[
    ("core", "/proc/kcore"),
    ("fd", "/proc/self/fd"),
    ("ptmx", "pts/ptmx"),
    ("stderr", "/proc/self/fd/2"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
];

/// Creates the devices and links in `/dev`. The caller must have entered the workload's root.
pub(super) fn populate() -> io::Result<()> {
    LINKS.iter().try_for_each(|(name, target)| symlink(target, Path::new("/dev").join(name)))?;
    fs::create_dir("/dev/net")?;
    for &(name, mode, minor) in ON_DEMAND {
        create(name, S_IFCHR | mode, makedev(MISC_MAJOR, minor))?;
    }
    for minor in 0..LOOP_DEVICES {
        create(format!("loop{minor}"), S_IFBLK | 0o660, makedev(LOOP_MAJOR, minor))?;
    }
    for entry in fs::read_dir(outside("/dev"))? {
        let entry = entry?;
        let (name, device) = (entry.file_name(), entry.metadata()?);
        // Serial and virtual terminals, the console, and the screens of virtual terminals.
        let is_terminal = device.mode() & S_IFBLK == S_IFCHR
            && matches!(major(device.rdev()), 4 | 5 | 7)
            && name != "tty";
        if device.rdev() != 0 && !is_terminal {
            create(name, device.mode(), device.rdev())?;
        }
    }
    Ok(())
}

/// Creates a node in `/dev`, unless it exists. `mode` includes the node's kind.
fn create(name: impl AsRef<Path>, mode: u32, number: u64) -> io::Result<()> {
    let path = Path::new("/dev").join(name);
    match mknod(&path, SFlag::from_bits_truncate(mode) & SFlag::S_IFMT, Mode::empty(), number) {
        Ok(()) => fs::set_permissions(path, Permissions::from_mode(mode & 0o777)),
        Err(nix::errno::Errno::EEXIST) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
