//! A cgroup for each VMM, named by its pid, with limits that follow from its machine.

use std::path::{Path, PathBuf};
use std::{fs, io};

use mvm_vmm::MachineConfig;
use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, statfs};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];
/// The thread limit of a VMM. It allows for the most vCPUs and disks, with all of their threads.
const MAX_TASKS: u32 = 512;
const CPU_PERIOD_US: u32 = 100_000;
/// The memory allowed for the VMM itself, its page tables and its sockets' buffers.
const OVERHEAD: u64 = 512 << 20;
/// The child cgroup that this daemon moves to, if its own has to hold the VMMs' cgroups.
const DAEMON_LEAF: &str = "service";
/// How often the processes are moved, since new ones may be forked meanwhile.
const MOVE_ATTEMPTS: u32 = 20;

/// The folder of one VMM's cgroup.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Cgroup(PathBuf);

/// Whether VMMs can be given cgroups under `parent`. It changes nothing.
pub fn check_cgroups(parent: &Path) -> io::Result<()> {
    let nearest = parent.ancestors().find(|path| path.exists()).unwrap_or(parent);
    let problem = |text: String| Err(io::Error::other(text));
    if !nix::unistd::geteuid().is_root() {
        return problem("only root gives VMMs cgroups".to_owned());
    } else if statfs(nearest)?.filesystem_type() != CGROUP2_SUPER_MAGIC {
        return problem(format!("{} is not in cgroup v2", nearest.display()));
    }
    let offered = fs::read_to_string(nearest.join("cgroup.controllers"))?;
    match CONTROLLERS.iter().find(|&&name| !offered.split_whitespace().any(|it| it == name)) {
        Some(name) => problem(format!("{} has no {name} controller", nearest.display())),
        None => Ok(nix::unistd::access(nearest, nix::unistd::AccessFlags::W_OK)?),
    }
}

impl Cgroup {
    /// Makes a cgroup for a VMM, and moves the process into it. That waits for the kernel, for up to tens of milliseconds.
    pub fn create_for_process(parent: &Path, pid: u32, config: MachineConfig) -> io::Result<Self> {
        let own = Self(parent.join(pid.to_string()));
        fs::create_dir_all(&own.0)?;
        if !CONTROLLERS.iter().all(|name| own.0.join(format!("{name}.max")).exists()) {
            enable_controllers(parent)?;
        }
        // The devices and a capture get one core between them.
        let quota = (u32::from(config.cpus()) + 1) * CPU_PERIOD_US;
        own.set("cpu.max", format!("{quota} {CPU_PERIOD_US}"))?;
        own.set("pids.max", MAX_TASKS)?;
        own.set("memory.max", memory_limit(config))?;
        own.set("cgroup.procs", pid).map(|()| own)
    }

    /// A VMM is charged for what it has shared with its forks, for as long as they live, and for its
    /// disks' overlays if those lie in memory. So call this before either grows.
    pub fn raise_memory_limit(&self, config: MachineConfig, overlay_bytes: u64) -> io::Result<()> {
        let statistics = fs::read_to_string(self.0.join("memory.stat"))?;
        let shared = statistics.lines().find_map(|line| line.strip_prefix("shmem ")?.parse().ok());
        self.set("memory.max", memory_limit(config) + shared.unwrap_or(0) + overlay_bytes)
    }

    /// Removes the cgroups whose VMMs have ended, whichever daemon made them.
    pub fn sweep(parent: &Path) {
        for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
            let is_pid = entry.file_name().to_str().is_some_and(|it| it.parse::<u32>().is_ok());
            if is_pid && !Path::new("/proc").join(entry.file_name()).exists() {
                // It stays while a capture's holder is in it.
                let _ = fs::remove_dir(entry.path());
            }
        }
    }

    fn set(&self, file: &str, value: impl ToString) -> io::Result<()> {
        fs::write(self.0.join(file), value.to_string())
    }
}

/// Turns the controllers on for the children of `parent`, and first in each ancestor that lacks them.
fn enable_controllers(parent: &Path) -> io::Result<()> {
    // Without this, one thread could move a VMM out of the cgroup that another has just put it in.
    static ENABLING: Mutex<()> = Mutex::new(());
    let _lock = ENABLING.lock();
    let lacks_some = |folder: &&Path| {
        let enabled = fs::read_to_string(folder.join("cgroup.subtree_control"));
        enabled.is_ok_and(|list| {
            !CONTROLLERS.iter().all(|&name| list.split_whitespace().any(|it| it == name))
        })
    };
    let folders: Vec<&Path> = parent.ancestors().take_while(lacks_some).collect();
    folders.into_iter().rev().try_for_each(|folder| {
        enable_in(folder).map_err(|cause| {
            io::Error::other(format!("cannot turn on controllers in {}: {cause}", folder.display()))
        })
    })
}

/// The kernel refuses with `EBUSY` while a cgroup other than the root has processes of its own. That
/// is how a delegated cgroup or a container starts out, with this daemon in it. So its processes
/// move to a child, where its limits still apply to them. Another program's cgroup is left alone.
fn enable_in(folder: &Path) -> io::Result<()> {
    let controllers = CONTROLLERS.map(|name| format!("+{name}")).join(" ");
    let enable = || fs::write(folder.join("cgroup.subtree_control"), &controllers);
    let members = || fs::read_to_string(folder.join("cgroup.procs"));
    let is_busy = |result: &io::Result<()>| {
        result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::ResourceBusy)
    };
    let (mut result, own_pid) = (enable(), std::process::id().to_string());
    if !is_busy(&result) || !members()?.lines().any(|pid| pid == own_pid) {
        return result;
    }
    let leaf = Cgroup(folder.join(DAEMON_LEAF));
    fs::create_dir_all(&leaf.0)?;
    for _ in 0..MOVE_ATTEMPTS {
        // A process may have ended since. One that cannot be moved makes `enable` fail.
        members()?.lines().for_each(|pid| drop(leaf.set("cgroup.procs", pid)));
        result = enable();
        if !is_busy(&result) {
            break;
        }
    }
    result
}

/// Allows for three copies of the RAM: the base that a first capture makes of it, the pages written
/// since, and the pages that a capture's holder keeps.
fn memory_limit(config: MachineConfig) -> u64 {
    3 * config.memory_bytes() + OVERHEAD
}
