//! Reads and writes model-specific registers (MSRs), and reports each one that KVM refuses.
//!
//! KVM's ioctls stop at the first register that they refuse, and still report success, with a
//! count.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use kvm_bindings::{KVM_MAX_MSR_ENTRIES, Msrs, kvm_msr_entry};
use kvm_ioctls::{Kvm, VcpuFd};

use crate::error::{Context, Error, Result};

pub(super) const TSC: u32 = 0x10;
pub(super) const TSC_ADJUST: u32 = 0x3b;
pub(crate) const ARCH_CAPABILITIES: u32 = 0x10a;
pub(super) const MISC_ENABLE: u32 = 0x1a0;
pub(super) const MTRR_DEFAULT_TYPE: u32 = 0x2ff;
pub(super) const TSC_DEADLINE: u32 = 0x6e0;

/// MSRs that KVM supports but leaves out of its list: the MTRRs.
const UNLISTED: &[RangeInclusive<u32>] =
    &[0x200..=0x20f, 0x250..=0x250, 0x258..=0x259, 0x268..=0x26f, 0x2ff..=0x2ff];

/// MSRs of features that guests are not offered, which therefore need no saving.
const UNUSED: &[RangeInclusive<u32>] = &[
    0x480..=0x493,             // VMX
    0x6a0..=0x6a8,             // Shadow stacks
    0x4000_0000..=0x4000_01ff, // Hyper-V
    0xc001_0200..=0xc001_020b, // AMD's core performance counters
];

/// MSRs that only some hosts have and that do not start at zero, with their values at reset.
const AT_RESET: &[(u32, u64)] = &[
    (0x9e, 0x3_0000),       // SMBASE, in kernels that are built with SMM
    (0xc000_0104, 1 << 32), // AMD's TSC ratio
];

/// Whether an MSR still has its value from reset. The guest will not miss such an MSR on a host
/// that lacks it.
pub(crate) fn is_untouched(msr: (u32, u64)) -> bool {
    msr.1 == 0 || AT_RESET.contains(&msr)
}

/// The MSRs that a snapshot should hold: those in use that `vcpu` can both read and write.
pub(super) fn saveable(kvm: &Kvm, vcpu: &VcpuFd) -> Result<Vec<u32>> {
    let listed = kvm.get_msr_index_list().context("list KVM's MSRs")?;
    let candidates: BTreeSet<u32> =
        listed.as_slice().iter().copied().chain(UNLISTED.iter().cloned().flatten()).collect();
    let wanted = |index: &u32| !UNUSED.iter().any(|range| range.contains(index));
    let works = |&index: &u32| get(vcpu, &[index]).and_then(|msr| set(vcpu, &msr)).is_ok();
    Ok(candidates.into_iter().filter(wanted).filter(works).collect())
}

/// The value that KVM offers guests in an MSR that describes the CPU, or zero if it offers none.
pub(super) fn of_host(kvm: &Kvm, index: u32) -> Result<u64> {
    let mut msrs = entries([(index, 0)].into_iter());
    let done = kvm.get_msrs(&mut msrs).context("read the host's MSRs")?;
    Ok(msrs.as_slice()[..done].first().map_or(0, |msr| msr.data))
}

pub(super) fn get(vcpu: &VcpuFd, indices: &[u32]) -> Result<Vec<(u32, u64)>> {
    let mut values = Vec::new();
    for batch in indices.chunks(KVM_MAX_MSR_ENTRIES - 1) {
        let mut msrs = entries(batch.iter().map(|&index| (index, 0)));
        let done = vcpu.get_msrs(&mut msrs).context("read the MSRs")?;
        if let Some(&index) = batch.get(done) {
            return Err(Error::Msr { action: "read", index });
        }
        values.extend(msrs.as_slice().iter().map(|msr| (msr.index, msr.data)));
    }
    Ok(values)
}

pub(super) fn set(vcpu: &VcpuFd, values: &[(u32, u64)]) -> Result<()> {
    for batch in values.chunks(KVM_MAX_MSR_ENTRIES - 1) {
        let done = vcpu.set_msrs(&entries(batch.iter().copied())).context("write the MSRs")?;
        if let Some(&(index, _)) = batch.get(done) {
            return Err(Error::Msr { action: "write", index });
        }
    }
    Ok(())
}

/// Writes saved values back, and returns the MSRs that this host turned out to have. The host may
/// lack an MSR that is untouched. The TSC and its deadline are left to [`super::restore_tscs`].
pub(super) fn restore(vcpu: &VcpuFd, saved: &[(u32, u64)]) -> Result<Vec<u32>> {
    let (timers, mut values): (Vec<_>, Vec<_>) =
        saved.iter().copied().partition(|&(index, _)| matches!(index, TSC | TSC_DEADLINE));
    let mut done = 0;
    while let Err(error) = set(vcpu, &values[done..]) {
        let Error::Msr { index, .. } = error else { return Err(error) };
        let is_dispensable = |&msr: &(u32, u64)| msr.0 == index && is_untouched(msr);
        done += values[done..].iter().position(is_dispensable).ok_or(error)?;
        values.remove(done);
    }
    Ok(values.into_iter().chain(timers).map(|(index, _)| index).collect())
}

fn entries(values: impl Iterator<Item = (u32, u64)>) -> Msrs {
    let entry = |(index, data)| kvm_msr_entry { index, data, ..Default::default() };
    Msrs::from_entries(&values.map(entry).collect::<Vec<_>>()).expect("batches fit the limit")
}
