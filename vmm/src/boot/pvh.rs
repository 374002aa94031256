//! The PVH boot protocol: a start info structure, and 32-bit protected mode without paging.

use kvm_bindings::{kvm_dtable, kvm_regs, kvm_segment};
use kvm_ioctls::VcpuFd;
use linux_loader::loader::elf::start_info::{
    hvm_memmap_table_entry, hvm_modlist_entry, hvm_start_info,
};
use vm_memory::{ByteValued, GuestAddress, GuestMemoryMmap};
use zerocopy::IntoBytes;

use super::{BootInfo, RFLAGS_RESERVED, low, write};
use crate::error::{Context, Result};
use crate::layout;

/// `XEN_HVM_START_MAGIC_VALUE`, by which the kernel recognizes the start info.
const MAGIC: u32 = 0x336e_c578;
/// The version of the start info. This is the first that has a memory map.
const VERSION: u32 = 1;
/// Protected mode, and the ET bit, which cannot be cleared.
const CR0_PROTECTED: u64 = 1 << 4 | 1;

/// Descriptors for code, data and a busy TSS, which match the segment registers that `enter` sets.
const GDT: [u64; 4] = [0, 0x00cf_9b00_0000_ffff, 0x00cf_9300_0000_ffff, 0x0000_8b00_0000_0067];
const GDT_LIMIT: u16 = 4 * 8 - 1;

/// The start info, followed by the list of modules and the memory map that it points to. The bytes
/// must be written at `layout::BOOT_PARAMS`.
pub(super) fn start_info(boot_info: &BootInfo) -> Vec<u8> {
    let mut bytes = vec![0; size_of::<hvm_start_info>()];
    let next_address = |bytes: &[u8]| layout::BOOT_PARAMS.0 + bytes.len() as u64;
    let mut info = hvm_start_info {
        magic: MAGIC,
        version: VERSION,
        cmdline_paddr: layout::CMDLINE.0,
        rsdp_paddr: layout::ACPI.0,
        memmap_entries: low(boot_info.memory_map.len() as u64),
        ..Default::default()
    };
    if let Some((start, size)) = boot_info.initrd {
        (info.nr_modules, info.modlist_paddr) = (1, next_address(&bytes));
        bytes.extend(hvm_modlist_entry { paddr: start.0, size, ..Default::default() }.as_slice());
    }
    info.memmap_paddr = next_address(&bytes);
    for range in &boot_info.memory_map {
        let (addr, size, type_) = (range.addr, range.size, range.r#type);
        bytes.extend(hvm_memmap_table_entry { addr, size, type_, reserved: 0 }.as_slice());
    }
    bytes[..size_of::<hvm_start_info>()].copy_from_slice(info.as_slice());
    bytes
}

/// Puts `vcpu` in 32-bit protected mode at `entry`.
pub(super) fn enter(memory: &GuestMemoryMmap, vcpu: &VcpuFd, entry: GuestAddress) -> Result<()> {
    write(memory, layout::GDT, GDT.as_bytes())?;

    let present = kvm_segment { present: 1, ..Default::default() };
    let flat = kvm_segment { limit: u32::MAX, s: 1, g: 1, db: 1, ..present };
    let data = kvm_segment { selector: 0x10, type_: 0x3, ..flat };
    let mut sregs = vcpu.get_sregs().context("read the system registers")?;
    sregs.cs = kvm_segment { selector: 0x08, type_: 0xb, ..flat };
    [sregs.ds, sregs.es, sregs.fs, sregs.gs, sregs.ss] = [data; 5];
    sregs.tr = kvm_segment { selector: 0x18, type_: 0xb, limit: 0x67, ..present };
    sregs.gdt = kvm_dtable { base: layout::GDT.0, limit: GDT_LIMIT, ..Default::default() };
    sregs.idt = kvm_dtable::default();
    (sregs.cr0, sregs.cr4, sregs.efer) = (CR0_PROTECTED, 0, 0);
    vcpu.set_sregs(&sregs).context("set the system registers")?;

    // The protocol promises no stack, but Nanos calls a function before it has set one up.
    let (rip, rbx, rsp) = (entry.0, layout::BOOT_PARAMS.0, layout::BOOT_STACK.0);
    let regs = kvm_regs { rip, rbx, rsp, rflags: RFLAGS_RESERVED, ..Default::default() };
    vcpu.set_regs(&regs).context("set the registers")
}
