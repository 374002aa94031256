//! The layout of the mailbox, an MMIO range through which a VMM and its guest's agent communicate.
//! The layout cannot change, because snapshots contain old agents.
//!
//! Reading the range gives the VM's 16-byte generation id, the length of its metadata as a `u64`,
//! and then the metadata. Writing a byte to the start of the range ends the VM, with that exit
//! status.

/// The guest physical address of the range.
pub const ADDRESS: u32 = 0xd020_0000;
/// The length of the range in bytes.
pub const SIZE: usize = 128 << 10;
/// The limit on a VM's metadata, in bytes.
pub const MAX_METADATA: usize = 64 << 10;
