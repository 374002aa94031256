//! Asks `/proc/self/pagemap` which pages of this process are present, private or written.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use vm_memory::VolatileSlice;

use super::mapping::Mapping;
use super::{PAGE_SIZE, PageRange, PageSet};
use crate::error::{Context, Result};

/// The open file. It is opened before the sandbox is applied, after which there is no `/proc`.
pub(super) struct PageMap(File);

/// `struct pm_scan_arg`
#[repr(C)]
#[derive(Default)]
struct Scan {
    size: u64,
    flags: u64,
    start: u64,
    end: u64,
    walk_end: u64,
    vec: u64,
    vec_len: u64,
    max_pages: u64,
    category_inverted: u64,
    category_mask: u64,
    category_anyof_mask: u64,
    return_mask: u64,
}

nix::ioctl_readwrite!(pagemap_scan, b'f', 16, Scan);

impl PageMap {
    pub fn open() -> Result<Self> {
        File::open("/proc/self/pagemap").map(Self).context("open /proc/self/pagemap")
    }

    /// Whether every page of a short slice is in this process's page tables.
    pub fn is_present(&self, slice: &VolatileSlice) -> io::Result<bool> {
        const PRESENT: u64 = 1 << 63;
        let start = slice.ptr_guard().as_ptr().addr();
        let pages = start / PAGE_SIZE..(start + slice.len()).div_ceil(PAGE_SIZE);
        let mut entries = vec![[0; 8]; pages.len()];
        self.0.read_exact_at(entries.as_flattened_mut(), pages.start as u64 * 8)?;
        Ok(entries.into_iter().all(|entry| u64::from_ne_bytes(entry) & PRESENT != 0))
    }

    /// Finds the written private pages among `runs` with `PAGEMAP_SCAN`, and may protect them.
    pub fn written_pages(
        &self,
        mapping: &Mapping,
        runs: impl Iterator<Item = PageRange>,
        protect: bool,
    ) -> io::Result<PageSet> {
        const PROTECT_MATCHING: u64 = 1;
        const FAIL_UNLESS_TRACKED: u64 = 2;
        const WRITTEN: u64 = 1 << 1;
        const FILE: u64 = 1 << 2;
        const PRESENT_OR_SWAPPED: u64 = 0b11 << 3;

        let query = Scan {
            flags: FAIL_UNLESS_TRACKED | if protect { PROTECT_MATCHING } else { 0 },
            category_inverted: FILE,
            category_mask: WRITTEN | FILE,
            category_anyof_mask: PRESENT_OR_SWAPPED,
            return_mask: WRITTEN,
            ..Scan::default()
        };
        self.matching(mapping, runs, query)
    }

    /// Finds the pages that are in this process's page tables, whether written or not.
    pub fn present_pages(&self, mapping: &Mapping) -> io::Result<PageSet> {
        const PRESENT: u64 = 1 << 3;
        let query = Scan { category_mask: PRESENT, return_mask: PRESENT, ..Scan::default() };
        self.matching(mapping, [(0..mapping.pages()).into()].into_iter(), query)
    }

    /// Runs `PAGEMAP_SCAN` over `runs`, with the flags and categories of `query`.
    fn matching(
        &self,
        mapping: &Mapping,
        runs: impl Iterator<Item = PageRange>,
        query: Scan,
    ) -> io::Result<PageSet> {
        let origin = mapping.address().addr() as u64;
        let page = |address: u64| u32::try_from((address - origin) / PAGE_SIZE as u64);
        // `struct page_region`: a start, an end and categories.
        let mut found = vec![[0u64; 3]; 512];
        let mut scan = Scan {
            size: size_of::<Scan>() as u64,
            vec: found.as_mut_ptr().expose_provenance() as u64,
            vec_len: found.len() as u64,
            ..query
        };
        let mut set = PageSet::default();
        for run in runs {
            scan.start = origin + run.offset() as u64;
            scan.end = scan.start + run.bytes() as u64;
            while scan.start < scan.end {
                // SAFETY: `vec` points to `vec_len` regions, which outlive the call.
                let count = unsafe { pagemap_scan(self.0.as_raw_fd(), &mut scan) }?;
                for &[start, end, _] in found.iter().take(count.unsigned_abs() as usize) {
                    let pages = page(start).and_then(|first| Ok(first..page(end)?));
                    set.insert(pages.map_err(io::Error::other)?);
                }
                scan.start = scan.walk_end;
            }
        }
        Ok(set)
    }

    /// Finds all pages of which this process has a private copy.
    pub fn private_pages(&self, mapping: &Mapping) -> io::Result<PageSet> {
        const PRESENT_OR_SWAPPED: u64 = 0b11 << 62;
        const FILE: u64 = 1 << 61;
        const BATCH: u32 = 8192;

        let (mut set, pages) = (PageSet::default(), mapping.pages());
        let mut entries = vec![[0; 8]; BATCH as usize];
        let origin = (mapping.address().addr() / PAGE_SIZE) as u64;
        for first in (0..pages).step_by(BATCH as usize) {
            let entries = &mut entries[..BATCH.min(pages - first) as usize];
            let offset = (origin + u64::from(first)) * 8;
            self.0.read_exact_at(entries.as_flattened_mut(), offset)?;
            for (page, entry) in (first..).zip(entries.iter().copied().map(u64::from_ne_bytes)) {
                if entry & PRESENT_OR_SWAPPED != 0 && entry & FILE == 0 {
                    set.insert(page..page + 1);
                }
            }
        }
        Ok(set)
    }
}
