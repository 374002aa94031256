//! Routes a vCPU's port and MMIO accesses to the device at that address.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use super::PowerEvent;

/// A device with registers on a bus. The guest chooses the length of each access, and its offset
/// within the device's range.
pub(super) trait BusDevice: Send {
    fn read(&mut self, offset: u64, data: &mut [u8]);

    /// Returns an event if the write ends the machine.
    fn write(&mut self, offset: u64, data: &[u8]) -> Option<PowerEvent>;
}

/// Reads a device that is an array of bytes, with zeroes past its end.
pub(super) fn read_from(bytes: &[u8], offset: u64, data: &mut [u8]) {
    let source = bytes.iter().skip(offset.try_into().unwrap_or(usize::MAX));
    data.fill(0);
    data.iter_mut().zip(source).for_each(|(to, from)| *to = *from);
}

type Shared = Arc<Mutex<dyn BusDevice>>;

/// The devices in one address space: I/O ports or MMIO. It is fixed before the guest runs, so a
/// lookup takes no lock.
#[derive(Default)]
pub(crate) struct Bus {
    devices: Vec<(Range<u64>, Shared)>,
}

impl Bus {
    /// Adds a device. Where its range overlaps an earlier one, the earlier device answers.
    pub(super) fn insert(&mut self, start: u64, len: u64, device: Shared) {
        self.devices.push((start..start + len, device));
    }

    /// Reads from the device at `address`. Where there is none, it gives all ones, as a PC does.
    pub fn read(&self, address: u64, data: &mut [u8]) {
        match self.find(address) {
            Some((offset, device)) => device.lock().read(offset, data),
            None => data.fill(0xff),
        }
    }

    pub fn write(&self, address: u64, data: &[u8]) -> Option<PowerEvent> {
        let (offset, device) = self.find(address)?;
        device.lock().write(offset, data)
    }

    fn find(&self, address: u64) -> Option<(u64, &Mutex<dyn BusDevice>)> {
        let (range, device) = self.devices.iter().find(|(range, _)| range.contains(&address))?;
        Some((address - range.start, device))
    }
}
