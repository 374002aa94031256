//! What the host can ask of particular devices while the machine runs.
//!
//! The control socket's requests end up here. A device that takes no such request needs no entry.

use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::generation::Generation;
use super::mailbox::Mailbox;
use super::virtio::balloon::Balloon;
use super::virtio::block::Block;
use super::virtio::net::Net;
use super::virtio::vsock::Vsock;
use super::{Clients, ConnectRequest, Devices, Forward, Links, RateLimits, Uplink, Usage};
use crate::disk::Drive;
use crate::error::{Context, Error, Result};

/// How long `flush` waits for a host socket that takes no more data.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(10);

impl Devices {
    /// The I/O counters of the disks and the network.
    pub fn usage(&self) -> Usage {
        let network = &self.limiters.network;
        let disks = self.virtio.all::<Block>().map(|block| block.lock().device.usage).collect();
        Usage { disks, network: [network.to_guest.used(), network.from_guest.used()] }
    }

    pub fn clients(&self) -> Clients {
        self.clients.read()
    }

    pub fn limits(&self) -> RateLimits {
        self.limiters.limits()
    }

    pub fn set_limits(&self, limits: &RateLimits) {
        self.limiters.set(limits);
        // Requests that the old limits held up may be allowed now.
        self.events.wake_after(Duration::from_nanos(1));
    }

    /// The balloon's target size in pages, or `None` if the machine has no balloon.
    pub fn balloon(&self) -> Option<u32> {
        *self.balloon_pages.lock()
    }

    /// Sets the balloon's target size, and tells the guest.
    pub fn set_balloon(&self, pages: u32) -> Result<()> {
        let missing = || Error::Limit("it has no balloon".to_owned());
        let mut balloon = self.virtio.all::<Balloon>().next().ok_or_else(missing)?.lock();
        balloon.device.settings.pages = pages;
        *self.balloon_pages.lock() = Some(pages);
        balloon.notify_config_change();
        Ok(())
    }

    /// Queues input for the serial console. Returns false, and queues nothing, if it does not fit.
    pub fn console_input(&self, bytes: &[u8]) -> bool {
        self.clients.note_event();
        self.uart.lock().input(bytes)
    }

    /// Joins `socket` to a vsock port in the guest, which receives `greeting` first.
    pub fn connect(&self, socket: OwnedFd, port: u32, greeting: Vec<u8>) -> Result<()> {
        self.with_vsock(|vsock| vsock.connect(socket, port, greeting, None))
            .context("reach the guest")
    }

    /// Like `connect`, for a connection that counts among the [`Clients`]. It counts from before
    /// the wait for a frozen device.
    pub fn connect_client(&self, socket: OwnedFd, port: u32, greeting: Vec<u8>) -> Result<()> {
        let client = Some(self.clients.open());
        self.with_vsock(|vsock| vsock.connect(socket, port, greeting, client))
            .context("reach the guest")
    }

    /// Starts to pass a TCP listener's connections on to a vsock port in the guest.
    pub fn forward(&self, forward: Forward) -> Result<()> {
        self.with_vsock(|vsock| vsock.forward(forward)).context("forward a port")
    }

    /// Joins a vsock connection that the guest has asked for to `socket`, or refuses it for `None`.
    pub fn complete_connect(&self, request: ConnectRequest, socket: Option<OwnedFd>) {
        self.with_vsock(|vsock| vsock.complete_connect(request, socket));
    }

    /// Waits until the host's sockets have taken all that the guest sent over vsock, or have stopped
    /// taking it. Without this, the end of the VMM would cut off a command's last output.
    pub fn flush(&self) {
        let (mut least, mut last_progress) = (usize::MAX, Instant::now());
        while last_progress.elapsed() < FLUSH_TIMEOUT {
            match self.virtio.required::<Vsock>().lock().device.backlog() {
                0 => return,
                backlog if backlog < least => (least, last_progress) = (backlog, Instant::now()),
                _ => {}
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    /// Gives a paused machine a new identity, as if it had just been restored with `links`.
    pub fn relink(&self, Links { mac, uplink, metadata, .. }: Links) -> Result<()> {
        let generation = Generation::new()?;
        self.virtio.required::<Net>().lock().device.relink(mac, uplink)?;
        *self.generation.lock() = generation;
        self.mailbox.iter().for_each(|it| *it.lock() = Mailbox::new(generation, &metadata));
        self.notify_new_generation()
    }

    /// Connects the network device to another link, whose first event restarts the device's queues.
    pub fn replace_uplink(&self, uplink: Uplink) -> Result<()> {
        self.virtio.required::<Net>().lock().device.set_uplink(uplink)
    }

    /// Tells the egress filter which addresses the host has now.
    pub fn set_host_addresses(&self, addresses: Vec<Ipv4Addr>) {
        self.virtio.required::<Net>().lock().device.set_host_addresses(addresses);
    }

    /// Puts another file behind block device `index`. Requests in flight finish on the old file.
    pub fn swap_drive(&self, index: usize, drive: Drive) -> Result<()> {
        let missing = || Error::Limit("it has no such drive".to_owned());
        let mut block = self.virtio.all::<Block>().nth(index).ok_or_else(missing)?.lock();
        block.device.disk = Arc::new(drive);
        block.notify_config_change();
        Ok(())
    }

    /// Changes the vsock device, and then lets it send the packets that follow from the change.
    fn with_vsock<T>(&self, change: impl FnOnce(&mut Vsock) -> T) -> T {
        let mut vsock = self.virtio.required::<Vsock>().lock();
        let result = change(&mut vsock.device);
        vsock.process_queues();
        result
    }
}
