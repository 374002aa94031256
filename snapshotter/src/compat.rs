//! Checks whether this host can run a guest that was saved on another host's CPU.
//!
//! A guest probes its CPU once, at boot. If a feature were gone after a restore, the guest would
//! fail much later and far from the cause. So each difference is found before the restore, and
//! named.

use std::collections::BTreeSet;

use mvm_vmm::Register::{self, Eax, Ebx, Ecx, Edx};
use mvm_vmm::{CpuModel, MachineConfig, MachineState, X87_OMISSIONS};

/// The CPUID registers in which each bit promises a feature, but for the [`inverted_bits`].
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

/// The bits of `IA32_ARCH_CAPABILITIES`, as Linux names them. Most promise that the CPU lacks a flaw.
const CAPABILITY_NAMES: &[(u32, &str)] = &[
    (0, "RDCL_NO"),
    (1, "IBRS_ALL"),
    (2, "RSBA"),
    (4, "SSB_NO"),
    (5, "MDS_NO"),
    (7, "TSX_CTRL"),
    (8, "TAA_NO"),
    (13, "SBDR_SSDP_NO"),
    (14, "FBSDP_NO"),
    (15, "PSDP_NO"),
    (17, "FB_CLEAR"),
    (19, "RRSBA"),
    (20, "BHI_NO"),
    (24, "PBRSB_NO"),
    (26, "GDS_NO"),
    (27, "RFDS_NO"),
    (28, "RFDS_CLEAR"),
    (62, "ITS_NO"),
];
/// RSBA and RRSBA are inverted: they are set on a CPU that has a flaw.
const FLAWS: u64 = 1 << 2 | 1 << 19;
/// SKIP_VMENTRY_L1DFLUSH and PSCHANGE_MC_NO concern only a guest that runs VMs, which none can.
const FOR_HYPERVISORS: u64 = 1 << 3 | 1 << 6;
/// FB_CLEAR and RFDS_CLEAR promise a defence. Each is paired with the bits that say that a CPU does
/// not need it.
const DEFENCES: [(u64, u64); 2] = [(1 << 17, 1 << 13 | 1 << 14 | 1 << 15), (1 << 28, 1 << 27)];

/// What this host's CPU and KVM can offer a guest.
#[derive(Clone, Debug)]
pub struct HostCpu {
    pub model: CpuModel,
    /// Whether KVM can run a guest's TSC at another rate than the host's.
    pub scales_tsc: bool,
    /// What a guest that boots here reads in `IA32_ARCH_CAPABILITIES`.
    pub arch_capabilities: u64,
}

impl HostCpu {
    /// Asks KVM. That takes tens of milliseconds, so keep the result.
    pub fn probe() -> Result<Self, mvm_vmm::Error> {
        Ok(Self {
            model: CpuModel::of_host()?,
            scales_tsc: CpuModel::host_scales_tsc()?,
            arch_capabilities: CpuModel::host_arch_capabilities()?,
        })
    }

    /// The reasons why this host cannot run a saved machine. The list is empty if it can.
    pub fn incompatibilities(&self, state: &MachineState) -> Vec<String> {
        let mut incompatibilities = self.differences(&state.cpu, state.config, state.msrs_in_use());
        incompatibilities.extend(
            state.arch_capabilities().and_then(|guest_capabilities| {
                self.unmitigated_flaws(&state.cpu, guest_capabilities)
            }),
        );
        incompatibilities
    }

    /// Names the bits of `IA32_ARCH_CAPABILITIES` that the guest was shown and that do not hold on
    /// this host. A guest chooses its defences against speculation from those bits at boot, so here
    /// it would run undefended.
    fn unmitigated_flaws(&self, guest: &CpuModel, guest_capabilities: u64) -> Option<String> {
        let can_read_msr = guest.register(7, 0, Edx) & 1 << 29 != 0;
        if !can_read_msr || guest.vendor() != self.model.vendor() {
            return None;
        }
        let own = self.arch_capabilities;
        let needless = DEFENCES.iter().filter(|&&(_, immunity)| own & immunity == immunity);
        let ignored = needless.fold(FLAWS | FOR_HYPERVISORS, |bits, (defence, _)| bits | defence);
        // A newer kernel or microcode reports flaws that the same CPU has always had.
        let is_same_cpu = guest.register(1, 0, Eax) == self.model.register(1, 0, Eax);
        let unknown_flaws = if is_same_cpu { 0 } else { own & !guest_capabilities & FLAWS };
        let wrong = guest_capabilities & !own & !ignored | unknown_flaws;
        let name = |bit: u32| match CAPABILITY_NAMES.iter().find(|entry| entry.0 == bit) {
            Some((_, name)) => (*name).to_owned(),
            None => format!("bit {bit}"),
        };
        let names: Vec<String> = (0..64).filter(|bit| wrong >> bit & 1 == 1).map(name).collect();
        (wrong != 0).then(|| {
            format!(
                "its defences against speculation do not cover this host, whose ARCH_CAPABILITIES differ in {}",
                names.join(", ")
            )
        })
    }

    /// Describes what a guest relies on and this host lacks. A host may have more than the guest
    /// knows of.
    pub(crate) fn differences(
        &self,
        guest: &CpuModel,
        config: MachineConfig,
        msrs_in_use: impl Iterator<Item = u32>,
    ) -> Vec<String> {
        let host = &self.model;
        if guest.vendor() != host.vendor() {
            // With another vendor everything else differs too, and would bury the cause.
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

/// The bits of a register in [`FEATURES`] that say that something is absent, and so promise nothing
/// when they are set.
///
/// These bits are not compared. On a host, a clear bit may only mean that its KVM does not report
/// the bit. In a guest, it may mean that an earlier mvm passed that on, or masked the bit with a
/// template.
pub(crate) fn inverted_bits(place: (u32, u32, Register)) -> u32 {
    if place == (7, 0, Ebx) { X87_OMISSIONS } else { 0 }
}

/// Names what `host` lacks of the bits that are `wanted` in each register.
pub(crate) fn missing_features(
    wanted: impl Fn((u32, u32, Register)) -> u32,
    host: &CpuModel,
) -> Vec<String> {
    let (mut named, mut unnamed) = (Vec::new(), Vec::new());
    for &place @ (leaf, subleaf, register) in FEATURES {
        let mut missing =
            wanted(place) & !inverted_bits(place) & !host.register(leaf, subleaf, register);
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

/// Whether each XSAVE component that both CPUs have is of the same size and at the same offset. The
/// guest's kernel noted those at boot.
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
        let host = HostCpu { model: host, scales_tsc, arch_capabilities: 0 };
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
    fn the_bits_that_say_what_x87_omits_are_no_features() {
        let mut omitting = model();
        omitting.cpuid[1].registers[1] |= 1 << 6 | 1 << 13;
        assert_eq!(check(model(), false, &omitting, 1, &[]), "");
        assert_eq!(check(omitting, false, &model(), 1, &[]), "");
    }

    #[test]
    fn a_host_with_a_flaw_that_the_guest_was_not_told_of_is_refused() {
        const MDS_NO: u64 = 1 << 5;
        const RRSBA: u64 = 1 << 19;
        let mut same = model();
        same.cpuid[1].registers[3] |= 1 << 29;
        let mut other = same.clone();
        other.cpuid.push(CpuidLeaf { leaf: 1, subleaf: None, registers: [0x50654, 0, 0, 0] });
        let flaws = |guest: &CpuModel, guest_capabilities, arch_capabilities| {
            let host = HostCpu { model: model(), scales_tsc: false, arch_capabilities };
            let refusal = host.unmitigated_flaws(guest, guest_capabilities)?;
            Some(refusal.split_once("differ in ").unwrap().1.to_owned())
        };
        assert_eq!(flaws(&same, MDS_NO | 1 | 1 << 40, 1).unwrap(), "MDS_NO, bit 40");
        assert_eq!(flaws(&other, 0, RRSBA).unwrap(), "RRSBA");
        assert_eq!(flaws(&other, 1 << 28, 0).unwrap(), "RFDS_CLEAR");

        assert_eq!(flaws(&other, RRSBA | 1 << 3, MDS_NO), None, "the host is better");
        assert_eq!(flaws(&other, 1 << 28, 1 << 27), None, "the host needs no such defence");
        assert_eq!(flaws(&same, 0, RRSBA), None, "the CPU has not changed");
        assert_eq!(flaws(&model(), MDS_NO, 0), None, "the guest cannot read the MSR");
    }

    #[test]
    fn tsc_scaling_bridges_another_rate() {
        let guest = CpuModel { tsc_khz: 3_000_000, ..model() };
        assert_eq!(check(model(), true, &guest, 1, &[]), "");
    }
}
