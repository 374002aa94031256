//! A driver that does whatever its input says. No device may panic, hang or allocate without bound.

use std::io::{Read, Write};
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::sync::LazyLock;

use etherparse::PacketBuilder;
use mvm_wire::Fd;
use parking_lot::Mutex;
use serde::Deserialize;
use virtio_bindings::virtio_mmio::*;
use vm_memory::{Bytes, GuestAddress};

use super::driver::Part::{FromDevice, ToDevice};
use super::driver::{BALLOON, DISK, Driver, NET, RNG, VSOCK, stream_uplink};
use crate::devices::Devices;
use crate::devices::virtio::vsock::{Vsock, VsockState};
use crate::disk::Disk;
use crate::layout::Slot;
use crate::memory::{LazyMapper, new_file};
use crate::{
    ConnectRequest, DiskFiles, HybridVsock, Lease, Links, LocalServices, MetadataService, Overlay,
};

const MAX_STEPS: usize = 64;
const DISK_PAGES: u32 = 256;
/// The flags that Linux would accept: each device's own, and those of the rings.
const FEATURES: u32 = 0x3000_bba7;

/// One action of the driver or the host. An input is a run of steps in postcard's encoding. Queue
/// numbers are taken modulo three.
#[derive(Clone, Debug, Deserialize)]
pub(crate) enum Step {
    /// Offers raw descriptors: each an address, a length, and whether it is writable.
    Chain(u8, Vec<(u64, u32, bool)>),
    /// Offers bytes for the device to read, and a length for it to write.
    Request(u8, Vec<u8>, u16),
    /// Writes a value to a register.
    Register(u8, u32),
    /// Overwrites eight bytes of the rings.
    Scribble(u16, u64),
    /// Sends bytes from the host, on the network's link and on each vsock connection.
    FromHost(Vec<u8>),
    /// Opens a vsock connection from the host, and accepts those that the guest has asked for.
    Connect,
    /// Resets the device, and accepts all features.
    Negotiate,
    /// Sends the bytes to the VMM's DHCP server, in a packet with valid checksums.
    Dhcp(Vec<u8>),
}

/// A machine on which inputs are played. One serves all inputs, since its threads never end.
pub(crate) struct Harness {
    driver: Driver,
    network: UnixStream,
    connect_requests: UnixDatagram,
    hybrid_vsock: HybridVsock,
}

impl Harness {
    pub fn new(slot: Slot) -> Self {
        let ((uplink, network), (hybrid_vsock, connect_requests)) =
            (stream_uplink(), HybridVsock::new(3).unwrap());
        network.set_nonblocking(true).and(connect_requests.set_nonblocking(true)).unwrap();
        let links = Links {
            uplink: Some(uplink),
            hybrid_vsock: Some(hybrid_vsock.clone()),
            local: local_services(),
            ..Links::default()
        };
        Self {
            driver: Driver::start_with(slot, 0, vec![disk()], links),
            network,
            connect_requests,
            hybrid_vsock,
        }
    }

    pub fn play(&mut self, steps: impl IntoIterator<Item = Step>) {
        let (driver, mut sockets) = (&mut self.driver, Vec::new());
        driver.initialise(0);
        for step in steps {
            match step {
                Step::Chain(queue, chain) => _ = driver.offer_raw(u32::from(queue) % 3, &chain),
                Step::Request(queue, bytes, room) => {
                    driver
                        .offer(u32::from(queue) % 3, &[ToDevice(&bytes), FromDevice(room.into())]);
                }
                Step::Register(register, value) => driver.set(4 * u32::from(register), value),
                Step::Scribble(at, value) => {
                    driver.memory().write_obj(value, GuestAddress(at.into())).unwrap()
                }
                Step::FromHost(bytes) => {
                    let _ = self.network.write(&[&bytes.len().to_be_bytes()[4..], &bytes].concat());
                    sockets.iter().for_each(|mut socket: &UnixStream| drop(socket.write(&bytes)));
                }
                Step::Connect => {
                    let mut socket = || {
                        let (ours, theirs) = UnixStream::pair().unwrap();
                        ours.set_nonblocking(true).map(|()| sockets.push(ours)).unwrap();
                        theirs.into()
                    };
                    driver.devices.connect(socket(), 1, b"hello".to_vec()).unwrap();
                    while let Ok(connect_request) = ConnectRequest::receive(&self.connect_requests)
                    {
                        driver.devices.complete_connect(connect_request, Some(socket()));
                    }
                }
                Step::Negotiate => {
                    driver.set(VIRTIO_MMIO_DEVICE_FEATURES_SEL, 0);
                    driver.initialise(FEATURES & driver.get(VIRTIO_MMIO_DEVICE_FEATURES));
                }
                Step::Dhcp(bytes) => {
                    let mut frame = vec![0; 12];
                    let packet =
                        PacketBuilder::ethernet2([6; 6], [255; 6]).ipv4([0; 4], [255; 4], 64);
                    packet.udp(68, 67).write(&mut frame, &bytes).unwrap();
                    driver.submit(1, &[ToDevice(&frame)]);
                }
            }
            driver.set(VIRTIO_MMIO_QUEUE_NOTIFY, 0);
        }
        // A worker that had panicked would never answer its request.
        assert!(driver.devices.freeze().is_ok());
        // Replace the vsock device, so that each input meets the same ports and no connection
        // outlives it.
        let Devices { virtio, limiters, clients, events, .. } = &*driver.devices;
        let (state, hybrid_vsock) = (VsockState::default(), Some(self.hybrid_vsock.clone()));
        virtio.required::<Vsock>().lock().device = Vsock::new(
            &state,
            VSOCK,
            hybrid_vsock,
            limiters.network.clone(),
            clients.clone(),
            events.clone(),
        );
        while self.network.read(&mut [0; 1 << 16]).is_ok() {}
    }
}

fn local_services() -> LocalServices {
    let address = MetadataService::DEFAULT_ADDRESS;
    LocalServices {
        lease: Some(Lease {
            address: "10.0.0.2/24".parse().unwrap(),
            gateway: None,
            resolvers: Vec::new(),
        }),
        metadata: Some(MetadataService { address, needs_token: false, is_always_text: false }),
    }
}

fn disk() -> Disk {
    let file = new_file("overlay").unwrap();
    file.set_len(u64::from(DISK_PAGES) * 4096).unwrap();
    let file = Fd::new(file);
    let overlay = Some(Overlay { writable: file.clone(), read_only: file, key: None, id: 2 });
    let files = DiskFiles {
        index: None,
        pages: DISK_PAGES,
        base: None,
        inherited: Default::default(),
        overlay,
    };
    Disk::open(files, &mut LazyMapper::default()).unwrap()
}

/// Plays an input, and returns whether all of it could be read as steps.
fn play(harness: &Mutex<Harness>, mut input: &[u8]) -> bool {
    let next = || postcard::take_from_bytes(input).ok().map(|(step, rest)| (step, input = rest).0);
    harness.lock().play(std::iter::from_fn(next).take(MAX_STEPS));
    input.is_empty()
}

macro_rules! targets {
    ($($name:ident: $slot:expr),*) => {$(
        pub fn $name(input: &[u8]) -> bool {
            static HARNESS: LazyLock<Mutex<Harness>> = LazyLock::new(|| Mutex::new(Harness::new($slot)));
            play(&HARNESS, input)
        }
    )*};
}

targets!(rng: RNG, vsock: VSOCK, net: NET, block: DISK, balloon: BALLOON);
