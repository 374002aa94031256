//! Gives the guest the resource limits and kernel settings that a program finds under Docker.

use std::{fs, io};

use nix::sys::resource::{RLIM_INFINITY, Resource, setrlimit};

use crate::Context;

/// The limits that Docker's processes inherit from its systemd unit.
const LIMITS: &[(Resource, u64)] = &[
    (Resource::RLIMIT_NOFILE, 1 << 20),
    (Resource::RLIMIT_NPROC, RLIM_INFINITY),
    (Resource::RLIMIT_CORE, RLIM_INFINITY),
    (Resource::RLIMIT_SIGPENDING, 1 << 16),
];

const SYSCTLS: &[(&str, &str)] = &[
    // Docker sets these in each container.
    ("net/ipv4/ip_unprivileged_port_start", "0"),
    ("net/ipv4/ping_group_range", "0 2147483647"),
    // The kernel derives these from the size of its memory, which is small for a guest. They are
    // only limits, and cost nothing until they are used.
    ("fs/inotify/max_user_watches", "524288"),
    ("fs/epoll/max_user_watches", "4194304"),
    ("kernel/threads-max", "131072"),
    // A container inherits these from a host with systemd, or from one that is set up for containers.
    ("fs/file-max", "9223372036854775807"),
    ("fs/inotify/max_user_instances", "1024"),
    ("kernel/pid_max", "4194304"),
    ("vm/max_map_count", "1048576"),
];

/// Applies the settings. The workload inherits the limits from the agent.
pub(super) fn apply() -> io::Result<()> {
    for &(resource, limit) in LIMITS {
        setrlimit(resource, limit, limit).context(format_args!("raise {resource:?}"))?;
    }
    // A kernel of the user's own may lack a setting, or allow less.
    SYSCTLS.iter().for_each(|(name, value)| drop(fs::write(format!("/proc/sys/{name}"), value)));
    Ok(())
}
