//! The transfers that are measured. Each is prepared, run and checked, and only the run is timed.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::vm::Vm;
use crate::wait::WaitLimit;

const PAGE: usize = 4096;
const MIB: u64 = 1 << 20;

pub const TRANSFERS: [Transfer; 8] = [
    Transfer::new("block-read-4k", Device::Block, Direction::ToGuest, PAGE as u64),
    Transfer::new("block-write-4k", Device::Block, Direction::FromGuest, PAGE as u64),
    Transfer::new("block-read", Device::Block, Direction::ToGuest, MIB),
    Transfer::new("block-write", Device::Block, Direction::FromGuest, MIB),
    Transfer::new("net-send", Device::Net, Direction::FromGuest, MIB),
    Transfer::new("net-receive", Device::Net, Direction::ToGuest, MIB),
    Transfer::new("vsock-send", Device::Vsock, Direction::FromGuest, MIB),
    Transfer::new("vsock-receive", Device::Vsock, Direction::ToGuest, MIB),
];

/// One way to move data between the guest's memory and the host.
pub struct Transfer {
    pub name: &'static str,
    pub device: Device,
    direction: Direction,
    /// The size of the guest's reads or writes. Exits and system calls are reported for each.
    request_bytes: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Device {
    Block,
    Net,
    Vsock,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    ToGuest,
    FromGuest,
}

/// A transfer whose source holds the data, and whose target holds something else.
pub struct Prepared<'a> {
    transfer: &'a Transfer,
    seed: u64,
    /// The host's end of a stream: the source, or the target.
    bytes: Vec<u8>,
}

/// A transfer that has run, and whose target is still to be checked.
#[must_use]
pub struct Finished<'a>(Prepared<'a>);

impl Transfer {
    const fn new(name: &'static str, device: Device, direction: Direction, request: u64) -> Self {
        Self { name, device, direction, request_bytes: request }
    }

    /// How many bytes it moves with a `--size` of `size`.
    pub fn len(&self, size: u64) -> u64 {
        if self.request_bytes < MIB { size / 8 } else { size }
    }

    pub fn requests(&self, len: u64) -> f64 {
        (len / self.request_bytes) as f64
    }

    /// Fills both ends, so that neither takes page faults for new memory while it is timed.
    pub fn prepare(&self, vm: &mut Vm, len: u64) -> Result<Prepared<'_>> {
        vm.transfers += 1;
        let seed = vm.transfers << 32;
        let (host_seed, guest_seed) = match self.direction {
            Direction::ToGuest => (seed, 0),
            Direction::FromGuest => (0, seed),
        };
        let bytes = pattern(len.try_into()?, host_seed);
        if self.device == Device::Block {
            vm.disk.write_all_at(&bytes, 0).context("cannot write the guest's disk")?;
        }
        vm.call(&format!("fill {len} {guest_seed}"))?;
        Ok(Prepared { transfer: self, seed, bytes })
    }
}

impl<'a> Prepared<'a> {
    /// Moves the data. The time runs from the command until both ends are done.
    pub fn run(mut self, vm: &mut Vm) -> Result<(Finished<'a>, Duration)> {
        let Transfer { name, device, direction, request_bytes } = *self.transfer;
        let verb = if direction == Direction::ToGuest { "read" } else { "write" };
        let noun = match device {
            Device::Block => "block",
            Device::Net => "net",
            Device::Vsock => "vsock",
        };
        let began = Instant::now();
        vm.send(&format!("{verb} {noun} {} {request_bytes}", self.bytes.len()))?;
        let (bytes, wait_limit) = (&mut self.bytes[..], &vm.wait_limit);
        let moved = match device {
            Device::Block => Ok(()),
            Device::Net => {
                stream(vm.net.as_ref().context("it has no network")?, direction, bytes, wait_limit)
            }
            Device::Vsock => stream(&vm.vsock, direction, bytes, wait_limit),
        };
        moved.with_context(|| format!("{name} failed under {}", vm.system))?;
        vm.await_answer()?;
        Ok((Finished(self), began.elapsed()))
    }
}

impl Finished<'_> {
    /// Fails unless every byte has arrived unchanged.
    pub fn check(self, vm: &mut Vm) -> Result<()> {
        let Prepared { transfer, seed, mut bytes } = self.0;
        if transfer.direction == Direction::ToGuest {
            return vm.call(&format!("check {} {seed}", bytes.len()));
        }
        if transfer.device == Device::Block {
            vm.disk.read_exact_at(&mut bytes, 0).context("cannot read the guest's disk")?;
        }
        let is_intact = bytes == pattern(bytes.len(), seed);
        ensure!(is_intact, "{} under {} has changed the data", transfer.name, vm.system);
        Ok(())
    }
}

/// The data of a transfer, as the guest's program makes it too. Each page starts with its number
/// plus `seed`, and its other bytes count modulo 251.
fn pattern(len: usize, seed: u64) -> Vec<u8> {
    let page: Vec<u8> = (0..251).cycle().take(PAGE).collect();
    let mut bytes = page.repeat(len / PAGE);
    for (page, number) in bytes.chunks_mut(PAGE).zip(seed..) {
        page[..8].copy_from_slice(&number.to_le_bytes());
    }
    bytes
}

/// Sends or receives all of `bytes` on a socket whose calls time out.
fn stream(
    mut socket: impl Read + Write,
    direction: Direction,
    mut bytes: &mut [u8],
    wait_limit: &WaitLimit,
) -> Result<()> {
    let deadline = wait_limit.start();
    let is_transient =
        |error: &io::Error| matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted);
    while !bytes.is_empty() {
        deadline.check()?;
        let moved = match direction {
            Direction::ToGuest => socket.write(bytes),
            Direction::FromGuest => socket.read(bytes),
        };
        match moved {
            Ok(0) => bail!("the guest has closed the connection"),
            Err(error) if is_transient(&error) => {}
            moved => bytes = &mut bytes[moved?..],
        }
    }
    Ok(())
}
