//! The devices that this process emulates.
//!
//! A device is built from its saved state and from host resources, for a boot as for a restore,
//! so none is ever half restored. Saved state names no host resource.

mod bus;
mod console;
mod events;
mod generation;
mod limits;
mod mailbox;
mod power;
mod requests;
mod state;
mod uart;
mod virtio;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use acpi_tables::AmlSink;
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use self::bus::{Bus, BusDevice};
pub(crate) use self::console::Console;
pub use self::console::MAX_LOG;
use self::events::{Events, Source};
use self::generation::Generation;
use self::limits::Limiters;
pub use self::limits::{IoCount, Limit, Rate, RateLimits, Usage};
use self::mailbox::{Mailbox, MailboxState};
pub(crate) use self::power::{PowerEvent, SOFT_OFF};
use self::power::{ResetPort, SleepPort};
pub use self::state::DeviceConfig;
pub(crate) use self::state::DevicesState;
pub use self::uart::MAX_CONSOLE_INPUT;
use self::uart::Uart;
pub use self::virtio::balloon::BalloonSettings;
use self::virtio::balloon::{Balloon, BalloonState};
use self::virtio::block::{Block, BlockState};
use self::virtio::mmio::{self, Mmio};
#[cfg(feature = "fuzzing")]
pub use self::virtio::mock::fuzz;
pub use self::virtio::net::{Allow, Egress, Uplink, open_tap};
use self::virtio::net::{Net, NetState};
use self::virtio::rng::{Rng, RngState};
pub(crate) use self::virtio::vsock::Forward;
use self::virtio::vsock::Vsock;
pub use self::virtio::vsock::{ConnectRequest, HybridVsock};
use crate::disk::{BlockBackend, Disk, DiskShape, Drive, MAX_DISKS};
use crate::error::{Context, Error, Result};
use crate::layout::{self, Slot};
use crate::vm::Vm;

/// A device may be waiting for a page from the store.
const FREEZE_TIMEOUT: Duration = Duration::from_secs(30);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(10);

type Shared<D> = Arc<Mutex<Mmio<D>>>;

/// What the devices are connected to on this host.
pub(crate) struct Backends {
    pub console: Console,
    pub disks: Vec<Disk>,
    /// They follow the disks.
    pub drives: Vec<Drive>,
    pub links: Links,
}

impl Backends {
    pub fn shapes(&self) -> Vec<DiskShape> {
        self.disks.iter().map(Disk::shape).chain(self.drives.iter().map(Drive::shape)).collect()
    }
}

/// What makes a VM one instance, and not another of the same machine.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Links {
    pub mac: [u8; 6],
    pub uplink: Option<Uplink>,
    #[serde(rename = "dialing")]
    pub hybrid_vsock: Option<HybridVsock>,
    /// For the agent. It is kept in the VMM's memory, and nowhere else on the host.
    #[serde(with = "serde_bytes")]
    pub metadata: Vec<u8>,
}

pub(crate) struct Devices {
    pub ports: Bus,
    pub mmio: Bus,
    events: Arc<Events>,
    generation_irq: IrqLine,
    generation: Arc<Mutex<Generation>>,
    mailbox: Option<Arc<Mutex<Mailbox>>>,
    /// Those that can be written, in order.
    pub writable_disks: Vec<Arc<Disk>>,
    uart: Arc<Mutex<Uart>>,
    rng: Shared<Rng>,
    vsock: Shared<Vsock>,
    net: Shared<Net>,
    blocks: Vec<Shared<Block>>,
    balloon: Option<Shared<Balloon>>,
    /// Its size, for those who cannot wait until a capture lets go of the device.
    balloon_pages: Mutex<Option<u32>>,
    limiters: Limiters,
}

/// Keeps every device from touching memory or a disk until it is dropped.
pub(crate) struct FrozenDevices<'a> {
    devices: &'a Devices,
    blocks: Vec<MutexGuard<'a, Mmio<Block>>>,
    rng: MutexGuard<'a, Mmio<Rng>>,
    vsock: MutexGuard<'a, Mmio<Vsock>>,
    net: MutexGuard<'a, Mmio<Net>>,
    balloon: Option<MutexGuard<'a, Mmio<Balloon>>>,
}

fn shared<T>(device: T) -> Arc<Mutex<T>> {
    Arc::new(Mutex::new(device))
}

impl Devices {
    /// Raises the interrupts that were pending, so the interrupt controllers must be ready.
    pub fn new(vm: &Arc<Vm>, state: DevicesState, backends: Backends) -> Result<Self> {
        if backends.shapes().len() > MAX_DISKS {
            return Err(Error::Limit(format!("a VM has at most {MAX_DISKS} disks")));
        }
        // A drive is its owner's, who may have resized it.
        let (own, saved, disks) = (backends.shapes(), state.disks(), backends.disks.len());
        if own.len() != saved.len() || own[..disks] != saved[..disks] {
            return Err(Error::BadState("its disks do not fit".to_owned()));
        }
        let irq = |number| IrqLine { vm: vm.clone(), number };
        let events = Arc::new(Events::new().context("create an epoll")?);
        let generation = Generation::new()?;
        let limiters = Limiters::new(state.blocks.len(), &events);
        limiters.set(&state.limits);

        let uart = shared(Uart::new(state.uart, irq(layout::UART_IRQ), backends.console)?);
        let mut ports = Bus::default();
        ports.insert(layout::UART_PORT.into(), Uart::PORTS.into(), uart.clone());
        ports.insert(layout::I8042_COMMAND_PORT.into(), 1, shared(ResetPort));
        ports.insert(layout::SLEEP_PORT.into(), 1, shared(SleepPort));

        let mut mmio = Bus::default();
        let Links { mac, uplink, hybrid_vsock, metadata } = backends.links;
        let mailbox = state.mailbox.map(|_| shared(Mailbox::new(generation, &metadata)));
        if let Some(mailbox) = &mailbox {
            use mvm_wire::mailbox::{ADDRESS, SIZE};
            mmio.insert(ADDRESS.into(), SIZE as u64, mailbox.clone());
        }
        let (len, generation) = (generation.0.len() as u64, shared(generation));
        mmio.insert(layout::GENERATION.into(), len, generation.clone());
        let mut plug = |slot: Slot, device: Arc<Mutex<dyn BusDevice>>| {
            mmio.insert(slot.address().into(), layout::SLOT_SIZE.into(), device);
        };
        let rng = shared(Mmio::new(vm, Slot::RNG, Rng, state.rng.0)?);
        plug(Slot::RNG, rng.clone());
        let vsock =
            Vsock::new(&state.vsock, hybrid_vsock, limiters.network.clone(), events.clone());
        let vsock = shared(Mmio::new(vm, Slot::VSOCK, vsock, state.vsock.transport)?);
        plug(Slot::VSOCK, vsock.clone());
        let net = Net::new(mac, uplink, limiters.network.clone(), &events)?;
        let net = shared(Mmio::new(vm, Slot::NET, net, state.net.0)?);
        plug(Slot::NET, net.clone());
        let mut blocks: Vec<Shared<Block>> = Vec::new();
        let mut writable_disks: Vec<Arc<Disk>> = backends.disks.into_iter().map(Arc::new).collect();
        let disks = writable_disks.iter().map(|disk| disk.clone() as Arc<dyn BlockBackend>);
        let media = disks.chain(backends.drives.into_iter().map(|drive| Arc::new(drive) as _));
        for ((slot, disk), saved) in
            Slot::disks().zip(media.zip(limiters.disks.clone())).zip(state.blocks)
        {
            let block = Block::attach(vm, slot, disk, saved.transport)?;
            plug(slot, block.clone());
            blocks.push(block);
        }
        let balloon_pages = Mutex::new(state.balloon.as_ref().map(|it| it.settings.pages));
        let balloon = state.balloon.map(|BalloonState { settings, transport }| {
            Mmio::new(vm, Slot::BALLOON, Balloon { settings, vm: vm.clone() }, transport)
                .map(shared)
        });
        let balloon = balloon.transpose()?.inspect(|balloon| plug(Slot::BALLOON, balloon.clone()));
        let generation_irq = irq(layout::GENERATION_IRQ);
        writable_disks.retain(|disk| !disk.shape().read_only);
        Ok(Self {
            ports,
            mmio,
            events,
            generation_irq,
            generation,
            mailbox,
            writable_disks,
            uart,
            rng,
            vsock,
            net,
            blocks,
            balloon,
            balloon_pages,
            limiters,
        })
    }

    /// Writes the devices' entries in the ACPI namespace.
    pub fn describe(slots: &[Slot], sink: &mut dyn AmlSink) {
        Uart::describe(sink);
        Generation::describe(sink);
        slots.iter().for_each(|&slot| mmio::describe(slot, sink));
    }

    /// Tells a restored guest that it is a clone.
    pub fn notify_new_generation(&self) -> Result<()> {
        self.generation_irq.pulse()
    }

    /// Makes a paused machine a new instance, as if it had just been restored with `links`.
    pub fn relink(&self, Links { mac, uplink, metadata, .. }: Links) -> Result<()> {
        let generation = Generation::new()?;
        self.net.lock().device =
            Net::new(mac, uplink, self.limiters.network.clone(), &self.events)?;
        *self.generation.lock() = generation;
        self.mailbox.iter().for_each(|it| *it.lock() = Mailbox::new(generation, &metadata));
        self.notify_new_generation()
    }

    /// The body of the event thread. It starts with whatever a snapshot caught in the queues, which
    /// is not done sooner because reading them may wait for the store.
    pub fn serve(&self) -> io::Result<()> {
        let mut turn = 0;
        self.work_limited(turn);
        self.rng.lock().process_queues();
        self.balloon.iter().for_each(|balloon| balloon.lock().process_queues());
        loop {
            for source in self.events.wait()? {
                match source {
                    Source::Network => self.net.lock().process_queues(),
                    Source::Timer => {
                        turn += 1;
                        self.work_limited(turn);
                    }
                    Source::Listener => self.with_vsock(Vsock::accept),
                    Source::Connection(port) => {
                        self.with_vsock(|vsock| vsock.on_socket_event(port))
                    }
                }
            }
        }
    }

    /// Waits until the host's sockets have taken what the guest sent, or have stopped taking it.
    pub fn flush(&self) {
        let (mut least, mut moved) = (usize::MAX, Instant::now());
        while moved.elapsed() < FLUSH_TIMEOUT {
            match self.vsock.lock().device.backlog() {
                0 => return,
                backlog if backlog < least => (least, moved) = (backlog, Instant::now()),
                _ => {}
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    /// Waits for the disks' requests in flight. The vCPUs must be stopped.
    pub fn freeze(&self) -> Result<FrozenDevices<'_>> {
        let deadline = Instant::now() + FREEZE_TIMEOUT;
        let freeze = || {
            Some(FrozenDevices {
                devices: self,
                blocks: self
                    .blocks
                    .iter()
                    .map(|block| Block::drain(block, deadline))
                    .collect::<Option<_>>()?,
                rng: self.rng.try_lock_until(deadline)?,
                vsock: self.vsock.try_lock_until(deadline)?,
                net: self.net.try_lock_until(deadline)?,
                balloon: match &self.balloon {
                    Some(balloon) => Some(balloon.try_lock_until(deadline)?),
                    None => None,
                },
            })
        };
        freeze().ok_or(Error::DidNotStop("a device"))
    }

    /// Whoever comes first may empty a bucket that others share, so they take turns at that.
    fn work_limited(&self, turn: usize) {
        if turn.is_multiple_of(2) {
            self.net.lock().process_queues();
        }
        self.with_vsock(|vsock| {
            vsock.accept();
            vsock.on_timer(turn / 2);
        });
        self.net.lock().process_queues();
        self.blocks.iter().for_each(|block| block.lock().process_queues());
    }

    fn with_vsock<T>(&self, change: impl FnOnce(&mut Vsock) -> T) -> T {
        let mut vsock = self.vsock.lock();
        let result = change(&mut vsock.device);
        vsock.process_queues();
        result
    }
}

impl FrozenDevices<'_> {
    /// Saves the devices. Console input cannot raise an interrupt until `rest` has saved what
    /// receives those.
    pub fn save_with<T>(&self, rest: impl FnOnce() -> T) -> (DevicesState, T) {
        let uart = self.devices.uart.lock();
        let block = |mmio: &MutexGuard<Mmio<Block>>| BlockState {
            shape: mmio.device.disk.shape(),
            transport: mmio.save(),
        };
        let state = DevicesState {
            uart: uart.save(),
            rng: RngState(self.rng.save()),
            vsock: self.vsock.device.save(self.vsock.save()),
            net: NetState(self.net.save()),
            blocks: self.blocks.iter().map(block).collect(),
            mailbox: self.devices.mailbox.as_ref().map(|_| MailboxState),
            balloon: self
                .balloon
                .as_ref()
                .map(|it| BalloonState { settings: it.device.settings, transport: it.save() }),
            limits: self.devices.limits(),
        };
        (state, rest())
    }
}

/// An edge-triggered interrupt. It is raised by an ioctl, not an irqfd, so once `pulse` returns
/// it is part of the state that a snapshot saves.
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
