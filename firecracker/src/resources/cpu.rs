//! CPU templates: the static ones of `/machine-config`, and the body of `PUT /cpu-config`.

use anyhow::{Context, Result, ensure};
use mvm_api::CpuTemplate;
use mvm_snapshotter::apply_template;
use mvm_vmm::{CpuModel, MsrChange};
use serde::{Deserialize, Serialize};

/// Firecracker names its templates after EC2's instance types.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[allow(clippy::upper_case_acronyms, reason = "the API spells them so")]
pub enum StaticTemplate {
    None,
    C3,
    T2,
    T2S,
    T2CL,
    T2A,
}

/// The body of `PUT /cpu-config`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CustomTemplate {
    #[serde(default)]
    kvm_capabilities: Vec<String>,
    #[serde(default)]
    cpuid_modifiers: Vec<LeafModifier>,
    #[serde(default)]
    msr_modifiers: Vec<MsrModifier>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct LeafModifier {
    leaf: String,
    subleaf: String,
    /// It has no effect, because KVM says whether a leaf has subleaves.
    flags: u32,
    modifiers: Vec<RegisterModifier>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct RegisterModifier {
    register: Register,
    bitmap: String,
}

/// In the order of `CpuidLeaf::registers`.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Register {
    Eax,
    Ebx,
    Ecx,
    Edx,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct MsrModifier {
    addr: String,
    bitmap: String,
}

impl StaticTemplate {
    /// Applies the highest of mvm's templates whose features that instance type has.
    pub(super) fn apply(self, host: CpuModel) -> Result<CpuModel> {
        let level = match self {
            Self::None => return Ok(host),
            Self::C3 => CpuTemplate::V2,
            Self::T2 | Self::T2S | Self::T2CL | Self::T2A => CpuTemplate::V3,
        };
        apply_template(level, &host).with_context(|| format!("cannot use the template {self:?}"))
    }
}

impl CustomTemplate {
    /// Returns the CPU that the guest is shown, and the changes to its MSRs. Fails if the template is
    /// malformed, or needs what this host lacks.
    pub(super) fn apply(&self, mut model: CpuModel) -> Result<(CpuModel, Vec<MsrChange>)> {
        for text in &self.kvm_capabilities {
            // One that starts with `!` is not to be checked for.
            let capability = parse_number(text.trim_start_matches('!'))?;
            let is_there = text.starts_with('!') || CpuModel::host_has_capability(capability)?;
            ensure!(is_there, "this host's KVM lacks the capability {capability}");
        }
        for LeafModifier { leaf, subleaf, modifiers, .. } in &self.cpuid_modifiers {
            let (leaf, subleaf) = (parse_number(leaf)?, parse_number(subleaf)?);
            let entry = model.cpuid.iter_mut().find(|entry| entry.is(leaf, subleaf));
            let entry = entry
                .with_context(|| format!("this host has no CPUID leaf {leaf:#x}.{subleaf}"))?;
            for RegisterModifier { register, bitmap } in modifiers {
                let [mask, value] = parse_bitmap(bitmap, u32::BITS)?.map(u32::try_from);
                let register = &mut entry.registers[*register as usize];
                *register = *register & !mask? | value?;
            }
        }
        let change = |MsrModifier { addr, bitmap }: &MsrModifier| {
            let (index, [mask, value]) = (parse_number(addr)?, parse_bitmap(bitmap, u64::BITS)?);
            ensure!(model.msrs.contains(&index), "this host cannot save the MSR {index:#x}");
            Ok(MsrChange { index, mask, value })
        };
        let changes = self.msr_modifiers.iter().map(change).collect::<Result<_>>()?;
        Ok((model, changes))
    }
}

fn parse_number(text: &str) -> Result<u32> {
    let number = match text.to_ascii_lowercase().split_at_checked(2) {
        Some(("0x", digits)) => u32::from_str_radix(digits, 16),
        Some(("0b", digits)) => u32::from_str_radix(digits, 2),
        _ => text.parse(),
    };
    number.with_context(|| format!("{text:?} is no number like 7, 0x7 or 0b111"))
}

/// Returns the mask of the bits that change, and their value. An `x` leaves a bit as it is, and so does
/// a bitmap that is too short to have that bit.
fn parse_bitmap(text: &str, width: u32) -> Result<[u64; 2]> {
    let digits = text.strip_prefix("0b").unwrap_or(text).replace('_', "");
    ensure!(
        (1..=width as usize).contains(&digits.len()) && digits.chars().all(|it| "01x".contains(it)),
        "{text:?} is no bitmap of up to {width} of 0, 1 and x"
    );
    let bits = |is_set: fn(char) -> bool| {
        digits.chars().fold(0, |sum, it| sum << 1 | u64::from(is_set(it)))
    };
    Ok([bits(|digit| digit != 'x'), bits(|digit| digit == '1')])
}
