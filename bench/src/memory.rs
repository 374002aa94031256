//! Reads the memory use of processes from `/proc`. All figures are in bytes.

use std::collections::HashMap;
use std::fmt::Display;
use std::fs;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, ensure};

/// One process's proportional set size (PSS) by kind, and its page tables, which PSS leaves out.
#[derive(Debug, PartialEq, Eq)]
pub struct Usage {
    pub anonymous: u64,
    pub files: u64,
    pub shared_memory: u64,
    pub page_tables: u64,
}

impl Usage {
    pub fn of(pid: u32) -> Result<Self> {
        let read = |file| fs::read_to_string(format!("/proc/{pid}/{file}"));
        let usage = || Self::parse(&(read("smaps_rollup")? + &read("status")?));
        usage().with_context(|| format!("cannot read the memory use of process {pid}"))
    }

    fn parse(text: &str) -> Result<Self> {
        let field = |name| field(text, name);
        Ok(Self {
            anonymous: field("Pss_Anon")?,
            files: field("Pss_File")?,
            shared_memory: field("Pss_Shmem")?,
            page_tables: field("VmPTE")?,
        })
    }
}

/// Fails if `what`, which is plural and takes `bytes`, would bring the host close to running out of
/// memory.
pub fn check_room(what: impl Display, bytes: u64) -> Result<()> {
    let free = field(&fs::read_to_string("/proc/meminfo")?, "MemAvailable")? >> 20;
    let needed = (bytes >> 20) * 3 / 2;
    ensure!(needed <= free, "{what} need about {needed} MiB, and {free} are free");
    Ok(())
}

/// Estimates the kernel memory of a VM with one vCPU, which no process is charged with. Under
/// shadow paging, KVM allocates about 10 bytes for each page of the guest, touched or not.
pub fn held_by_kvm(guest_bytes: u64) -> u64 {
    (1 << 20) + guest_bytes / 4096 * 10
}

fn field(text: &str, name: &str) -> Result<u64> {
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    let value = value.with_context(|| format!("there is no {name}"))?;
    Ok(value.trim_end_matches("kB").trim().parse::<u64>()? << 10)
}

/// Returns the memory allocated to a page handler's bases, whether or not it is mapped. A base is
/// the memfd in which the handler keeps the pages that all clones of a snapshot share.
pub fn bases_of(handler: u32) -> Result<u64> {
    let entries = fs::read_dir(format!("/proc/{handler}/fd"));
    let entries = entries.context("cannot list the page handler's descriptors")?;
    let bases = entries.flatten().map(|entry| entry.path()).filter(|path| {
        path.read_link().is_ok_and(|to| to.to_string_lossy().starts_with("/memfd:mvm-base"))
    });
    // A base may be open more than once.
    let by_inode: HashMap<u64, u64> =
        bases.flat_map(fs::metadata).map(|base| (base.ino(), base.blocks() * 512)).collect();
    Ok(by_inode.values().sum())
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::unix::fs::FileExt;
    use std::process;

    use nix::sys::memfd::{MFdFlags, memfd_create};

    use super::*;

    #[test]
    fn usage_is_read_in_bytes() {
        let text = "Pss: 9 kB\nPss_Anon:  2 kB\nPss_File: 3 kB\nPss_Shmem: 4 kB\nVmPTE:\t 1 kB\n";
        let usage = Usage { anonymous: 2048, files: 3072, shared_memory: 4096, page_tables: 1024 };
        assert_eq!(Usage::parse(text).unwrap(), usage);
        assert!(Usage::of(process::id()).unwrap().anonymous > 0);
    }

    #[test]
    fn what_would_not_fit_is_named() {
        check_room("a few pages", 1 << 20).unwrap();
        let error = check_room("9 clones", 1 << 60).unwrap_err().to_string();
        assert!(error.starts_with("9 clones need about 1649267441664 MiB, and "), "{error}");
    }

    #[test]
    fn a_base_counts_once_and_without_its_holes() {
        let [base, other] = ["mvm-base", "other"]
            .map(|name| File::from(memfd_create(name, MFdFlags::MFD_CLOEXEC).unwrap()));
        let _again = base.try_clone().unwrap();
        for file in [&base, &other] {
            file.write_all_at(&vec![1; 2 << 20], 64 << 20).unwrap();
        }
        assert_eq!(bases_of(process::id()).unwrap(), 2 << 20);
    }
}
