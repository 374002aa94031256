//! Whether this host can carry on a guest that has seen another host's CPU.
//!
//! A guest probes its CPU once, at boot. If a feature were gone after a restore, it would fail
//! much later and far from the cause. So each difference is found first, and named.

use std::collections::BTreeSet;

use mvm_vmm::Register::{self, Eax, Ebx, Ecx, Edx};
use mvm_vmm::{CpuModel, MachineConfig, MachineState};

/// The CPUID registers in which each bit promises a feature.
pub(crate) const FEATURES: &[(u32, u32, Register)] = &[
    (1, 0, Ecx),
    (1, 0, Edx),
    (6, 0, Eax),
    (7, 0, Ebx),
    (7, 0, Ecx),
    (7, 0, Edx),
    (7, 1, Eax),
    (7, 1, Ecx),
    (7, 1, Edx),
    (7, 2, Edx),
    (0xd, 0, Eax),
    (0xd, 0, Edx),
    (0xd, 1, Eax),
    (0x4000_0001, 0, Eax),
    (0x8000_0001, 0, Ecx),
    (0x8000_0001, 0, Edx),
    (0x8000_0007, 0, Edx),
    (0x8000_0008, 0, Ebx),
    (0x8000_0021, 0, Eax),
    (0x8000_0021, 0, Ecx),
];

/// The features that most often differ within a fleet, as `/proc/cpuinfo` spells them.
const NAMES: &[((u32, u32, Register), u32, &str)] = &[
    ((1, 0, Ecx), 0, "pni"),
    ((1, 0, Ecx), 9, "ssse3"),
    ((1, 0, Ecx), 12, "fma"),
    ((1, 0, Ecx), 13, "cx16"),
    ((1, 0, Ecx), 17, "pcid"),
    ((1, 0, Ecx), 19, "sse4_1"),
    ((1, 0, Ecx), 20, "sse4_2"),
    ((1, 0, Ecx), 22, "movbe"),
    ((1, 0, Ecx), 23, "popcnt"),
    ((1, 0, Ecx), 26, "xsave"),
    ((1, 0, Ecx), 29, "f16c"),
    ((1, 0, Ecx), 25, "aes"),
    ((1, 0, Ecx), 28, "avx"),
    ((1, 0, Ecx), 30, "rdrand"),
    ((7, 0, Ebx), 5, "avx2"),
    ((7, 0, Ebx), 9, "erms"),
    ((7, 0, Ebx), 10, "invpcid"),
    ((7, 0, Ebx), 11, "rtm"),
    ((7, 0, Ebx), 16, "avx512f"),
    ((7, 0, Ebx), 29, "sha_ni"),
    ((7, 0, Ebx), 30, "avx512bw"),
    ((7, 0, Ebx), 31, "avx512vl"),
    ((7, 0, Ecx), 3, "pku"),
    ((7, 0, Ecx), 8, "gfni"),
    ((7, 0, Ecx), 9, "vaes"),
    ((7, 0, Ecx), 11, "avx512_vnni"),
    ((7, 0, Ecx), 16, "la57"),
    ((7, 0, Edx), 4, "fsrm"),
    ((7, 1, Eax), 4, "avx_vnni"),
    ((7, 1, Eax), 5, "avx512_bf16"),
];

#[derive(Clone, Debug)]
pub struct HostCpu {
    pub model: CpuModel,
    pub scales_tsc: bool,
}

impl HostCpu {
    /// Takes tens of milliseconds, so keep the result.
    pub fn probe() -> Result<Self, mvm_vmm::Error> {
        Ok(Self { model: CpuModel::of_host()?, scales_tsc: CpuModel::host_scales_tsc()? })
    }

    /// Why this host cannot run a saved machine, if it cannot.
    pub fn obstacles(&self, state: &MachineState) -> Vec<String> {
        self.differences(&state.cpu, state.config, state.msrs_in_use())
    }

    /// What a guest relies on and this host lacks. A host may have more than the guest knows of.
    pub(crate) fn differences(
        &self,
        guest: &CpuModel,
        config: MachineConfig,
        msrs_in_use: impl Iterator<Item = u32>,
    ) -> Vec<String> {
        let host = &self.model;
        if guest.vendor() != host.vendor() {
            // All else differs too, and would bury this.
            return vec![format!(
                "its vendor is {}, and this host's {}",
                guest.vendor(),
                host.vendor()
            )];
        }
        let msrs: BTreeSet<u32> = msrs_in_use.filter(|msr| !host.msrs.contains(msr)).collect();
        let lacks = |what: &str, items: Vec<String>| {
            (!items.is_empty()).then(|| format!("this host lacks the {what} {}", items.join(", ")))
        };
        let bits = host.physical_address_bits();
        let differences = [
            lacks(
                "features",
                missing_features(
                    |(leaf, subleaf, register)| guest.register(leaf, subleaf, register),
                    host,
                ),
            ),
            lacks("MSRs", msrs.iter().map(|msr| format!("{msr:#x}")).collect()),
            (!same_xsave_layout(guest, host))
                .then(|| "this host saves vector registers in another layout".to_owned()),
            (!self.scales_tsc && !guest.has_tsc_rate(host.tsc_khz)).then(|| {
                let (theirs, ours) = (guest.tsc_khz, host.tsc_khz);
                format!("its TSC runs at {theirs} kHz, and this host's at {ours} with no scaling")
            }),
            (config.address_bits() > bits)
                .then(|| format!("its memory lies past this host's {bits} address bits")),
        ];
        differences.into_iter().flatten().collect()
    }
}

/// Names what `host` lacks of the bits that are `wanted` in each register.
pub(crate) fn missing_features(
    wanted: impl Fn((u32, u32, Register)) -> u32,
    host: &CpuModel,
) -> Vec<String> {
    let (mut named, mut unnamed) = (Vec::new(), Vec::new());
    for &place @ (leaf, subleaf, register) in FEATURES {
        let mut missing = wanted(place) & !host.register(leaf, subleaf, register);
        for &(_, bit, name) in NAMES.iter().filter(|(at, ..)| *at == place) {
            if missing & 1 << bit != 0 {
                named.push(name.to_owned());
                missing &= !(1 << bit);
            }
        }
        if missing != 0 {
            let register = format!("{register:?}").to_uppercase();
            unnamed.push(format!("CPUID {leaf:#x}.{subleaf} {register} {missing:#x}"));
        }
    }
    [named, unnamed].concat()
}

/// The guest's kernel has noted the size and offset of each component of its register images.
fn same_xsave_layout(guest: &CpuModel, host: &CpuModel) -> bool {
    let shared = guest.register(0xd, 0, Eax) & host.register(0xd, 0, Eax);
    let layout = |model: &CpuModel, part| [Eax, Ebx].map(|r| model.register(0xd, part, r));
    (2..32).all(|part| shared >> part & 1 == 0 || layout(guest, part) == layout(host, part))
}

#[cfg(test)]
mod tests {
    use mvm_vmm::CpuidLeaf;

    use super::*;

    fn model() -> CpuModel {
        let leaf = |leaf, subleaf, registers| CpuidLeaf { leaf, subleaf, registers };
        let [b, d, c] = [b"Auth", b"enti", b"cAMD"].map(|word| u32::from_le_bytes(*word));
        let cpuid = vec![
            leaf(0, None, [0xd, b, c, d]),
            leaf(7, Some(0), [0, 1 << 5, 0, 0]),
            leaf(0xd, Some(0), [0b111, 0, 0, 0]),
            leaf(0xd, Some(2), [256, 576, 0, 0]),
            leaf(0x8000_0008, None, [36, 0, 0, 0]),
        ];
        CpuModel { cpuid, msrs: vec![0x10], tsc_khz: 2_600_000 }
    }

    fn check(host: CpuModel, scales_tsc: bool, guest: &CpuModel, gib: u64, msrs: &[u32]) -> String {
        let config = MachineConfig::new(gib << 30, 1).unwrap();
        let host = HostCpu { model: host, scales_tsc };
        host.differences(guest, config, msrs.iter().copied()).join("; ")
    }

    #[test]
    fn a_host_with_more_features_and_a_nearly_equal_tsc_will_do() {
        let mut host = model();
        host.cpuid[1].registers[1] |= 1 << 16;
        host.tsc_khz += 100;
        assert_eq!(check(host, false, &model(), 63, &[0x10]), "");
    }

    #[test]
    fn another_vendor_is_all_that_is_said() {
        let mut guest = model();
        let [b, d, c] = [b"Genu", b"ineI", b"ntel"].map(|word| u32::from_le_bytes(*word));
        guest.cpuid[0].registers = [0xd, b, c, d];
        assert_eq!(
            check(model(), false, &guest, 1, &[0x3a]),
            "its vendor is GenuineIntel, and this host's AuthenticAMD"
        );
    }

    #[test]
    fn each_difference_is_named() {
        let mut guest = model();
        guest.cpuid[1].registers[1] |= 1 << 16 | 1 << 18;
        guest.cpuid[3].registers[1] = 832;
        guest.tsc_khz = 3_000_000;
        assert_eq!(
            check(model(), false, &guest, 64, &[0x10, 0x48]),
            "this host lacks the features avx512f, CPUID 0x7.0 EBX 0x40000; \
             this host lacks the MSRs 0x48; \
             this host saves vector registers in another layout; \
             its TSC runs at 3000000 kHz, and this host's at 2600000 with no scaling; \
             its memory lies past this host's 36 address bits"
        );
    }

    #[test]
    fn tsc_scaling_bridges_another_rate() {
        let guest = CpuModel { tsc_khz: 3_000_000, ..model() };
        assert_eq!(check(model(), true, &guest, 1, &[]), "");
    }
}
