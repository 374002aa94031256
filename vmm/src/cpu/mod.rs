//! vCPUs: the CPU model that they show the guest, their saved state, and the threads that run them.

mod clock;
mod cpuid;
mod kick;
mod model;
mod msr;
mod prefault;
mod run;
mod threads;
mod tsc;
mod vcpu;
mod xsave;

pub(crate) use self::clock::TscReference;
pub use self::cpuid::{CpuidLeaf, Register, X87_OMISSIONS};
pub use self::model::CpuModel;
pub(crate) use self::msr::{ARCH_CAPABILITIES, is_untouched};
pub(crate) use self::threads::{FrozenVcpus, VcpuThreads};
pub(crate) use self::tsc::restore_tscs;
pub use self::vcpu::MsrChange;
pub(crate) use self::vcpu::{Vcpu, VcpuState};
