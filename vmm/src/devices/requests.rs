//! What the host can ask of particular devices while the machine runs.
//!
//! The control socket's requests end up here. A device that takes no such request needs no entry.

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use super::generation::Generation;
use super::mailbox::Mailbox;
use super::virtio::VirtioDevice;
use super::virtio::balloon::Balloon;
use super::virtio::balloon_stats::StatsQueue;
use super::virtio::block::Block;
use super::virtio::net::{LocalNetwork, Net};
use super::virtio::vsock::Vsock;
use super::{BalloonStats, Limit};
use super::{Clients, ConnectRequest, Devices, Forward, Links, RateLimits, Uplink, Usage};
use crate::disk::Drive;
use crate::error::{Context, Error, Result};

/// How long `flush` waits for a host socket that takes no more data.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(10);

impl Devices {
    /// The I/O counters of the disks and the network.
    pub fn usage(&self) -> Usage {
        let disks = self.virtio.all::<Block>().map(|block| block.lock().device.usage).collect();
        let more = self.virtio.all::<Net>().skip(1).map(|net| net.lock().device.limiters.used());
        Usage { disks, network: self.limiters.network.used(), more_networks: more.collect() }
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

    /// Sets the limits of the network device that is number `index` of those after the first.
    pub fn set_interface_limits(&self, index: usize, limits: [Limit; 2]) -> Result<()> {
        let net = self.virtio.all::<Net>().skip(1).nth(index);
        let mut net = net.ok_or_else(|| lacks("such network device"))?.lock();
        net.device.limiters.set(limits);
        net.process_queues();
        Ok(())
    }

    /// The balloon's target size in pages, or `None` if the machine has no balloon.
    pub fn balloon(&self) -> Option<u32> {
        *self.balloon_pages.lock()
    }

    /// Sets the balloon's target size, and tells the guest.
    pub fn set_balloon(&self, pages: u32) -> Result<()> {
        let missing = || lacks("balloon");
        let mut balloon = self.virtio.all::<Balloon>().next().ok_or_else(missing)?.lock();
        balloon.device.settings.pages = pages;
        *self.balloon_pages.lock() = Some(pages);
        balloon.notify_config_change();
        Ok(())
    }

    pub fn balloon_stats(&self) -> Result<BalloonStats> {
        self.with_balloon_stats(|queue| queue.stats.clone())
    }

    pub fn set_balloon_stats_interval(&self, seconds: u32) -> Result<()> {
        self.with_balloon_stats(|queue| queue.set_interval(seconds))
    }

    pub fn press_ctrl_alt_del(&self) -> Result<()> {
        self.keyboard.as_ref().ok_or_else(|| lacks("keyboard"))?.lock().press_ctrl_alt_del()
    }

    pub fn set_metadata(&self, bytes: Vec<u8>) {
        self.metadata.set(bytes);
    }

    /// Joins `socket` to a TCP port of the guest, and waits to return whether the guest has accepted.
    pub fn connect_tcp(&self, socket: OwnedFd, port: u16, is_client: bool) -> Result<bool> {
        let (client, (sender, outcome)) = (is_client.then(|| self.clients.open()), mpsc::channel());
        self.with_local_network(|local| local.connect(socket, port, client, Some(sender)))?;
        Ok(outcome.recv().is_ok())
    }

    /// Starts to pass a TCP listener's connections on to a TCP port of the guest.
    pub fn forward_tcp(&self, listener: TcpListener, port: u16) -> Result<()> {
        self.with_local_network(|local| local.forward(listener, port))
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
    pub fn relink(&self, Links { mac, uplink, local, metadata, .. }: Links) -> Result<()> {
        let generation = Generation::new()?;
        self.virtio.required::<Net>().lock().device.relink(mac, uplink, local)?;
        *self.generation.lock() = generation;
        self.mailbox.iter().for_each(|it| *it.lock() = Mailbox::new(generation, &metadata));
        self.metadata.reset(metadata);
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
        let missing = || lacks("such drive");
        let mut block = self.virtio.all::<Block>().nth(index).ok_or_else(missing)?.lock();
        block.device.disk = Arc::new(drive);
        block.notify_config_change();
        Ok(())
    }

    fn with_balloon_stats<T>(&self, change: impl FnOnce(&mut StatsQueue) -> T) -> Result<T> {
        let missing = || lacks("balloon with statistics");
        let mut balloon = self.virtio.all::<Balloon>().next().ok_or_else(missing)?.lock();
        let result = change(balloon.device.stats.as_mut().ok_or_else(missing)?);
        balloon.process_queues();
        Ok(result)
    }

    fn with_local_network(
        &self,
        change: impl FnOnce(&mut LocalNetwork) -> io::Result<()>,
    ) -> Result<()> {
        let mut net = self.virtio.required::<Net>().lock();
        let local =
            net.device.local.as_mut().ok_or_else(|| lacks("address that the host knows"))?;
        change(local).context("reach the guest")?;
        net.device.on_timer(0);
        net.process_queues();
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

fn lacks(what: &str) -> Error {
    Error::Limit(format!("it has no {what}"))
}
