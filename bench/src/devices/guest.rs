//! The guest that both VMMs boot: a kernel in ELF form, and an initramfs with one program.

use std::fs::File;
use std::io::BufWriter;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use mvm_linux::{Initramfs, Kernel};

use super::DeviceBench;
use crate::Context;
use crate::linux::LinuxKernel;

/// The program in `fixtures/workloads/devices`.
const INIT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/devices-init"));
const MODULES: &[&str] = &["virtio_mmio", "virtio_blk", "virtio_net", "vmw_vsock_virtio_transport"];
/// IPv6 is off, since its announcements would be counted with the transfers.
const CMDLINE: &str = "console=ttyS0 reboot=k panic=-1 pci=off ipv6.disable=1";
/// The guest's memory, besides the buffer that holds a transfer.
const BASE_MEMORY: u64 = 160 << 20;

pub struct GuestFiles {
    name: String,
    pub kernel: PathBuf,
    pub initrd: PathBuf,
    pub cmdline: String,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
}

impl GuestFiles {
    /// Writes the initramfs into `folder`, and the kernel too if it has to be unpacked.
    pub fn write(args: &DeviceBench, context: &Context, folder: &Path) -> Result<Self> {
        let kernel = LinuxKernel::find(args.kernel.as_deref(), context, folder)?;
        let (mut archive, initrd) = (Initramfs::default(), folder.join("initrd"));
        archive.add("init", INIT.to_vec());
        if let Some(package) = Kernel::at(&kernel.image) {
            archive.add_modules("modules", package.modules(MODULES)?);
        }
        let written = File::create(&initrd).and_then(|file| archive.write_to(BufWriter::new(file)));
        written.context("cannot write the guest's initramfs")?;
        Ok(Self {
            name: kernel.name(),
            kernel: kernel.elf,
            initrd,
            cmdline: format!("{CMDLINE} {}", kernel.cmdline),
            memory_bytes: BASE_MEMORY + args.size,
            disk_bytes: args.size,
        })
    }

    pub fn description(&self) -> String {
        format!("{} in {} MiB", self.name, self.memory_bytes >> 20)
    }
}
