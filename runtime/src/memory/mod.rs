//! The host's memory: its limits, how much is left, and what is done before it runs out.

mod guard;
mod headroom;
mod ledger;
mod limits;

use std::fs;
use std::path::Path;

pub use self::guard::MemoryPressureMonitor;
pub(crate) use self::headroom::own_and_shared_by_vmm;
pub use self::ledger::MemoryLedger;
pub use self::limits::MemoryLimits;

/// The smallest size of a cache, in bytes. In a smaller one, what is fetched could be evicted before it
/// is used.
pub const MIN_CACHE_BYTES: u64 = 16 << 20;

/// Reads a file of `/proc` or of a cgroup. A file that cannot be read counts as empty, and so sets no limit.
fn read_text(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

/// Reads a file that holds one number. It gives `None` for `max` too, which is how cgroup v2 writes that there is no limit.
fn read_number(path: impl AsRef<Path>) -> Option<u64> {
    read_text(path).trim().parse().ok()
}

/// The bytes in a line such as `active_file 4096` or `MemTotal: 4 kB`.
fn parse_bytes_field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|first| first.trim_end_matches(':') == name)?;
        let number: u64 = words.next()?.parse().ok()?;
        Some(if words.next() == Some("kB") { number << 10 } else { number })
    })
}
