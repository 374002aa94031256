//! The CPUID that a guest sees: the host's, less what cannot be saved, with a flat topology.

use kvm_bindings::kvm_cpuid_entry2;
use kvm_bindings::{CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, KVM_MAX_CPUID_ENTRIES};
use kvm_ioctls::{Cap, Kvm};
use serde::{Deserialize, Serialize};

use self::Register::{Eax, Ebx, Ecx, Edx};
use crate::error::{Context, Error, Result};

/// One of the four registers in which CPUID answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Register {
    Eax,
    Ebx,
    Ecx,
    Edx,
}

/// What CPUID answers for one leaf and subleaf.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CpuidLeaf {
    pub leaf: u32,
    /// `None` if the leaf is the same for every value of ECX.
    pub subleaf: Option<u32>,
    /// Indexed by [`Register`].
    pub registers: [u32; 4],
}

const ALL: u32 = u32::MAX;
const TOPOLOGY_LEAVES: [u32; 2] = [0xb, 0x1f];

/// The bits of leaf 7's EBX that are set when a CPU *lacks* something: it updates the x87 data pointer
/// only at an exception (bit 6), and does not save the x87 CS and DS (bit 13).
///
/// A guest that sees them set relies on neither, and so runs on any host. Guests of Intel's CPUs are
/// always shown them, since KVM may report them as clear on a CPU that has them set.
pub const X87_OMISSIONS: u32 = 1 << 6 | 1 << 13;

/// The features that guests are not shown, each as a leaf, a subleaf, a register and its bits. A
/// guest that used one would lose state in a snapshot.
const HIDDEN: &[(u32, u32, Register, u32)] = &[
    // Nested virtualization.
    (1, 0, Ecx, 1 << 5),
    (0x8000_0001, 0, Ecx, 1 << 2),
    (0x8000_000a, 0, Edx, ALL),
    // Performance counters, branch records and processor trace.
    (1, 0, Ecx, 1 << 2 | 1 << 4 | 1 << 15),
    (1, 0, Edx, 1 << 21),
    (7, 0, Ebx, 1 << 25),
    (7, 0, Edx, 1 << 19),
    (0xa, 0, Eax, ALL),
    (0x8000_0001, 0, Ecx, 1 << 23),
    (0x8000_0022, 0, Eax, ALL),
    // SGX, shadow stacks, branch tracking and FRED.
    (7, 0, Ebx, 1 << 2),
    (7, 0, Ecx, 1 << 7 | 1 << 30),
    (7, 0, Edx, 1 << 20),
    (7, 1, Eax, 1 << 17),
    (0xd, 1, Ecx, ALL),
    // AMX, whose registers a process must ask the host for.
    (7, 0, Edx, 1 << 22 | 1 << 24 | 1 << 25),
    // Asynchronous page faults: a task that waits for one at a snapshot would wait for ever.
    (0x4000_0001, 0, Eax, 1 << 4 | 1 << 10 | 1 << 14),
];

impl CpuidLeaf {
    /// Whether this entry is the one that answers for `leaf` and `subleaf`.
    pub fn is(&self, leaf: u32, subleaf: u32) -> bool {
        self.leaf == leaf && self.subleaf.is_none_or(|own| own == subleaf)
    }

    /// Sets the bits of a register from `low` to `high`, both included.
    fn set(&mut self, register: Register, (high, low): (u32, u32), value: u32) {
        let mask = ALL >> (31 - high) & ALL << low;
        let register = &mut self.registers[register as usize];
        *register = *register & !mask | value << low & mask;
    }
}

/// The CPUID that KVM supports on this host, without the `HIDDEN` features.
pub(super) fn of_host(kvm: &Kvm) -> Result<Vec<CpuidLeaf>> {
    let supported = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).context("read KVM's CPUID")?;
    let is_intel =
        |entry: &kvm_cpuid_entry2| entry.function == 0 && entry.ebx.to_le_bytes() == *b"Genu";
    let is_intel = supported.as_slice().iter().any(is_intel);
    let convert = |entry: &kvm_cpuid_entry2| {
        let mut leaf = CpuidLeaf {
            leaf: entry.function,
            subleaf: (entry.flags & KVM_CPUID_FLAG_SIGNIFCANT_INDEX != 0).then_some(entry.index),
            registers: [entry.eax, entry.ebx, entry.ecx, entry.edx],
        };
        for &(number, subleaf, register, bits) in HIDDEN {
            if leaf.is(number, subleaf) {
                leaf.registers[register as usize] &= !bits;
            }
        }
        if is_intel && leaf.is(7, 0) {
            leaf.registers[Ebx as usize] |= X87_OMISSIONS;
        }
        if leaf.leaf == 1 {
            leaf.set(Ecx, (24, 24), kvm.check_extension(Cap::TscDeadlineTimer).into());
            leaf.set(Ecx, (31, 31), 1); // Under a hypervisor.
        }
        leaf
    };
    Ok(supported.as_slice().iter().map(convert).collect())
}

/// The CPUID of vCPU `id`: `model`, with a topology of one package of `count` threads. With `has_smt`,
/// each core has two of them.
pub(super) fn for_vcpu(model: &[CpuidLeaf], id: u8, count: u8, has_smt: bool) -> Result<CpuId> {
    let (id, count) = (u32::from(id), u32::from(count));
    let (id_bits, thread_bits) =
        (count.next_power_of_two().ilog2(), u32::from(has_smt && count > 1));
    let mut leaves = Vec::new();
    for mut leaf in model.iter().copied() {
        let cache_level = leaf.registers[Eax as usize] >> 5 & 7;
        match leaf.leaf {
            1 => {
                leaf.set(Ebx, (31, 24), id);
                leaf.set(Ebx, (23, 16), 1 << id_bits);
                leaf.set(Edx, (28, 28), (count > 1).into());
            }
            // Only the third level of cache is shared between cores.
            4 | 0x8000_001d if cache_level > 0 => {
                leaf.set(Eax, (25, 14), if cache_level >= 3 { count - 1 } else { thread_bits });
                leaf.set(
                    Eax,
                    (31, 26),
                    if leaf.leaf == 4 { (1 << (id_bits - thread_bits)) - 1 } else { 0 },
                );
            }
            0x8000_0008 => leaf.set(Ecx, (15, 0), id_bits << 12 | (count - 1)),
            0x8000_001e => leaf.registers = [id, thread_bits << 8 | id >> thread_bits, 0, 0],
            0x8000_0001 if thread_bits > 0 && model.iter().any(|it| it.leaf == 0x8000_001e) => {
                // Without AMD's topology extensions, a guest would not read that leaf.
                leaf.set(Ecx, (22, 22), 1);
            }
            number if TOPOLOGY_LEAVES.contains(&number) => {
                if leaf.is(number, 0) {
                    let levels = [
                        [thread_bits, 1 << thread_bits, 0x100, id],
                        [id_bits, count, 0x201, id],
                        [0, 0, 2, id],
                    ];
                    let level = |(n, registers)| CpuidLeaf { subleaf: Some(n), registers, ..leaf };
                    leaves.extend((0..).zip(levels).map(level));
                }
                continue;
            }
            _ => {}
        }
        leaves.push(leaf);
    }
    let entry = |CpuidLeaf { leaf, subleaf, registers: [eax, ebx, ecx, edx] }| kvm_cpuid_entry2 {
        function: leaf,
        index: subleaf.unwrap_or(0),
        flags: subleaf.map_or(0, |_| KVM_CPUID_FLAG_SIGNIFCANT_INDEX),
        eax,
        ebx,
        ecx,
        edx,
        ..Default::default()
    };
    CpuId::from_entries(&leaves.into_iter().map(entry).collect::<Vec<_>>())
        .map_err(|_| Error::BadState("it has too many CPUID leaves".to_owned()))
}
