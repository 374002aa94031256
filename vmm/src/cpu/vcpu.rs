//! One vCPU, and its saved state.

use std::sync::Arc;

use kvm_bindings::{kvm_debugregs, kvm_lapic_state, kvm_mp_state, kvm_regs, kvm_sregs};
use kvm_bindings::{kvm_vcpu_events, kvm_xcrs};
use kvm_ioctls::{Cap, VcpuFd};
use serde::{Deserialize, Serialize};

use super::{CpuModel, cpuid, msr, xsave};
use crate::error::{Context, Result};
use crate::parts::StatePart;
use crate::vm::Vm;

/// One KVM vCPU.
pub(crate) struct Vcpu {
    pub fd: VcpuFd,
    pub(super) vm: Arc<Vm>,
    /// The MSRs that `save` reads.
    msrs: Vec<u32>,
}

/// Sets the bits in `mask` of one MSR to those of `value`, before a boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MsrChange {
    pub index: u32,
    pub mask: u64,
    pub value: u64,
}

/// The saved registers of one vCPU. The `kvm_*` types are the kernel's ABI, so their layout never
/// changes.
#[derive(Serialize, Deserialize)]
pub(crate) struct VcpuState {
    mp_state: kvm_mp_state,
    regs: kvm_regs,
    sregs: kvm_sregs,
    /// The floating-point and vector registers, as an XSAVE area.
    pub xsave: Vec<u32>,
    /// The extended control registers, or `None` on a host without XSAVE.
    xcrs: Option<kvm_xcrs>,
    debug_regs: kvm_debugregs,
    lapic: kvm_lapic_state,
    pub msrs: Vec<(u32, u64)>,
    events: kvm_vcpu_events,
}

impl StatePart for VcpuState {
    const KIND: &str = "vcpu";
    const VERSION: u32 = 1;
}

impl VcpuState {
    /// The saved value of an MSR, if the host that saved it had that MSR.
    pub fn msr(&self, index: u32) -> Option<u64> {
        self.msrs.iter().find(|msr| msr.0 == index).map(|msr| msr.1)
    }
}

impl Vcpu {
    /// Creates vCPU `id` of `count`, with the CPUID and the TSC rate of `model`.
    pub fn new(vm: &Arc<Vm>, model: &CpuModel, id: u8, count: u8, has_smt: bool) -> Result<Self> {
        let fd = vm.fd.create_vcpu(id.into()).context("create a vCPU")?;
        // The CPUID is set first, because it decides which registers and values KVM accepts.
        fd.set_cpuid2(&cpuid::for_vcpu(&model.cpuid, id, count, has_smt)?)
            .context("set the CPUID")?;
        if !model.has_tsc_rate(fd.get_tsc_khz().context("read the TSC's rate")?) {
            fd.set_tsc_khz(model.tsc_khz).context("set the TSC's rate")?;
        }
        Ok(Self { fd, vm: vm.clone(), msrs: model.msrs.clone() })
    }

    /// Does what a PC's firmware would do before a boot: it turns on fast string operations and
    /// caching. It then makes the user's `changes`.
    pub fn power_on(&self, changes: &[MsrChange]) -> Result<()> {
        const ENABLED_WRITE_BACK: u64 = 1 << 11 | 6;
        msr::set(&self.fd, &[(msr::MISC_ENABLE, 1), (msr::MTRR_DEFAULT_TYPE, ENABLED_WRITE_BACK)])?;
        for &MsrChange { index, mask, value } in changes {
            for (_, old) in msr::get(&self.fd, &[index])? {
                msr::set(&self.fd, &[(index, old & !mask | value & mask)])?;
            }
        }
        Ok(())
    }

    /// Reads the vCPU's state. Every vCPU of the machine must be stopped.
    pub fn save(&self) -> Result<VcpuState> {
        let fd = &self.fd;
        // Reading the MP state takes in pending INIT and SIPI signals, which changes the rest.
        // The events go last, because the other reads may change them.
        Ok(VcpuState {
            mp_state: fd.get_mp_state().context("save the MP state")?,
            regs: fd.get_regs().context("save the registers")?,
            sregs: fd.get_sregs().context("save the system registers")?,
            xsave: xsave::get(&self.vm.fd, fd)?,
            xcrs: self
                .vm
                .fd
                .check_extension(Cap::Xcrs)
                .then(|| fd.get_xcrs())
                .transpose()
                .context("save XCR0")?,
            debug_regs: fd.get_debug_regs().context("save the debug registers")?,
            lapic: fd.get_lapic().context("save the local APIC")?,
            msrs: msr::get(fd, &self.msrs)?,
            events: fd.get_vcpu_events().context("save the pending events")?,
        })
    }

    /// Restores all but the TSC and its deadline, which [`super::restore_tscs`] does afterwards for
    /// all vCPUs together. May touch guest memory, so a lazy machine's handler must be serving.
    pub fn restore(&mut self, state: &VcpuState) -> Result<()> {
        let fd = &self.fd;
        // The system registers hold the APIC's base and mode, so they precede the APIC.
        // Setting the registers clears pending exceptions, so the events go last.
        fd.set_mp_state(state.mp_state).context("restore the MP state")?;
        fd.set_regs(&state.regs).context("restore the registers")?;
        fd.set_sregs(&state.sregs).context("restore the system registers")?;
        xsave::set(&self.vm.fd, fd, &state.xsave)?;
        state.xcrs.iter().try_for_each(|xcrs| fd.set_xcrs(xcrs)).context("restore XCR0")?;
        fd.set_debug_regs(&state.debug_regs).context("restore the debug registers")?;
        fd.set_lapic(&state.lapic).context("restore the local APIC")?;
        self.msrs = msr::restore(fd, &state.msrs)?;
        fd.set_vcpu_events(&state.events).context("restore the pending events")
    }
}
