//! The agent's access to the [mailbox](mvm_wire::mailbox), an MMIO range that the VMM emulates. The
//! agent reads the VM's generation and metadata from it, and writes the exit status to it.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use mvm_wire::mailbox::{ADDRESS, MAX_METADATA, SIZE};
use nix::sys::mman::{MapFlags, ProtFlags, mmap};
use zeroize::Zeroizing;

use crate::Context;

/// A VM's generation id. It differs between any two VMs, so a change means that this is a new
/// clone.
pub(super) type Generation = [u64; 2];

/// The address at which the mailbox is mapped. It is never unmapped.
static START: OnceLock<AtomicPtr<u64>> = OnceLock::new();

/// Maps the mailbox through `/dev/mem`. The other functions block until this has been called.
pub(super) fn open() -> io::Result<()> {
    const LEN: NonZeroUsize = NonZeroUsize::new(SIZE).unwrap();
    let memory = File::options().read(true).write(true).open("/dev/mem");
    let memory = memory.context("open /dev/mem; the kernel needs DEVMEM")?;
    let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
    // SAFETY: the kernel picks the address, so nothing is replaced.
    let start = unsafe { mmap(None, LEN, access, MapFlags::MAP_SHARED, memory, ADDRESS.into()) };
    let start = start.context("map the mailbox")?.cast().as_ptr();
    START.get_or_init(|| AtomicPtr::new(start));
    Ok(())
}

pub(super) fn generation() -> Generation {
    [read(0), read(1)]
}

/// Reads this VM's metadata into a buffer that is zeroed when it is dropped.
pub(super) fn metadata() -> Zeroizing<Vec<u8>> {
    let mut bytes = Zeroizing::new(vec![0; MAX_METADATA.min(read(2).try_into().unwrap_or(0))]);
    for (word, part) in (3..).zip(bytes.chunks_mut(8)) {
        part.copy_from_slice(&read(word).to_le_bytes()[..part.len()]);
    }
    bytes
}

/// Ends the VM with `status`, after the console has sent its buffered output.
pub(super) fn exit(status: u8) {
    // Without a console there is nothing to wait for.
    let _ = nix::sys::termios::tcdrain(io::stdout());
    // SAFETY: the byte lies in the mapping, which is a device's and no Rust object's.
    unsafe { START.wait().load(Relaxed).cast::<u8>().write_volatile(status) }
}

/// Reads the 64-bit word at index `word` of the mailbox.
fn read(word: usize) -> u64 {
    assert!(word < SIZE / 8);
    // SAFETY: as in `exit`.
    unsafe { START.wait().load(Relaxed).add(word).read_volatile() }
}
