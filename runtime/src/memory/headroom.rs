//! Measures how much more memory VMs can take before a limit is reached, and what each has taken.

use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use mvm_wire::units::size;

use super::{parse_bytes_field, read_number, read_text};

/// The bounds of a reserve. The least gives the guard time to act on guests that write at full speed.
const MIN_RESERVE: u64 = 512 << 20;
const MAX_RESERVE: u64 = 16 << 30;

/// What is left under one limit, in bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Headroom {
    /// What has the limit, for messages.
    scope: String,
    limit: u64,
    available: u64,
}

impl Headroom {
    /// The machine's own. The kernel kills nothing while it can swap, so free swap counts.
    pub fn of_machine() -> Option<Self> {
        let text = read_text("/proc/meminfo");
        let available = parse_bytes_field(&text, "MemAvailable")?
            + parse_bytes_field(&text, "SwapFree").unwrap_or(0);
        Some(Self {
            scope: "the machine".to_owned(),
            limit: parse_bytes_field(&text, "MemTotal")?,
            available,
        })
    }

    /// That of one cgroup, of either version, if it has a limit. Its page cache and, in version 2, its
    /// dentries and inodes can be reclaimed, so they count as available. The kernel does not count shared
    /// memory among those pages.
    pub fn of_cgroup(folder: &Path) -> Option<Self> {
        let versions: [(&str, &str, &[&str]); 2] = [
            ("memory.max", "memory.current", &["active_file", "inactive_file", "slab_reclaimable"]),
            (
                "memory.limit_in_bytes",
                "memory.usage_in_bytes",
                &["total_active_file", "total_inactive_file"],
            ),
        ];
        versions.into_iter().find_map(|(limit, usage, caches)| {
            // Version 1 writes nearly 2^63 for no limit.
            let limit = read_number(folder.join(limit)).filter(|&limit| limit < 1 << 62)?;
            let statistics = read_text(folder.join("memory.stat"));
            let cached: u64 =
                caches.iter().filter_map(|name| parse_bytes_field(&statistics, name)).sum();
            let used = read_number(folder.join(usage))?.saturating_sub(cached);
            Some(Self::new(format!("the cgroup {}", folder.display()), limit, used))
        })
    }

    pub fn new(scope: String, limit: u64, used: u64) -> Self {
        Self { scope, limit, available: limit.saturating_sub(used) }
    }

    /// What is kept free under this limit: a sixteenth of a large one, and a quarter of a small one.
    pub fn reserve(&self) -> u64 {
        (self.limit / 16).clamp(MIN_RESERVE, MAX_RESERVE).min(self.limit / 4)
    }

    /// How much can be taken before the reserve is touched. It is negative once that has happened.
    pub fn above_reserve(&self) -> i64 {
        self.above(self.reserve())
    }

    /// The same for the last half of the reserve, of which no VM may take any.
    pub fn above_minimum(&self) -> i64 {
        self.above(self.reserve() / 2)
    }

    fn above(&self, level: u64) -> i64 {
        i64::try_from(self.available).unwrap_or(i64::MAX).saturating_sub_unsigned(level)
    }
}

impl fmt::Display for Headroom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (available, reserve) = (size(self.available), size(self.reserve()));
        write!(f, "{} has {available} of memory left, and {reserve} is kept free", self.scope)
    }
}

/// The memory that a VMM holds for itself. A clone's shared memory is its base, which belongs to the
/// page handler. A booted VM's is its RAM.
pub(super) fn used_by_vmm(pid: u32, is_clone: bool) -> u64 {
    let status = read_text(format!("/proc/{pid}/status"));
    let shared = parse_bytes_field(&status, "RssShmem").filter(|_| !is_clone);
    parse_bytes_field(&status, "RssAnon").into_iter().chain(shared).sum()
}

/// The memory that a VMM holds for itself, and the shared memory that it maps besides.
///
/// It costs more than `used_by_vmm`, and also counts the RAM that a booted VM has not touched since
/// its first capture, which has left its page tables.
pub(crate) fn own_and_shared_by_vmm(pid: u32, is_clone: bool) -> (u64, u64) {
    let status = read_text(format!("/proc/{pid}/status"));
    let [private, mapped] =
        ["RssAnon", "RssShmem"].map(|field| parse_bytes_field(&status, field).unwrap_or(0));
    if is_clone { (private, mapped) } else { (private + boot_memory(pid).unwrap_or(mapped), 0) }
}

/// How much the memfd with a booted VM's RAM holds.
fn boot_memory(pid: u32) -> Option<u64> {
    let is_ram =
        |target: std::path::PathBuf| target.to_string_lossy().starts_with("/memfd:mvm-ram ");
    let descriptors = std::fs::read_dir(format!("/proc/{pid}/fd")).ok()?.flatten();
    let ram = descriptors.map(|entry| entry.path()).find(|it| it.read_link().is_ok_and(is_ram))?;
    Some(ram.metadata().ok()?.blocks() * 512)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_cgroups_page_cache_counts_as_available_in_either_version() {
        let available = |files: [(&str, &str); 3]| {
            let folder = tempfile::tempdir().unwrap();
            files
                .iter()
                .for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
            Headroom::of_cgroup(folder.path()).map(|headroom| headroom.available)
        };
        let v2 = |limit| {
            let statistics =
                "file 500\nshmem 470\ninactive_file 10\nactive_file 20\nslab_reclaimable 5\n";
            [("memory.max", limit), ("memory.current", "900\n"), ("memory.stat", statistics)]
        };
        let v1 = |limit| {
            let statistics = "active_file 1\ntotal_inactive_file 10\ntotal_active_file 20\n";
            let usage = ("memory.usage_in_bytes", "900\n");
            [("memory.limit_in_bytes", limit), usage, ("memory.stat", statistics)]
        };
        let cases = [v2("1000\n"), v2("max\n"), v1("1000\n"), v1("9223372036854771712\n")];
        assert_eq!(cases.map(available), [Some(135), None, Some(130), None]);
    }

    #[test]
    fn the_reserve_grows_with_the_limit() {
        let reserve = |mib: u64| Headroom::new(String::new(), mib << 20, 0).reserve() >> 20;
        assert_eq!([256, 4096, 65_536, 1 << 20].map(reserve), [64, 512, 4096, 16_384]);
    }
}
