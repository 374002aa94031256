//! The KVM VM, together with the RAM that its memory slots point into.

#![allow(unsafe_code)]

use std::os::fd::AsRawFd;

use kvm_bindings::{KVMIO, kvm_ioeventfd, kvm_userspace_memory_region};
use kvm_ioctls::{Kvm, VmFd};
use nix::sys::eventfd::{EfdFlags, EventFd};
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_QUEUE_NOTIFY;
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use crate::error::{Context, Error, Result};
use crate::layout::{self, Slot};
use crate::memory::Ram;

/// A KVM VM and its RAM. One struct owns both, so that the RAM is never unmapped under KVM.
pub(crate) struct Vm {
    pub fd: VmFd,
    pub ram: Ram,
    /// KVM signals this when the guest notifies the network device, and lets the vCPU run on. It is
    /// made with the VM, because registering it can wait for an SRCU grace period.
    pub net_notifier: EventFd,
}

// kvm-ioctls takes only the eventfds of another crate.
nix::ioctl_write_ptr!(register_ioeventfd, KVMIO, 0x79, kvm_ioeventfd);

/// Checks that `/dev/kvm` can be opened now, and is KVM. It makes no VM, so it is cheap.
pub fn check_kvm() -> Result<()> {
    if open_kvm()?.get_api_version() < 0 {
        return Err(Error::NoKvm(std::io::Error::last_os_error()));
    }
    Ok(())
}

pub(crate) fn open_kvm() -> Result<Kvm> {
    Kvm::new().map_err(|cause| Error::NoKvm(cause.into()))
}

/// Creates an empty VM, and retries if the call is interrupted.
///
/// `KVM_CREATE_VM` locks each of the process's mappings, and gives up with `EINTR` if a signal or
/// other work for the thread is pending meanwhile. The kernel does not restart the call.
pub(crate) fn create_vm(kvm: &Kvm) -> Result<VmFd> {
    loop {
        match kvm.create_vm() {
            Err(error) if error.errno() == nix::libc::EINTR => {}
            other => return other.context("create a VM"),
        }
    }
}

impl Vm {
    /// Creates a VM with `ram` and an in-kernel interrupt controller, but no vCPUs.
    pub fn new(ram: Ram) -> Result<Self> {
        let fd = create_vm(&open_kvm()?)?;
        // Slots go in before the interrupt controller: after it, each waits milliseconds for an
        // SRCU grace period.
        for (slot, region) in (0..).zip(ram.guest().iter()) {
            let region = kvm_userspace_memory_region {
                slot,
                flags: 0,
                guest_phys_addr: region.start_addr().0,
                memory_size: region.len(),
                userspace_addr: region.as_ptr() as u64,
            };
            // SAFETY: the regions are disjoint, and stay mapped for as long as `ram` lives. Each
            // vCPU holds on to this `Vm`, so none can run after that.
            unsafe { fd.set_user_memory_region(region) }.context("give the VM its memory")?;
        }
        let net_notifier = EventFd::from_flags(EfdFlags::EFD_CLOEXEC).context("make an eventfd")?;
        let addr = (Slot::NET.address() + VIRTIO_MMIO_QUEUE_NOTIFY).into();
        let write =
            kvm_ioeventfd { addr, len: 4, fd: net_notifier.as_raw_fd(), ..Default::default() };
        // SAFETY: the request only reads `write`.
        unsafe { register_ioeventfd(fd.as_raw_fd(), &write) }.context("register an ioeventfd")?;
        fd.set_tss_address(layout::KVM_TSS).context("place the TSS")?;
        fd.create_irq_chip().context("create the interrupt controller")?;
        Ok(Self { fd, ram, net_notifier })
    }
}
