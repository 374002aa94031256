//! `KVM_PRE_FAULT_MEMORY`, which kvm-ioctls lacks. It needs Linux 6.11 and nested paging.

#![allow(unsafe_code)]

use std::os::fd::AsRawFd;

use kvm_bindings::{KVM_CAP_PRE_FAULT_MEMORY, KVMIO, kvm_pre_fault_memory};

use super::Vcpu;
use crate::error::{Context, Result};
use crate::{PAGE_SIZE, PageRange, layout};

nix::ioctl_readwrite!(pre_fault_memory, KVMIO, 0xd5, kvm_pre_fault_memory);

impl Vcpu {
    pub fn can_prefault(&self) -> bool {
        self.vm.fd.check_extension_raw(KVM_CAP_PRE_FAULT_MEMORY.into()) > 0
    }

    /// Enters `pages` into KVM's page tables, which all vCPUs share, as if the guest had read them.
    /// So no page is copied, and only a page that is private already becomes writable.
    pub fn prefault(&self, pages: PageRange) -> Result<()> {
        for (start, size) in layout::ranges_of(pages) {
            let mut range = kvm_pre_fault_memory { gpa: start.0, size, ..Default::default() };
            // KVM may do only a part, and then leaves the rest in `range`.
            while range.size >= PAGE_SIZE as u64 {
                // SAFETY: `range` is the structure that the call reads and writes.
                unsafe { pre_fault_memory(self.fd.as_raw_fd(), &mut range) }
                    .context("prefault the guest's memory")?;
            }
        }
        Ok(())
    }
}
