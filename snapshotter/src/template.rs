//! CPU templates, which show a guest less than the host's CPU has, so that its snapshots restore on
//! older hosts too.
//!
//! A template lists the features that stay, so a feature that is newer than this file is hidden as
//! well.

use mvm_api::CpuTemplate::{self, V2, V3, V4};
use mvm_vmm::CpuModel;
use mvm_vmm::Register::{self, Eax, Ebx, Ecx, Edx};

use crate::Error;
use crate::compat::{FEATURES, inverted_bits, missing_features};

/// A level, a CPUID register, and the bits of that register that stay from this level on.
type Bits = (CpuTemplate, (u32, u32, Register), &'static [u32]);

/// The features that define each level. A host must have them all.
const REQUIRED: &[Bits] = &[
    // SSE3 to SSE4.2, CMPXCHG16B, POPCNT and LAHF.
    (V2, (1, 0, Ecx), &[0, 9, 13, 19, 20, 23]),
    (V2, (0x8000_0001, 0, Ecx), &[0]),
    // FMA, MOVBE, XSAVE, AVX, F16C, BMI, AVX2 and LZCNT.
    (V3, (1, 0, Ecx), &[12, 22, 26, 28, 29]),
    (V3, (7, 0, Ebx), &[3, 5, 8]),
    (V3, (0x8000_0001, 0, Ecx), &[5]),
    (V3, (0xd, 0, Eax), &[0, 1, 2]),
    // AVX-512 F, DQ, CD, BW and VL.
    (V4, (7, 0, Ebx), &[16, 17, 28, 30, 31]),
    (V4, (0xd, 0, Eax), &[5, 6, 7]),
];

/// The bits of leaf 1's EDX that every x86-64 CPU has, and that AMD repeats in leaf 0x8000_0001.
const BASELINE: &[u32] = &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 14, 15, 16, 17, 23, 24];

/// The features that stay if the host has them.
const KEPT: &[Bits] = &[
    // What every x86-64 has. AMD repeats most of it in the second register.
    (V2, (1, 0, Edx), BASELINE),
    (V2, (1, 0, Edx), &[11, 19, 25, 26]),
    (V2, (0x8000_0001, 0, Edx), BASELINE),
    (V2, (0x8000_0001, 0, Edx), &[11, 20, 27, 29]),
    // What KVM gives on any CPU: x2APIC, its timers, kvmclock and the older of its own calls.
    (V2, (1, 0, Ecx), &[21, 24, 31]),
    (V2, (6, 0, Eax), &[2]),
    (V2, (0x4000_0001, 0, Eax), &[0, 1, 3, 5, 6, 7, 24]),
    // The controls with which a guest defends itself against speculation.
    (V2, (7, 0, Edx), &[10, 26, 27, 31]),
    (V2, (0x8000_0008, 0, Ebx), &[12, 14, 15, 24, 25]),
    // What the servers of a level all have: PCLMUL, AES, RDRAND, FSGSBASE, SMEP and XSAVEOPT,
    (V3, (1, 0, Ecx), &[1, 25, 30]),
    (V3, (7, 0, Ebx), &[0, 7]),
    (V3, (0xd, 1, Eax), &[0]),
    // and then PCID, INVPCID, RDSEED, ADX, SMAP, CLFLUSHOPT and CLWB.
    (V4, (1, 0, Ecx), &[17]),
    (V4, (7, 0, Ebx), &[10, 18, 19, 20, 23, 24]),
];

/// MSRs that a template leaves out of snapshots: the core's, the architecture's and the counters'
/// capabilities, and AMD's TSC ratio. They describe one kind of CPU, and KVM fills them in even for
/// a guest that cannot read them.
const HOST_MSRS: [u32; 4] = [0xcf, 0x10a, 0x345, 0xc000_0104];
/// The size of an XSAVE area with no more than SSE.
const LEGACY_AREA: u32 = 576;

const INTEL: &str = "GenuineIntel";
const AMD: &str = "AuthenticAMD";
/// The highest leaves that describe anything which a template keeps.
const LAST_LEAF: u32 = 0xd;
const LAST_EXTENDED_LEAF: u32 = 0x8000_0008;
/// The widths of addresses. Servers of every level have them, and they reach the largest VM's RAM.
const PHYSICAL_BITS: u32 = 40;
const VIRTUAL_BITS: u32 = 48;

/// Returns the CPU model that a guest of `template` is shown on `host`. Fails if the host is below
/// that level.
pub fn apply_template(template: CpuTemplate, host: &CpuModel) -> Result<CpuModel, Error> {
    let missing = missing_features(|place| bits(template, REQUIRED, place), host);
    if !missing.is_empty() {
        return Err(Error::Template(missing));
    }
    let mut model = host.clone();
    for &place @ (leaf, subleaf, register) in FEATURES {
        for entry in model.cpuid.iter_mut().filter(|entry| entry.is(leaf, subleaf)) {
            let kept = bits(template, REQUIRED, place) | bits(template, KEPT, place);
            let value = &mut entry.registers[register as usize];
            *value = *value & kept | inverted_bits(place);
        }
    }
    model.msrs.retain(|msr| !HOST_MSRS.contains(msr));
    fit_xsave_area(&mut model);
    hide_identity(template, &mut model);
    Ok(model)
}

/// Replaces what tells one kind of CPU from another. Kernels, compilers and libraries choose code
/// by the model and the highest leaf, and not by the feature bits alone.
fn hide_identity(template: CpuTemplate, model: &mut CpuModel) {
    let signature = signature(template, &model.vendor());
    let is_amd = model.vendor() == AMD;
    model.cpuid.retain(|entry| match entry.leaf {
        7 => entry.is(7, 0),
        leaf => matches!(leaf, 0..=LAST_LEAF | 0x4000_0000..=LAST_EXTENDED_LEAF),
    });
    for entry in &mut model.cpuid {
        let eax = &mut entry.registers[Eax as usize];
        match entry.leaf {
            0 => *eax = LAST_LEAF.min(*eax),
            1 => *eax = signature.unwrap_or(*eax),
            // The highest subleaf.
            7 => *eax = 0,
            0x8000_0000 => *eax = LAST_EXTENDED_LEAF.min(*eax),
            0x8000_0001 if is_amd => *eax = signature.unwrap_or(*eax),
            // The brand string.
            0x8000_0002..=0x8000_0004 => entry.registers = [0; 4],
            0x8000_0008 => *eax = VIRTUAL_BITS << 8 | PHYSICAL_BITS.min(*eax & 0xff),
            _ => {}
        }
    }
}

/// The family, model and stepping of the vendor's first servers of this level, as leaf 1 has them.
fn signature(template: CpuTemplate, vendor: &str) -> Option<u32> {
    let [v2, v3, v4] = match vendor {
        // Nehalem-EP, Haswell-EP and Skylake-SP.
        INTEL => [0x0001_06a5, 0x0003_06f2, 0x0005_0654],
        // Bulldozer, Zen and Zen 4.
        AMD => [0x0060_0f12, 0x0080_0f12, 0x00a1_0f11],
        _ => return None,
    };
    Some(match template {
        V2 => v2,
        V3 => v3,
        V4 => v4,
    })
}

/// The mask of the bits that `table` lists for one register, up to the level of `template`.
fn bits(template: CpuTemplate, table: &[Bits], place: (u32, u32, Register)) -> u32 {
    let rows = table.iter().filter(|&&(level, own, _)| level <= template && own == place);
    rows.flat_map(|(_, _, bits)| *bits).fold(0, |mask, bit| mask | 1 << bit)
}

/// Removes the XSAVE components of the features that are hidden, and shrinks the area to match.
fn fit_xsave_area(model: &mut CpuModel) {
    let kept = model.register(0xd, 0, Eax);
    let has = |part: u32| part < 2 || kept.unbounded_shr(part) & 1 == 1;
    model.cpuid.retain(|entry| entry.leaf != 0xd || entry.subleaf.is_none_or(has));
    let ends = (2..32).map(|part| model.register(0xd, part, Ebx) + model.register(0xd, part, Eax));
    let size = ends.fold(LEGACY_AREA, u32::max);
    for entry in model.cpuid.iter_mut().filter(|entry| entry.is(0xd, 0)) {
        entry.registers = [kept, size, size, 0];
    }
}

#[cfg(test)]
mod tests {
    use mvm_vmm::{CpuidLeaf, MachineConfig};

    use super::*;
    use crate::HostCpu;

    /// One with every feature that there may ever be, and its XSAVE components.
    fn newest() -> CpuModel {
        let leaf = |leaf, subleaf, registers| CpuidLeaf { leaf, subleaf: Some(subleaf), registers };
        let mut cpuid: Vec<_> =
            FEATURES.iter().map(|&(a, b, _)| leaf(a, b, [u32::MAX; 4])).collect();
        cpuid.dedup();
        for (part, size, offset) in [(2, 256, 576), (5, 64, 1088), (7, 1024, 1664), (9, 8, 2688)] {
            cpuid.push(leaf(0xd, part, [size, offset, 0, 0]));
        }
        CpuModel { cpuid, msrs: vec![0x10, 0x10a], tsc_khz: 2_000_000 }
    }

    #[test]
    fn a_guest_of_a_template_fits_each_host_of_that_level_and_no_older() {
        let config = MachineConfig::new(1 << 30, 1).unwrap();
        let fits = |guest: &CpuModel, host: CpuTemplate| {
            let model = apply_template(host, &newest()).unwrap();
            let host = HostCpu { model, scales_tsc: false, arch_capabilities: 0 };
            host.differences(guest, config, guest.msrs.iter().copied()).is_empty()
        };
        assert!(!fits(&newest(), V4));
        for (guest, area) in [(V2, 576), (V3, 832), (V4, 2688)] {
            let model = apply_template(guest, &newest()).unwrap();
            assert_eq!(
                [V2, V3, V4].map(|host| fits(&model, host)),
                [V2, V3, V4].map(|host| guest <= host)
            );
            assert_eq!(model.register(0xd, 0, Ecx), area);
        }
    }

    #[test]
    fn a_guest_of_a_template_sees_one_model_highest_leaf_and_address_width_on_each_host() {
        let host = |vendor: &str, signature: u32, last_leaf: u32, widths: u32, x87: u32| {
            let word =
                |at: usize| u32::from_le_bytes(*vendor.as_bytes()[at..].first_chunk().unwrap());
            let leaf = |leaf, registers| CpuidLeaf { leaf, subleaf: None, registers };
            let mut host = newest();
            for entry in &mut host.cpuid {
                match (entry.leaf, entry.subleaf) {
                    (1, _) => entry.registers[0] = signature,
                    (0x8000_0001, _) => {
                        entry.registers[0] = if vendor == AMD { signature } else { 0 }
                    }
                    (7, Some(0)) => entry.registers[1] &= !x87,
                    (0x8000_0008, _) => entry.registers[0] = widths,
                    _ => {}
                }
            }
            host.cpuid.extend([
                leaf(0, [last_leaf, word(0), word(8), word(4)]),
                leaf(last_leaf, [1; 4]),
                leaf(0x8000_0000, [0x8000_0000 + last_leaf, 0, 0, 0]),
                leaf(0x8000_0002, [signature; 4]),
            ]);
            apply_template(V3, &host).unwrap()
        };
        for (vendor, signature) in [(INTEL, 0x306f2), (AMD, 0x80_0f12)] {
            let guest = host(vendor, 0x806f8, 0x20, 0x30_3934, 0);
            assert_eq!(guest, host(vendor, 0x50657, 0x16, 0x302e, 1 << 6 | 1 << 13));
            assert_eq!(
                [0, 1, 7, 0x8000_0000, 0x8000_0008].map(|leaf| guest.register(leaf, 0, Eax)),
                [0xd, signature, 0, 0x8000_0008, 0x3028]
            );
            assert_eq!(guest.register(7, 0, Ebx) & (1 << 6 | 1 << 13), 1 << 6 | 1 << 13);
        }
    }

    #[test]
    fn a_host_below_the_level_is_told_what_it_lacks() {
        let refusal =
            apply_template(V4, &apply_template(V3, &newest()).unwrap()).unwrap_err().to_string();
        assert!(refusal.contains("avx512f, avx512bw, avx512vl"), "{refusal}");
    }
}
