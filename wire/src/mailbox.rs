//! The MMIO range between a VMM and the agent in its guest. Old agents live on in snapshots.
//!
//! It reads as the VM's generation, the length of its metadata as a `u64`, and the metadata. A byte
//! that is written to its start ends the VM, with that status.

pub const ADDRESS: u32 = 0xd020_0000;
pub const SIZE: usize = 128 << 10;
pub const MAX_METADATA: usize = 64 << 10;
