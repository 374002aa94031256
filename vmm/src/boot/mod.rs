//! Direct boot by Linux's 64-bit protocol or by PVH, with no firmware.

mod acpi;
mod kernel;
mod linux;
mod notes;
mod pvh;

use std::fs::File;
use std::io::{self, Seek};

use linux_loader::loader::bootparam::boot_e820_entry;
use serde::{Deserialize, Serialize};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use self::kernel::{Entry, KernelImage};
use crate::cpu::Vcpu;
use crate::error::{Context, Error, Result};
use crate::{MachineConfig, PAGE_SIZE, layout};

/// The start of every Linux command line. `panic_warm` lets the VMM tell a panic from a reboot.
/// Without `pci=off`, Linux spends thousands of exits on searching for a bus that is not there.
const BASE_CMDLINE: &str = "console=ttyS0 reboot=k,panic_warm panic=-1 pci=off";
/// Keeps Linux from using CMPXCHG16B. In QEMU 7.2's emulation, that can copy an operand of an earlier
/// instruction into RFLAGS, and a nested page fault just after it makes those flags real.
const EMULATED_CMDLINE: &str = " clearcpuid=141";
/// The longest command line that a user can give. With the two texts above, it fits in Linux's 2048
/// bytes.
const MAX_CMDLINE: usize = 1980;
/// Every 64-bit Linux can reach an initramfs below this.
const INITRD_LIMIT: u64 = 2 << 30;
const RFLAGS_RESERVED: u64 = 2;

/// How a kernel is entered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum BootProtocol {
    /// Uses PVH if the kernel has a PVH entry point, unless it is Linux and has a 64-bit entry
    /// point too.
    #[default]
    Auto,
    Linux,
    Pvh,
}

/// What a machine boots.
pub(crate) struct BootFiles {
    pub kernel: File,
    pub initrd: Option<File>,
    pub cmdline: String,
    pub protocol: BootProtocol,
}

/// What both boot protocols tell a kernel, besides the data at fixed addresses.
struct BootInfo {
    /// The start and the length of the initramfs.
    initrd: Option<(GuestAddress, u64)>,
    memory_map: Vec<boot_e820_entry>,
    /// The length of the command line, with its NUL.
    cmdline_len: usize,
}

/// Checks that a file is a kernel that can be booted by `protocol`.
pub fn check_kernel(file: &File, protocol: BootProtocol) -> Result<()> {
    KernelImage::examine(file, protocol).map(drop)
}

/// Writes the kernel, the initramfs, the command line and the ACPI tables to `memory`, and points
/// `vcpu` at the kernel's entry. `devices` is the AML that describes the machine's devices.
pub(crate) fn load(
    config: MachineConfig,
    memory: &GuestMemoryMmap,
    vcpu: &Vcpu,
    mut files: BootFiles,
    devices: &[u8],
) -> Result<()> {
    let cmdline = &files.cmdline;
    if cmdline.len() > MAX_CMDLINE || cmdline.contains('\0') {
        let problem = format!("a kernel command line has at most {MAX_CMDLINE} bytes, none NUL");
        return Err(Error::Limit(problem));
    }
    let image = KernelImage::examine(&files.kernel, files.protocol)?;
    let initrd_len = files.initrd.as_ref().map(File::metadata).transpose();
    let initrd_len = initrd_len.context("examine the initramfs")?.map_or(0, |file| file.len());
    let initrd_start = place_initrd(config, image.end, initrd_len)?;

    image.load(memory, &mut files.kernel)?;
    if let Some(initrd) = &mut files.initrd {
        initrd.rewind().context("read the initramfs")?;
        let read = memory.read_exact_volatile_from(initrd_start, initrd, low(initrd_len) as usize);
        read.map_err(io::Error::other).context("read the initramfs")?;
    }
    // A unikernel would take Linux's options for its application's arguments.
    let cmdline = match image.entry {
        Entry::Pvh { is_linux: false, .. } => format!("{cmdline}\0"),
        _ if host_is_emulated() => format!("{BASE_CMDLINE}{EMULATED_CMDLINE} {cmdline}\0"),
        _ => format!("{BASE_CMDLINE} {cmdline}\0"),
    };
    write(memory, layout::CMDLINE, cmdline.as_bytes())?;
    write(memory, layout::ACPI, &acpi::tables(config.cpus(), devices))?;

    let initrd = files.initrd.map(|_| (initrd_start, initrd_len));
    let boot_info = BootInfo { initrd, memory_map: memory_map(config), cmdline_len: cmdline.len() };
    match image.entry {
        Entry::Linux { address, header } => {
            write(memory, layout::BOOT_PARAMS, &linux::parameters(header, &boot_info))?;
            linux::enter(memory, &vcpu.fd, address, image.end)
        }
        Entry::Pvh { address, .. } => {
            write(memory, layout::BOOT_PARAMS, &pvh::start_info(&boot_info))?;
            pvh::enter(memory, &vcpu.fd, address)
        }
    }
}

/// Chooses the address of the initramfs: as high as possible, which leaves the kernel room to grow.
fn place_initrd(config: MachineConfig, kernel_end: u64, len: u64) -> Result<GuestAddress> {
    let len = len.next_multiple_of(PAGE_SIZE as u64);
    let needed = kernel_end.saturating_add(len);
    let what = if len == 0 { "the kernel needs" } else { "the kernel and initramfs need" };
    if needed > INITRD_LIMIT {
        return Err(Error::Limit(format!("{what} more than the first 2 GiB, which is the limit")));
    }
    if needed > config.memory_bytes() {
        let (needed_mib, have_mib) = (needed.div_ceil(1 << 20), config.memory_bytes() >> 20);
        return Err(Error::TooLittleMemory { what, needed_mib, have_mib });
    }
    Ok(GuestAddress(config.memory_bytes().min(INITRD_LIMIT) - len))
}

/// The E820 map of the guest's RAM.
fn memory_map(config: MachineConfig) -> Vec<boot_e820_entry> {
    const RAM: u32 = 1;
    const RESERVED: u32 = 2;
    let entry = |addr: u64, end: u64, r#type| boot_e820_entry { addr, size: end - addr, r#type };
    let (firmware, kernel) = (layout::LOW_RAM_END.0, layout::KERNEL.0);
    let ram = layout::ram_ranges(config.memory_bytes());
    let ram = ram.map(|(start, len)| entry(start.0.max(kernel), start.0 + len, RAM));
    [entry(0, firmware, RAM), entry(firmware, kernel, RESERVED)].into_iter().chain(ram).collect()
}

/// Narrows an address or a size of boot data to 32 bits.
fn low(value: u64) -> u32 {
    value.try_into().expect("all boot data lies below 2 GiB")
}

fn write(memory: &GuestMemoryMmap, address: GuestAddress, bytes: &[u8]) -> Result<()> {
    memory.write_slice(bytes, address).map_err(io::Error::other).context("write the boot data")
}

/// Whether this process runs on QEMU's software CPU, as it does in the lab.
fn host_is_emulated() -> bool {
    let name = std::arch::x86_64::__cpuid(0x4000_0000);
    [name.ebx, name.ecx, name.edx].map(u32::to_le_bytes).as_flattened() == b"TCGTCGTCGTCG"
}
