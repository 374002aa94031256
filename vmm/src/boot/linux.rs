//! Linux's 64-bit boot protocol: boot parameters, flat segments and an identity mapping.

use kvm_bindings::{kvm_dtable, kvm_regs, kvm_segment};
use kvm_ioctls::VcpuFd;
use linux_loader::loader::bootparam::{boot_params, setup_header};
use vm_memory::{ByteValued, GuestAddress, GuestMemoryMmap};
use zerocopy::IntoBytes;

use super::{BootInfo, RFLAGS_RESERVED, low, write};
use crate::error::{Context, Result};
use crate::layout;

const CR0_PROTECTED_PAGED: u64 = 1 << 31 | 1 << 4 | 1;
const CR4_PAE: u64 = 1 << 5;
const EFER_LONG_MODE: u64 = 1 << 10 | 1 << 8;

/// The boot GDT. The protocol wants code at selector 0x10 and data at 0x18.
const GDT: [u64; 4] = [0, 0, 0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff];
const GDT_LIMIT: u16 = 4 * 8 - 1;

/// Builds `struct boot_params`, also known as the zero page.
pub(super) fn parameters(mut hdr: setup_header, boot_info: &BootInfo) -> Vec<u8> {
    hdr.type_of_loader = 0xff;
    hdr.cmd_line_ptr = low(layout::CMDLINE.0);
    // A bzImage states its own limit here. Nanos takes the field for the line's length.
    hdr.cmdline_size = { hdr.cmdline_size }.max(low(boot_info.cmdline_len as u64));
    if let Some((start, len)) = boot_info.initrd {
        (hdr.ramdisk_image, hdr.ramdisk_size) = (low(start.0), low(len));
    }
    let mut params = boot_params { hdr, acpi_rsdp_addr: layout::ACPI.0, ..Default::default() };
    for &entry in &boot_info.memory_map {
        params.e820_table[usize::from(params.e820_entries)] = entry;
        params.e820_entries += 1;
    }
    params.as_slice().to_vec()
}

/// Puts `vcpu` in long mode at `entry`, in a kernel that ends at the address `end`.
pub(super) fn enter(
    memory: &GuestMemoryMmap,
    vcpu: &VcpuFd,
    entry: GuestAddress,
    end: u64,
) -> Result<()> {
    write(memory, layout::GDT, GDT.as_bytes())?;
    write(memory, layout::PAGE_TABLES, page_tables(end.div_ceil(1 << 30)).as_bytes())?;

    let flat = kvm_segment { limit: u32::MAX, present: 1, s: 1, g: 1, ..Default::default() };
    let data = kvm_segment { selector: 0x18, type_: 0x3, db: 1, ..flat };
    let mut sregs = vcpu.get_sregs().context("read the system registers")?;
    sregs.cs = kvm_segment { selector: 0x10, type_: 0xb, l: 1, ..flat };
    [sregs.ds, sregs.es, sregs.fs, sregs.gs, sregs.ss] = [data; 5];
    sregs.gdt = kvm_dtable { base: layout::GDT.0, limit: GDT_LIMIT, ..Default::default() };
    sregs.idt = kvm_dtable::default();
    sregs.cr0 = CR0_PROTECTED_PAGED;
    sregs.cr3 = layout::PAGE_TABLES.0;
    sregs.cr4 = CR4_PAE;
    sregs.efer = EFER_LONG_MODE;
    vcpu.set_sregs(&sregs).context("set the system registers")?;

    let regs = kvm_regs {
        rip: entry.0,
        rsp: layout::BOOT_STACK.0,
        rsi: layout::BOOT_PARAMS.0,
        rflags: RFLAGS_RESERVED,
        ..Default::default()
    };
    vcpu.set_regs(&regs).context("set the registers")
}

/// An identity mapping of the first `gib` GiB: one PML4, one PDPT, and a directory of 2 MiB pages for
/// each GiB. It maps no more than the kernel needs, since Nanos builds its own tables on top of these.
fn page_tables(gib: u64) -> Vec<u64> {
    const PRESENT_WRITABLE: u64 = 0b11;
    const LARGE: u64 = 1 << 7;
    let table = |n: u64| (layout::PAGE_TABLES.0 + n * 4096) | PRESENT_WRITABLE;
    let mut entries = vec![table(1)];
    entries.resize(512, 0);
    entries.extend((2..2 + gib).map(table));
    entries.resize(1024, 0);
    entries.extend((0..gib * 512).map(|n| n << 21 | LARGE | PRESENT_WRITABLE));
    entries
}
