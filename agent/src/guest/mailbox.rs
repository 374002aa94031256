//! The agent's end of [`mvm_wire::mailbox`].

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

/// Differs between any two VMs, and so between a clone and its parent.
pub(super) type Generation = [u64; 2];

/// The mapping, which is never removed.
static START: OnceLock<AtomicPtr<u64>> = OnceLock::new();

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

pub(super) fn metadata() -> Zeroizing<Vec<u8>> {
    let mut bytes = Zeroizing::new(vec![0; MAX_METADATA.min(read(2).try_into().unwrap_or(0))]);
    for (word, part) in (3..).zip(bytes.chunks_mut(8)) {
        part.copy_from_slice(&read(word).to_le_bytes()[..part.len()]);
    }
    bytes
}

/// Ends the VM, once the console has sent what it holds.
pub(super) fn exit(status: u8) {
    // Without a console there is nothing to wait for.
    let _ = nix::sys::termios::tcdrain(io::stdout());
    // SAFETY: the byte lies in the mapping, which is a device's and no Rust object's.
    unsafe { START.wait().load(Relaxed).cast::<u8>().write_volatile(status) }
}

fn read(word: usize) -> u64 {
    assert!(word < SIZE / 8);
    // SAFETY: as in `exit`.
    unsafe { START.wait().load(Relaxed).add(word).read_volatile() }
}
