//! A mock driver, which works the devices through their registers and rings in a VM without vCPUs.

use std::net::Ipv4Addr;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use mvm_wire::Fd;
use virtio_bindings::virtio_mmio::*;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use crate::devices::{Backends, Console, Devices, DevicesState};
use crate::disk::{BlockBackend, Disk};
use crate::layout::Slot;
use crate::memory::{Ram, new_file};
use crate::parts::Parts;
use crate::vm::Vm;
use crate::{BalloonSettings, DeviceConfig, Links, MachineConfig, Uplink};

pub const MEMORY: u64 = 16 << 20;
pub const SIZE: u16 = 256;
// The slots of 0.1.0, which saved guests rely on.
pub const RNG: Slot = Slot(0);
pub const VSOCK: Slot = Slot(1);
pub const NET: Slot = Slot(2);
pub const DISK: Slot = Slot(3);
pub const BALLOON: Slot = Slot(13);
const BUFFERS: u64 = 1 << 20;

/// The guest's side of the device in one slot.
pub struct Driver {
    pub vm: Arc<Vm>,
    pub devices: Arc<Devices>,
    slot: Slot,
    /// For each queue: the descriptors and chains that were added, and the chains seen used.
    counts: [(u16, u16, u16); 3],
    /// The guest address at which the next buffer is placed.
    free: u64,
}

/// One buffer of a chain: bytes for the device to read, or a length for it to write.
pub enum Part<'a> {
    ToDevice(&'a [u8]),
    FromDevice(u32),
}

#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < Duration::from_secs(120));
        thread::sleep(Duration::from_micros(200));
    }
}

fn build(state: DevicesState, disks: Vec<Disk>, links: Links) -> (Arc<Vm>, Arc<Devices>) {
    let vm = Arc::new(Vm::new(Ram::new(MachineConfig::new(MEMORY, 1).unwrap()).unwrap()).unwrap());
    let console = Console::new(new_file("console").unwrap(), None).unwrap();
    let backends = Backends { console, disks, drives: Vec::new(), links };
    let devices = Arc::new(Devices::new(&vm, state, backends).unwrap());
    (vm, devices)
}

/// The addresses of a queue's descriptor table, available ring and used ring.
pub fn rings(queue: u32) -> [u32; 3] {
    [0x1000, 0x2000, 0x3000].map(|offset| offset + queue * 0x4000)
}

impl Driver {
    pub fn start(slot: Slot, features: u32, disks: Vec<Disk>, uplink: Option<Uplink>) -> Self {
        Self::start_with(slot, features, disks, Links { uplink, ..Links::default() })
    }

    pub fn start_with(slot: Slot, features: u32, disks: Vec<Disk>, links: Links) -> Self {
        let balloon = BalloonSettings { pages: 0, deflate_on_oom: true, free_page_reporting: true };
        let device_config = DeviceConfig { balloon: Some(balloon), ..DeviceConfig::default() };
        let shapes: Vec<_> = disks.iter().map(Disk::shape).collect();
        let (vm, devices) = build(DevicesState::at_power_on(&shapes, device_config), disks, links);
        let mut driver = Self { vm, devices, slot, counts: Default::default(), free: BUFFERS };
        driver.initialise(features);
        driver.serving()
    }

    /// Resets the device, accepts `features`, and sets up three queues.
    pub fn initialise(&mut self, features: u32) {
        self.set(VIRTIO_MMIO_STATUS, 0);
        (self.counts, self.free) = (Default::default(), BUFFERS);
        self.memory().write_slice(&[0; 0xd000], GuestAddress(0)).unwrap();
        for (half, bits) in [(0, features), (1, 1)] {
            self.set(VIRTIO_MMIO_DRIVER_FEATURES_SEL, half);
            self.set(VIRTIO_MMIO_DRIVER_FEATURES, bits);
        }
        self.set(VIRTIO_MMIO_STATUS, 0b1011);
        for queue in 0..3 {
            self.set(VIRTIO_MMIO_QUEUE_SEL, queue);
            let registers = [
                VIRTIO_MMIO_QUEUE_DESC_LOW,
                VIRTIO_MMIO_QUEUE_AVAIL_LOW,
                VIRTIO_MMIO_QUEUE_USED_LOW,
            ];
            registers
                .into_iter()
                .zip(rings(queue))
                .for_each(|(register, at)| self.set(register, at));
            self.set(VIRTIO_MMIO_QUEUE_READY, 1);
        }
        self.set(VIRTIO_MMIO_STATUS, 0b1111);
        assert_eq!(self.get(VIRTIO_MMIO_STATUS), 0b1111);
    }

    /// Saves this machine's devices and memory, and returns a driver for a clone of them.
    pub fn restore(&self, disks: Vec<Disk>, uplink: Option<Uplink>) -> Self {
        let (frozen, mut parts) = (self.devices.freeze().unwrap(), Parts::default());
        frozen.save_then(|| ()).0.push_to(&mut parts);
        let (vm, devices) = build(
            DevicesState::take_from(&mut parts).unwrap(),
            disks,
            Links { uplink, ..Links::default() },
        );
        vm.ram
            .guest()
            .write_slice(&self.read(0, MEMORY.try_into().unwrap()), GuestAddress(0))
            .unwrap();
        Self { vm, devices, ..*self }.serving()
    }

    fn serving(self) -> Self {
        let devices = self.devices.clone();
        thread::spawn(move || devices.serve());
        self
    }

    pub fn memory(&self) -> &GuestMemoryMmap {
        self.vm.ram.guest()
    }

    pub fn get(&self, register: u32) -> u32 {
        let mut value = [0; 4];
        self.devices.mmio.read((self.slot.address() + register).into(), &mut value);
        u32::from_le_bytes(value)
    }

    pub fn set(&self, register: u32, value: u32) {
        self.devices.mmio.write((self.slot.address() + register).into(), &value.to_le_bytes());
    }

    pub fn read(&self, address: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.memory().read_slice(&mut bytes, GuestAddress(address)).unwrap();
        bytes
    }

    /// Offers a chain of raw descriptors, each an address, a length and whether it is writable.
    pub fn offer_raw(&mut self, queue: u32, descriptors: &[(u64, u32, bool)]) -> u16 {
        let ([table, available, _], (added, chains, _)) =
            (rings(queue).map(u64::from), self.counts[queue as usize]);
        let mut index = added;
        for (position, &(address, len, is_writable)) in descriptors.iter().enumerate() {
            let flags = u64::from(position + 1 < descriptors.len()) | u64::from(is_writable) << 1;
            let rest = u64::from(len) | flags << 32 | u64::from((index + 1) % SIZE) << 48;
            self.memory()
                .write_obj([address, rest], GuestAddress(table + 16 * u64::from(index)))
                .unwrap();
            index = (index + 1) % SIZE;
        }
        self.memory()
            .write_obj(added, GuestAddress(available + 4 + 2 * u64::from(chains % SIZE)))
            .unwrap();
        self.memory().write_obj(chains + 1, GuestAddress(available + 2)).unwrap();
        (self.counts[queue as usize].0, self.counts[queue as usize].1) = (index, chains + 1);
        added
    }

    /// Offers a chain without telling the device, and returns its head.
    pub fn offer(&mut self, queue: u32, parts: &[Part]) -> u16 {
        let mut place = |part: &Part| {
            let address = self.free;
            let (len, is_writable) = match *part {
                Part::FromDevice(len) => (len, true),
                Part::ToDevice(bytes) => {
                    self.memory().write_slice(bytes, GuestAddress(address)).unwrap();
                    (bytes.len().try_into().unwrap(), false)
                }
            };
            self.free += u64::from(len);
            (address, len, is_writable)
        };
        let descriptors: Vec<_> = parts.iter().map(&mut place).collect();
        self.offer_raw(queue, &descriptors)
    }

    /// Offers a chain, notifies the device, and returns the chain's head.
    pub fn submit(&mut self, queue: u32, parts: &[Part]) -> u16 {
        let head = self.offer(queue, parts);
        self.set(VIRTIO_MMIO_QUEUE_NOTIFY, queue);
        head
    }

    /// How many used chains have not been taken.
    pub fn waiting(&self, queue: u32) -> u16 {
        let used: u16 =
            self.memory().read_obj(GuestAddress(u64::from(rings(queue)[2]) + 2)).unwrap();
        used - self.counts[queue as usize].2
    }

    /// Waits for a used chain. Returns its head, all its writable bytes, and how many were written.
    pub fn take(&mut self, queue: u32) -> (u16, Vec<u8>, usize) {
        wait_until(|| self.waiting(queue) > 0);
        let ([table, _, used], seen) = (rings(queue).map(u64::from), self.counts[queue as usize].2);
        self.counts[queue as usize].2 += 1;
        let [head, written]: [u32; 2] =
            self.memory().read_obj(GuestAddress(used + 4 + 8 * u64::from(seen % SIZE))).unwrap();
        let (mut next, mut bytes) = (Some(u64::from(head)), Vec::new());
        while let Some(index) = next {
            let [address, rest]: [u64; 2] =
                self.memory().read_obj(GuestAddress(table + 16 * index)).unwrap();
            bytes.extend(self.read(
                address,
                if rest >> 33 & 1 == 1 { (rest & 0xffff_ffff) as usize } else { 0 },
            ));
            next = (rest >> 32 & 1 == 1).then_some(rest >> 48);
        }
        (head.try_into().unwrap(), bytes, written as usize)
    }
}

/// An uplink as passt would have it, and the socket at its far end.
pub fn stream_uplink() -> (Uplink, UnixStream) {
    let ((ours, theirs), address) = (UnixStream::pair().unwrap(), Ipv4Addr::LOCALHOST);
    let egress = mvm_wire::egress::Egress {
        gateway: address,
        resolver: address,
        host_addresses: Vec::new(),
        allowed: Vec::new(),
    };
    (Uplink::Stream { socket: Fd::new(theirs), egress }, ours)
}
