//! How much memory this host's processes may use: the machine's RAM, and the limits of cgroups.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::sys::sysinfo::sysinfo;
use parking_lot::Mutex;

use super::{parse_bytes_field, read_number, read_text};
use crate::cgroup::check_cgroups;

/// How long the limits are remembered. Each request needs them, and they rarely change.
const CACHE_TIME: Duration = Duration::from_secs(1);

/// The most memory that this host's processes can use. The sizes are in bytes, and neither is more than the machine's RAM.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemoryLimits {
    /// For this process and the page handler, which is charged for the pages that VMs share.
    pub daemon: u64,
    /// For all VMMs together, which are charged for what their guests write.
    pub vmms: u64,
    /// The cgroups that hold all VMMs: one for each hierarchy.
    pub vmm_cgroups: Vec<PathBuf>,
}

impl MemoryLimits {
    /// `vmm_parent` is the folder that VMMs are to have their cgroups in. Without one that can be
    /// used, they stay in this process's cgroup.
    pub fn current(vmm_parent: Option<&Path>) -> Self {
        static CACHE: Mutex<Option<(Instant, Option<PathBuf>, MemoryLimits)>> = Mutex::new(None);
        let mut cache = CACHE.lock();
        cache.take_if(|(read, parent, _)| {
            read.elapsed() > CACHE_TIME || parent.as_deref() != vmm_parent
        });
        let read = || (Instant::now(), vmm_parent.map(Path::to_owned), Self::read(vmm_parent));
        cache.get_or_insert_with(read).2.clone()
    }

    fn read(vmm_parent: Option<&Path>) -> Self {
        let ram = sysinfo().map_or(u64::MAX, |it| it.ram_total());
        let lowest =
            |cgroups: &[PathBuf]| cgroups.iter().map(|it| limit_of(it)).fold(ram, u64::min);
        let [membership, mounts] = ["/proc/self/cgroup", "/proc/self/mountinfo"].map(read_text);
        let own = own_cgroups(&membership, &mounts);
        let vmm_cgroups = match vmm_parent {
            Some(parent) if check_cgroups(parent).is_ok() => vec![parent.to_owned()],
            _ => own.clone(),
        };
        Self { daemon: lowest(&own), vmms: lowest(&vmm_cgroups), vmm_cgroups }
    }
}

/// The folders of this process's cgroups that can limit memory: one for each mount of cgroup v2 or
/// of v1's memory controller. The arguments are `/proc/self/cgroup` and `/proc/self/mountinfo`.
fn own_cgroups(membership: &str, mounts: &str) -> Vec<PathBuf> {
    let has_memory = |list: &str| list.split(',').any(|name| name == "memory");
    // Each line is `ID:CONTROLLERS:PATH`, and v2 lists no controllers.
    let path_in = |is_v2: bool| {
        let mut entries = membership.lines().filter_map(|it| it.split_once(':')?.1.split_once(':'));
        let own = entries.find(|(list, _)| if is_v2 { list.is_empty() } else { has_memory(list) });
        own.map(|(_, path)| Path::new(path))
    };
    let folder = |mount: &str| {
        let (place, file_system) = mount.split_once(" - ")?;
        let path = match file_system.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup2", ..] => path_in(true)?,
            ["cgroup", _, options] if has_memory(options) => path_in(false)?,
            _ => return None,
        };
        // A container may mount just a part of the hierarchy, which begins at `root`.
        let mut fields = place.split(' ').skip(3).map(unescape);
        let (root, mount_point) = (fields.next()?, fields.next()?);
        Some(mount_point.join(path.strip_prefix(root).ok()?))
    };
    mounts.lines().filter_map(folder).collect()
}

/// `mountinfo` writes a space and a backslash in octal. systemd's unit names have backslashes.
fn unescape(path: &str) -> PathBuf {
    path.replace(r"\040", " ").replace(r"\134", r"\").into()
}

/// The lowest limit of a cgroup and its ancestors. The cgroup itself need not exist yet.
fn limit_of(cgroup: &Path) -> u64 {
    let own = |folder: &Path| read_number(folder.join("memory.max"));
    // Version 1 gives the lowest of all ancestors, even those outside the mount.
    let inherited =
        parse_bytes_field(&read_text(cgroup.join("memory.stat")), "hierarchical_memory_limit");
    cgroup.ancestors().filter_map(own).chain(inherited).min().unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_process_is_found_in_either_version_and_under_a_partial_mount() {
        let membership = "5:cpu,cpuacct:/x\n4:memory:/docker/a\\x2db/task\n0::/system.slice/mvm\n";
        let mounts = r"22 1 8:1 / / rw - ext4 /dev/sda1 rw
37 36 0:33 / /sys/fs/cgroup/cpu rw shared:9 - cgroup cgroup rw,cpu,cpuacct
40 36 0:36 /docker/a\134x2db /sys/fs/cgroup/memory rw shared:10 - cgroup cgroup rw,memory
41 36 0:36 /other /mnt/other rw - cgroup cgroup rw,memory
46 36 0:42 / /mnt/version\0402 rw - cgroup2 none rw,nsdelegate";
        assert_eq!(
            own_cgroups(membership, mounts),
            ["/sys/fs/cgroup/memory/task", "/mnt/version 2/system.slice/mvm"].map(PathBuf::from)
        );
    }

    #[test]
    fn the_lowest_limit_of_a_cgroup_and_its_ancestors_counts() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        };
        write("v2/memory.max", "1000\n");
        write("v2/a/memory.max", "max\n");
        write("v2/a/b/memory.max", "2000\n");
        write("v1/memory.stat", "cache 5\nhierarchical_memory_limit 3000\n");
        let limits = ["v2/a/b/new", "v1", "none"].map(|it| limit_of(&root.path().join(it)));
        assert_eq!(limits, [1000, 3000, u64::MAX]);
    }
}
