//! Runs one vCPU, and turns its exits into device accesses.

use kvm_ioctls::VcpuExit;
use mvm_wire::ExitRecord;
use nix::errno::Errno;
use vm_memory::{Bytes, GuestAddress};

use super::Vcpu;
use crate::devices::{Devices, PowerEvent};

impl Vcpu {
    /// Runs the vCPU. Returns `None` when it is kicked, or else the reason why the machine has
    /// ended.
    pub(super) fn run(&mut self, devices: &Devices) -> Option<ExitRecord> {
        // This tells the guest that it was paused, so that its watchdogs do not report a lockup. It
        // fails for a guest without kvmclock, which does not need it.
        let _ = self.fd.kvmclock_ctrl();
        loop {
            let event = match self.fd.run() {
                Ok(VcpuExit::IoIn(port, data)) => {
                    devices.ports.read(port.into(), data);
                    None
                }
                Ok(VcpuExit::IoOut(port, data)) => devices.ports.write(port.into(), data),
                Ok(VcpuExit::MmioRead(address, data)) => {
                    devices.mmio.read(address, data);
                    None
                }
                Ok(VcpuExit::MmioWrite(address, data)) => devices.mmio.write(address, data),
                Ok(VcpuExit::Shutdown) => return self.failure("the guest crashed (triple fault)"),
                Ok(VcpuExit::InternalError) => {
                    return self.failure(
                        "KVM could not run a guest instruction; a KVM without VT-x or SVM, such \
                         as PVM, cannot boot stock Linux, so try `mvm doctor` and `mvm lab`",
                    );
                }
                Ok(other) => {
                    let what = format!("KVM stopped the guest ({other:?})");
                    return self.failure(&what);
                }
                Err(error) => match Errno::from_raw(error.errno()) {
                    Errno::EINTR => return None,
                    // A secondary vCPU has received its INIT.
                    Errno::EAGAIN => None,
                    errno => {
                        return self.failure(&format!("KVM could not run the guest ({errno})"));
                    }
                },
            };
            if let Some(event) = event {
                return Some(self.power_exit(event));
            }
        }
    }

    /// The record of a crash, with the guest's instruction pointer.
    fn failure(&self, what: &str) -> Option<ExitRecord> {
        let place = self.fd.get_regs().map(|regs| format!(" [rip {:#x}]", regs.rip));
        Some(ExitRecord::failure(format!("{what}{}", place.unwrap_or_default())))
    }

    /// The record of a guest that has ended its machine itself.
    fn power_exit(&self, event: PowerEvent) -> ExitRecord {
        // With `reboot=panic_warm`, Linux asks the firmware for a warm start only after a panic.
        const RESET_FLAG: GuestAddress = GuestAddress(0x472);
        const WARM: u16 = 0x1234;
        let reason = match event {
            PowerEvent::Exit(status) => {
                let reason = format!("its command exited with status {status}");
                return ExitRecord::exited(status, reason);
            }
            PowerEvent::Off => "the guest powered off",
            PowerEvent::Reset if self.vm.ram.guest().read_obj(RESET_FLAG).ok() == Some(WARM) => {
                return ExitRecord::failure("the guest's kernel panicked");
            }
            PowerEvent::Reset => "the guest reset",
        };
        ExitRecord::exited(0, reason)
    }
}
