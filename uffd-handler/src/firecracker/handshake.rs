//! What Firecracker sends when it connects: a JSON array of regions with no framing, and a
//! userfaultfd.

use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use mvm_store::PAGE_SIZE;
use mvm_wire::{Fd, FdReader};
use serde::Deserialize;

use crate::uffd::{PAGES_PER_HUGE_PAGE, Segment};

const MAX_LEN: u64 = 64 << 10;
const TIMEOUT: Duration = Duration::from_secs(10);
const PAGE: u64 = PAGE_SIZE as u64;

/// One region of guest memory, as Firecracker describes it.
#[derive(Deserialize)]
pub(super) struct Region {
    base_host_virt_addr: u64,
    size: u64,
    /// The region's offset in the snapshot's memory.
    offset: u64,
    /// In bytes. Firecracker sends this from 1.12 on.
    page_size: Option<u64>,
    /// Firecracker sends this from 1.7 on. Despite its name, it is in bytes too.
    page_size_kib: Option<u64>,
}

/// Receives the userfaultfd and the regions. Returns `None` if the caller sent no descriptor, and
/// so waits for no page.
pub(super) fn receive(socket: &UnixStream) -> Option<(Fd, Result<Vec<Region>, String>)> {
    socket.set_read_timeout(Some(TIMEOUT)).ok()?;
    let mut reader = FdReader::new(socket);
    let mut text = BufReader::new((&mut reader).take(MAX_LEN));
    text.fill_buf().ok()?;
    // Parsing stops at the closing bracket, because Firecracker keeps the socket open.
    let regions = Vec::deserialize(&mut serde_json::Deserializer::from_reader(text));
    let regions = regions.map_err(|cause| format!("its list of regions is malformed: {cause}"));
    Some((reader.into_fds().into_iter().next()?, regions))
}

/// Checks that the regions cover exactly `bytes` of memory. Returns where the pages lie in the VMM,
/// and how many pages fault as one unit.
pub(super) fn place(mut regions: Vec<Region>, bytes: u64) -> Result<(Vec<Segment>, u32), String> {
    let page_size = |region: &Region| region.page_size.or(region.page_size_kib).unwrap_or(PAGE);
    let size = regions.first().map_or(PAGE, page_size);
    let unit = [1, PAGES_PER_HUGE_PAGE].into_iter().find(|&unit| u64::from(unit) * PAGE == size);
    let unit = unit.filter(|_| regions.iter().all(|region| page_size(region) == size));
    let unit = unit.ok_or("its pages must all be of 4 KiB, or all of 2 MiB")?;

    let total = regions.iter().fold(0u64, |total, region| total.saturating_add(region.size));
    if total != bytes {
        let [total, bytes] = [total, bytes].map(mvm_wire::units::size);
        return Err(format!(
            "it has {total} of memory, and the snapshot {bytes}; is its state another's?"
        ));
    }
    regions.sort_by_key(|region| region.offset);
    let (mut segments, mut end) = (Vec::new(), 0);
    for Region { base_host_virt_addr: address, size: len, offset, .. } in regions {
        if offset != end || !address.is_multiple_of(size) || !len.is_multiple_of(size) {
            return Err("its regions overlap, or are not whole pages".to_owned());
        }
        end += len;
        let number = |bytes: u64| u32::try_from(bytes / PAGE).map_err(io::Error::other);
        let segment = || Segment::new(number(offset)?..number(end)?, address);
        segments.push(segment().map_err(|cause| cause.to_string())?);
    }
    Ok((segments, unit))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unit(regions: &[(u64, u64, &str)]) -> Result<u32, String> {
        let region = |&(offset, size, more): &(u64, u64, &str)| {
            let text = format!(
                r#"{{"base_host_virt_addr":{},"size":{size},"offset":{offset}{more}}}"#,
                1 << 30
            );
            serde_json::from_str(&text).unwrap()
        };
        place(regions.iter().map(region).collect(), 4 << 20).map(|(_, unit)| unit)
    }

    #[test]
    fn each_releases_spelling_of_the_page_size_is_understood() {
        for (more, expected) in [
            ("", 1),
            (r#","page_size_kib":4096"#, 1),
            (r#","page_size_kib":2097152"#, 512),
            (r#","page_size":2097152,"page_size_kib":2097152,"newer":0"#, 512),
            (r#","page_size":4096"#, 1),
        ] {
            assert_eq!(unit(&[(2 << 20, 2 << 20, more), (0, 2 << 20, more)]), Ok(expected));
        }
    }

    #[test]
    fn regions_that_are_not_the_snapshots_memory_are_refused() {
        let (half, huge) = (2 << 20, r#","page_size":2097152"#);
        for (regions, cause) in [
            (&[][..], "it has 0 B of memory, and the snapshot 4 MiB"),
            (&[(0, u64::MAX, ""), (0, 9, "")], "of memory"),
            (&[(0, half, ""), (0, half, "")], "overlap"),
            (&[(0, 4096, huge), (4096, 2 * half - 4096, huge)], "whole pages"),
            (&[(0, half, ""), (half, half, huge)], "must all be"),
            (&[(0, 2 * half, r#","page_size_kib":4"#)], "must all be"),
        ] {
            assert!(unit(regions).unwrap_err().contains(cause), "{regions:?}");
        }
    }
}
