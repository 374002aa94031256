//! The guest's physical address space, I/O ports and interrupt lines.
//!
//! A saved guest remembers these values, so changing one breaks existing snapshots.

use std::ops::Range;

use vm_memory::GuestAddress;

use crate::{PAGE_SIZE, PageRange};

pub const GDT: GuestAddress = GuestAddress(0x500);
/// Linux's boot parameters, or PVH's start info.
pub const BOOT_PARAMS: GuestAddress = GuestAddress(0x7000);
pub const BOOT_STACK: GuestAddress = GuestAddress(0x8ff0);
/// The boot page tables: up to four pages, which map the kernel.
pub const PAGE_TABLES: GuestAddress = GuestAddress(0x9000);
pub const CMDLINE: GuestAddress = GuestAddress(0x2_0000);
/// From here up to `KERNEL`, a PC has firmware and video memory.
pub const LOW_RAM_END: GuestAddress = GuestAddress(0x9_fc00);
/// Where a guest searches for the ACPI root pointer. The tables follow it.
pub const ACPI: GuestAddress = GuestAddress(0xe_0000);
/// No part of a kernel may lie below this.
pub const KERNEL: GuestAddress = GuestAddress(0x10_0000);

/// RAM stops here and goes on at `HOLE_END`. Memory-mapped devices lie between.
const HOLE_START: GuestAddress = GuestAddress(3 << 30);
/// The start of the virtio devices' registers. Each device has one slot of `SLOT_SIZE` bytes.
const SLOTS: u32 = 0xd000_0000;
pub const SLOT_SIZE: u32 = 0x1000;
/// Where the guest reads its VMGenID.
pub const GENERATION: u32 = 0xd010_0000;
// The agent's mailbox follows, at `mvm_wire::mailbox::ADDRESS`.
pub const IOAPIC: u32 = 0xfec0_0000;
pub const LAPIC: u32 = 0xfee0_0000;
/// Three pages that Intel CPUs need for real mode.
pub const KVM_TSS: usize = 0xfffb_d000;
const HOLE_END: GuestAddress = GuestAddress(4 << 30);

pub const I8042_DATA_PORT: u16 = 0x60;
pub const I8042_COMMAND_PORT: u16 = 0x64;
pub const UART_PORT: u16 = 0x3f8;
pub const SLEEP_PORT: u16 = 0x600;

pub const KEYBOARD_IRQ: u32 = 1;
/// It is not on the I/O APIC's last pin, which Nanos takes to be in use.
pub const GENERATION_IRQ: u32 = 3;
pub const UART_IRQ: u32 = 4;
const FIRST_SLOT_IRQ: u32 = 5;

/// The position of a virtio device, which fixes its MMIO address and its interrupt line. Linux
/// names the disks in the order of their slots. `devices/virtio/mod.rs` assigns the slots.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Slot(pub u32);

impl Slot {
    /// The slot of the network device, which every machine has.
    pub const NET: Self = Self(2);

    pub fn address(self) -> u32 {
        SLOTS + self.0 * SLOT_SIZE
    }

    pub fn irq(self) -> u32 {
        FIRST_SLOT_IRQ + self.0
    }
}

/// The one or two ranges of guest addresses that `bytes` of RAM take up, each as a start and a
/// length.
pub fn ram_ranges(bytes: u64) -> impl Iterator<Item = (GuestAddress, u64)> {
    let low = bytes.min(HOLE_START.0);
    [(GuestAddress(0), low), (HOLE_END, bytes - low)].into_iter().filter(|&(_, len)| len > 0)
}

/// The one or two ranges of guest addresses that `pages` take up, each as a start and a length.
pub fn ranges_of(pages: PageRange) -> impl Iterator<Item = (GuestAddress, u64)> {
    let (start, len) = (pages.offset() as u64, pages.bytes() as u64);
    let low = HOLE_START.0.saturating_sub(start).min(len);
    let high_start = GuestAddress(start + low + HOLE_END.0 - HOLE_START.0);
    [(GuestAddress(start), low), (high_start, len - low)].into_iter().filter(|&(_, len)| len > 0)
}

/// The numbers of the whole pages in a range of guest addresses. Returns `None` if the range
/// overlaps the MMIO hole below 4 GiB.
pub fn pages_in(start: u64, len: u64) -> Option<Range<u32>> {
    let end = start.checked_add(len)?;
    let gap = if end <= HOLE_START.0 { 0 } else { HOLE_END.0 - HOLE_START.0 };
    let page = PAGE_SIZE as u64;
    let numbers = (gap == 0 || start >= HOLE_END.0)
        .then(|| (start - gap).div_ceil(page)..(end - gap) / page)?;
    Some(numbers.start.try_into().ok()?..numbers.end.try_into().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_of_pages_is_split_at_the_hole() {
        let ranges = |pages: Range<u32>| -> Vec<_> {
            ranges_of(pages.into()).map(|(start, len)| (start.0, len)).collect()
        };
        assert_eq!(ranges(1..3), [(4096, 8192)]);
        assert_eq!(ranges(786_431..786_434), [((3 << 30) - 4096, 4096), (4 << 30, 8192)]);
        assert_eq!(ranges(786_433..786_434), [((4 << 30) + 4096, 4096)]);
    }

    #[test]
    fn pages_are_numbered_without_the_hole() {
        const GIB: u64 = 1 << 30;
        assert_eq!(pages_in(100, 3 * 4096), Some(1..3));
        assert_eq!(pages_in(4 * GIB + 4096, 4096), Some(786_433..786_434));
        for (start, len) in [(3 * GIB - 4096, 8192), (4 * GIB - 4096, 8192), (u64::MAX, 2)] {
            assert_eq!(pages_in(start, len), None);
        }
    }
}
