//! What the host asks of the devices while they run.

use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use super::{ConnectRequest, Devices, Forward, RateLimits, Uplink, Usage};
use crate::disk::Drive;
use crate::error::{Context, Error, Result};

impl Devices {
    pub fn usage(&self) -> Usage {
        let network = &self.limiters.network;
        let disks = self.blocks.iter().map(|block| block.lock().device.usage).collect();
        Usage { disks, network: [network.to_guest.used(), network.from_guest.used()] }
    }

    pub fn limits(&self) -> RateLimits {
        self.limiters.limits()
    }

    pub fn set_limits(&self, limits: &RateLimits) {
        self.limiters.set(limits);
        // What the old ones held up may go on now.
        self.events.wake_after(Duration::from_nanos(1));
    }

    /// How many pages the guest is asked to do without, if it has a balloon.
    pub fn balloon(&self) -> Option<u32> {
        *self.balloon_pages.lock()
    }

    pub fn set_balloon(&self, pages: u32) -> Result<()> {
        let missing = || Error::Limit("it has no balloon".to_owned());
        let mut balloon = self.balloon.as_ref().ok_or_else(missing)?.lock();
        balloon.device.settings.pages = pages;
        *self.balloon_pages.lock() = Some(pages);
        balloon.notify_config_change();
        Ok(())
    }

    /// Says whether there was room.
    pub fn console_input(&self, bytes: &[u8]) -> bool {
        self.uart.lock().input(bytes)
    }

    pub fn connect(&self, socket: OwnedFd, port: u32, greeting: Vec<u8>) -> Result<()> {
        self.with_vsock(|vsock| vsock.connect(socket, port, greeting)).context("reach the guest")
    }

    pub fn forward(&self, forward: Forward) -> Result<()> {
        self.with_vsock(|vsock| vsock.forward(forward)).context("forward a port")
    }

    /// The new link's first event gets the device's queues moving again.
    pub fn replace_uplink(&self, uplink: Uplink) -> Result<()> {
        self.net.lock().device.set_uplink(uplink, &self.events)
    }

    pub fn set_host_addresses(&self, addresses: Vec<Ipv4Addr>) {
        self.net.lock().device.set_host_addresses(addresses);
    }

    pub fn complete_connect(&self, connect_request: ConnectRequest, socket: Option<OwnedFd>) {
        self.with_vsock(|vsock| vsock.complete_connect(connect_request, socket));
    }

    /// The requests in flight end on the old one.
    pub fn swap_drive(&self, index: usize, drive: Drive) -> Result<()> {
        let missing = || Error::Limit("it has no such drive".to_owned());
        let mut block = self.blocks.get(index).ok_or_else(missing)?.lock();
        block.device.disk = Arc::new(drive);
        block.notify_config_change();
        Ok(())
    }
}
