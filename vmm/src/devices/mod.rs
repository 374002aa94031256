//! The devices that this process emulates.
//!
//! A device is built from its saved state and from the host's resources, for a boot as for a
//! restore, so none is ever half restored. Saved state names no host resource. `virtio/mod.rs` says
//! how to add a virtio device.

mod bus;
mod clients;
mod console;
mod datagrams;
mod events;
mod generation;
mod keyboard;
mod limits;
mod links;
mod log_index;
mod mailbox;
mod power;
mod requests;
mod sockets;
mod state;
mod uart;
mod virtio;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use self::bus::Bus;
use self::clients::ClientCounters;
pub use self::clients::Clients;
pub(crate) use self::console::Console;
pub use self::console::MAX_LOG;
use self::events::{Event, Events};
use self::generation::{Generation, GenerationIrq};
use self::keyboard::Keyboard;
use self::limits::Limiters;
pub use self::limits::{IoCount, Limit, Rate, RateLimits, Usage};
pub use self::links::{Interface, Links};
pub use self::log_index::{LogEntry, LogSource};
use self::mailbox::{Mailbox, MailboxState};
pub(crate) use self::power::{PowerEvent, SOFT_OFF};
use self::power::{ResetPort, SleepPort};
pub use self::state::DeviceConfig;
pub(crate) use self::state::DevicesState;
pub use self::uart::MAX_CONSOLE_INPUT;
use self::uart::Uart;
use self::virtio::DeviceContext;
use self::virtio::balloon::Balloon;
pub use self::virtio::balloon::BalloonSettings;
pub use self::virtio::balloon_stats::BalloonStats;
#[cfg(feature = "fuzzing")]
pub use self::virtio::mock::fuzz;
use self::virtio::net::MetadataStore;
pub use self::virtio::net::{HOST_MAC, Lease, LocalServices, MAX_INTERFACES, MetadataService};
pub use self::virtio::net::{Uplink, open_plain_tap, open_tap};
use self::virtio::registry::{FrozenVirtio, VirtioDevices};
pub(crate) use self::virtio::vsock::Forward;
pub use self::virtio::vsock::{ConnectRequest, HybridVsock};
use crate::disk::{BlockBackend, Disk, DiskShape, Drive, MAX_DISKS};
use crate::error::{Context, Error, Result};
use crate::layout;
use crate::vm::Vm;

/// How long a capture waits for the devices. A device may be waiting for a page from the store.
const FREEZE_TIMEOUT: Duration = Duration::from_secs(30);

/// What the devices are connected to on this host.
pub(crate) struct Backends {
    pub console: Console,
    pub disks: Vec<Disk>,
    /// Host files that are written in place. The guest sees them after `disks`.
    pub drives: Vec<Drive>,
    pub links: Links,
}

impl Backends {
    /// The size and the access mode of each block device, in the guest's order.
    pub fn disk_shapes(&self) -> Vec<DiskShape> {
        self.disks.iter().map(Disk::shape).chain(self.drives.iter().map(Drive::shape)).collect()
    }
}

/// All devices of one machine, and the two buses on which its vCPUs reach them.
pub(crate) struct Devices {
    pub ports: Bus,
    pub mmio: Bus,
    events: Arc<Events>,
    generation_irq: IrqLine,
    generation_irq_part: Option<GenerationIrq>,
    generation: Arc<Mutex<Generation>>,
    mailbox: Option<Arc<Mutex<Mailbox>>>,
    keyboard: Option<Arc<Mutex<Keyboard>>>,
    metadata: MetadataStore,
    /// The disks that a capture seals, in order.
    pub writable_disks: Vec<Arc<Disk>>,
    uart: Arc<Mutex<Uart>>,
    virtio: VirtioDevices,
    /// A copy of the balloon's target size, so that a status request need not wait for a capture to
    /// unlock the device.
    balloon_pages: Mutex<Option<u32>>,
    limiters: Limiters,
    clients: ClientCounters,
}

/// A guard that keeps every device from touching memory or a disk until it is dropped.
pub(crate) struct FrozenDevices<'a> {
    devices: &'a Devices,
    virtio: FrozenVirtio<'a>,
}

fn shared<T>(device: T) -> Arc<Mutex<T>> {
    Arc::new(Mutex::new(device))
}

impl Devices {
    /// Builds the devices from `state`. It raises the interrupts that were pending, so the
    /// interrupt controllers must be restored first.
    pub fn new(vm: &Arc<Vm>, state: DevicesState, backends: Backends) -> Result<Self> {
        if backends.disk_shapes().len() > MAX_DISKS {
            return Err(Error::Limit(format!("a VM has at most {MAX_DISKS} disks")));
        }
        // Only the disks must have their saved size. A drive is a user's file, which may have been
        // resized.
        let (own, saved, disks) = (backends.disk_shapes(), state.disks(), backends.disks.len());
        if own.len() != saved.len() || own[..disks] != saved[..disks] {
            return Err(Error::BadState("its disks do not fit".to_owned()));
        }
        let irq = |number| IrqLine { vm: vm.clone(), number };
        let events = Arc::new(Events::new().context("create an epoll")?);
        let generation = Generation::new()?;
        let limiters = Limiters::new(own.len(), &events);
        limiters.set(&state.limits);

        let uart = shared(Uart::new(state.uart, irq(layout::UART_IRQ), backends.console)?);
        let mut ports = Bus::default();
        ports.insert(layout::UART_PORT.into(), Uart::PORTS.into(), uart.clone());
        let keyboard =
            state.keyboard.map(|it| shared(Keyboard::new(it, irq(layout::KEYBOARD_IRQ))));
        if let Some(keyboard) = &keyboard {
            ports.insert(layout::I8042_DATA_PORT.into(), Keyboard::PORTS, keyboard.clone());
        }
        ports.insert(layout::I8042_COMMAND_PORT.into(), 1, shared(ResetPort));
        ports.insert(layout::SLEEP_PORT.into(), 1, shared(SleepPort));

        let mut mmio = Bus::default();
        let metadata = &backends.links.metadata;
        let mailbox = state.mailbox.map(|_| shared(Mailbox::new(generation, metadata)));
        if let Some(mailbox) = &mailbox {
            use mvm_wire::mailbox::{ADDRESS, SIZE};
            mmio.insert(ADDRESS.into(), SIZE as u64, mailbox.clone());
        }
        let (len, generation) = (generation.0.len() as u64, shared(generation));
        mmio.insert(layout::GENERATION.into(), len, generation.clone());

        let mut writable_disks: Vec<Arc<Disk>> = backends.disks.into_iter().map(Arc::new).collect();
        let disks = writable_disks.iter().map(|disk| disk.clone() as Arc<dyn BlockBackend>);
        let drives =
            backends.drives.into_iter().map(|drive| Arc::new(drive) as Arc<dyn BlockBackend>);
        let disks: Vec<_> = disks.chain(drives).zip(limiters.disks.clone()).collect();
        writable_disks.retain(|disk| !disk.shape().read_only);
        let (clients, metadata) = (ClientCounters::default(), MetadataStore::default());
        metadata.set(backends.links.metadata.clone());
        let mut context = DeviceContext {
            vm: vm.clone(),
            events: events.clone(),
            links: backends.links,
            metadata: metadata.clone(),
            network_limiters: limiters.network.clone(),
            clients: clients.clone(),
            disks: disks.into_iter(),
        };
        let virtio = state.virtio.restore(&mut context, &mut mmio)?;
        let balloon_pages =
            virtio.all::<Balloon>().next().map(|balloon| balloon.lock().device.settings.pages);
        Ok(Self {
            ports,
            mmio,
            events,
            generation_irq: irq(GenerationIrq::number(state.generation_irq)),
            generation_irq_part: state.generation_irq,
            generation,
            mailbox,
            keyboard,
            metadata,
            writable_disks,
            uart,
            virtio,
            balloon_pages: Mutex::new(balloon_pages),
            limiters,
            clients,
        })
    }

    /// Tells a restored guest that it is a clone, by raising the VMGenID interrupt.
    pub fn notify_new_generation(&self) -> Result<()> {
        self.generation_irq.pulse()
    }

    /// The body of the event thread, which returns only if epoll fails.
    ///
    /// It first serves the requests that a snapshot caught in the queues. The restore itself leaves
    /// those alone, because reading them may wait for a page from the store.
    pub fn serve(&self) -> io::Result<()> {
        let mut tick = 0;
        self.virtio.on_timer(tick);
        loop {
            for event in self.events.wait()? {
                match event {
                    Event::Ready { slot, token } => self.virtio.on_ready(slot, token),
                    Event::Timer => {
                        tick += 1;
                        self.virtio.on_timer(tick);
                    }
                }
            }
        }
    }

    /// Waits for the requests in flight, and locks the virtio devices. The vCPUs must be stopped.
    pub fn freeze(&self) -> Result<FrozenDevices<'_>> {
        let virtio = self.virtio.freeze(Instant::now() + FREEZE_TIMEOUT);
        Ok(FrozenDevices { devices: self, virtio: virtio.ok_or(Error::DidNotStop("a device"))? })
    }
}

impl FrozenDevices<'_> {
    /// Saves the devices, and then runs `rest`, which should save the interrupt controllers. The
    /// UART stays locked meanwhile, so console input cannot raise an interrupt between the two.
    pub fn save_then<T>(&self, rest: impl FnOnce() -> T) -> (DevicesState, T) {
        let uart = self.devices.uart.lock();
        let state = DevicesState {
            uart: uart.save(),
            virtio: self.virtio.save(),
            mailbox: self.devices.mailbox.as_ref().map(|_| MailboxState),
            keyboard: self.devices.keyboard.as_ref().map(|it| it.lock().state.clone()),
            generation_irq: self.devices.generation_irq_part,
            limits: self.devices.limits(),
        };
        (state, rest())
    }
}

/// An edge-triggered interrupt line. It is raised by an ioctl, not an irqfd, so once `pulse`
/// returns, the interrupt is part of the state that a snapshot saves.
struct IrqLine {
    vm: Arc<Vm>,
    number: u32,
}

impl IrqLine {
    fn pulse(&self) -> Result<()> {
        let set = |level| self.vm.fd.set_irq_line(self.number, level);
        set(true).and_then(|()| set(false)).context("raise an interrupt")
    }
}
