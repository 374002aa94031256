//! The layers of the sandbox that need root: namespaces, an empty root folder, a uid of its own,
//! and dropped capabilities.
//!
//! There is no PID namespace, because the end of its first process would kill a capture's holder
//! process. With no `/proc`, no `kill` and its own uid, a VMM cannot reach another process anyway.

use std::io;

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::CloneFlags;
use nix::unistd::{self, Gid, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

/// The start of a range that neither systemd nor the container runtimes hand out.
const FIRST_UID: u32 = 0x7000_0000;
const NONE: Option<&str> = None;

/// Runs `work` without `CAP_SYS_ADMIN`. A `/proc/self/pagemap` that is opened with that capability
/// shows physical addresses for as long as it is open.
pub(crate) fn without_admin<T>(work: impl FnOnce() -> T) -> io::Result<T> {
    let own = thread::capabilities(None)?;
    let effective = own.effective - CapabilitySet::SYS_ADMIN;
    thread::set_capabilities(None, CapabilitySets { effective, ..own })?;
    let result = work();
    thread::set_capabilities(None, own)?;
    Ok(result)
}

/// Moves this process into new mount, network, IPC, UTS and cgroup namespaces.
pub(super) fn unshare() -> nix::Result<()> {
    nix::sched::unshare(
        CloneFlags::CLONE_NEWNS
            | CloneFlags::CLONE_NEWNET
            | CloneFlags::CLONE_NEWIPC
            | CloneFlags::CLONE_NEWUTS
            | CloneFlags::CLONE_NEWCGROUP,
    )
}

/// Makes an empty, read-only tmpfs the root folder. The process must have its own mount namespace.
pub(super) fn enter_empty_root() -> nix::Result<()> {
    // The mount point. Any folder would do, and `/proc` is sure to exist, since a VMM cannot start
    // without it.
    const PLACE: &str = "/proc";
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)?;
    let flags = MsFlags::MS_RDONLY | MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    mount(Some("empty"), PLACE, Some("tmpfs"), flags, Some("mode=555"))?;
    unistd::chdir(PLACE)?;
    match unistd::pivot_root(".", ".") {
        Ok(()) => umount2(".", MntFlags::MNT_DETACH),
        // A host that runs from its initramfs has no root to pivot from.
        Err(_) => unistd::chroot("."),
    }
}

/// Empties the capability bounding set. That fails for a user other than root, whose set does not
/// matter once no program can be run.
pub(super) fn drop_bounding_set() {
    for capability in CapabilitySet::all().iter() {
        let _ = thread::remove_capability_from_bounding_set(capability);
    }
}

/// Switches to a uid and a gid that are made from the pid. No two live processes share a pid, so no
/// two VMMs share a uid.
pub(super) fn take_own_uid() -> nix::Result<()> {
    let number = FIRST_UID + std::process::id();
    let (uid, gid) = (Uid::from_raw(number), Gid::from_raw(number));
    unistd::setgroups(&[])?;
    unistd::setresgid(gid, gid, gid)?;
    unistd::setresuid(uid, uid, uid)
}

pub(super) fn drop_capabilities() -> io::Result<()> {
    let none = CapabilitySet::empty();
    let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
    Ok(thread::set_capabilities(None, sets)?)
}
