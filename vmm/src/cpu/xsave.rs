//! Saves and restores the floating-point and vector registers, whose size depends on the host.

#![allow(unsafe_code)]

use kvm_bindings::{Xsave, kvm_xsave};
use kvm_ioctls::{Cap, VcpuFd, VmFd};

use crate::error::{Context, Error, Result};

/// The size of the XSAVE area on hosts without KVM_CAP_XSAVE2, in 32-bit words.
const BASIC_WORDS: usize = size_of::<kvm_xsave>() / 4;

pub(super) fn get(vm: &VmFd, vcpu: &VcpuFd) -> Result<Vec<u32>> {
    let mut area = area(vm);
    if area.as_slice().is_empty() {
        return Ok(vcpu.get_xsave().context("save the vector registers")?.region.to_vec());
    }
    // SAFETY: the area has the size that KVM asked for.
    unsafe { vcpu.get_xsave2(&mut area) }.context("save the vector registers")?;
    Ok([&area.as_fam_struct_ref().xsave.region, area.as_slice()].concat())
}

pub(super) fn set(vm: &VmFd, vcpu: &VcpuFd, words: &[u32]) -> Result<()> {
    let mut area = area(vm);
    let (basic, extra) = words
        .split_first_chunk::<BASIC_WORDS>()
        .filter(|(_, extra)| extra.len() <= area.as_slice().len())
        .ok_or_else(|| Error::BadState("its vector registers do not fit this host".to_owned()))?;
    area.as_mut_slice()[..extra.len()].copy_from_slice(extra);
    // SAFETY: this leaves the length field alone.
    unsafe { area.as_mut_fam_struct() }.xsave.region = *basic;
    // SAFETY: the area has the size that KVM asked for.
    unsafe { vcpu.set_xsave2(&area) }.context("restore the vector registers")
}

/// An empty XSAVE area of the size that this host's KVM uses.
fn area(vm: &VmFd) -> Xsave {
    let bytes = usize::try_from(vm.check_extension_int(Cap::Xsave2)).unwrap_or(0);
    Xsave::new(bytes.div_ceil(4).saturating_sub(BASIC_WORDS)).expect("KVM's size fits in 32 bits")
}
