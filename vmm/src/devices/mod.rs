//! The devices that this process emulates.
//!
//! A device is built from its saved state and from host resources, for a boot as for a restore,
//! so none is ever half restored. Saved state names no host resource.

mod bus;
mod console;
mod power;
mod uart;

use std::sync::Arc;

use acpi_tables::AmlSink;
use parking_lot::Mutex;

use self::bus::Bus;
pub(crate) use self::console::Console;
pub(crate) use self::power::{PowerEvent, SOFT_OFF};
use self::power::{ResetPort, SleepPort};
pub use self::uart::MAX_CONSOLE_INPUT;
use self::uart::{Uart, UartState};
use crate::error::{Context, Result};
use crate::layout;
use crate::state::Parts;
use crate::vm::Vm;

pub(crate) struct Devices {
    pub ports: Bus,
    pub mmio: Bus,
    uart: Arc<Mutex<Uart>>,
}

/// The default is the state at power-on.
#[derive(Default)]
pub(crate) struct DevicesState {
    uart: UartState,
}

impl DevicesState {
    pub fn push_to(&self, parts: &mut Parts) {
        parts.push(&self.uart);
    }

    pub fn take_from(parts: &mut Parts) -> Result<Self> {
        Ok(Self { uart: parts.take()? })
    }
}

impl Devices {
    /// Raises the interrupts that were pending, so the interrupt controllers must be ready.
    pub fn new(vm: &Arc<Vm>, state: DevicesState, console: Console) -> Result<Self> {
        let irq = IrqLine { vm: vm.clone(), number: layout::UART_IRQ };
        let uart = Arc::new(Mutex::new(Uart::new(state.uart, irq, console)?));
        let mut ports = Bus::default();
        ports.insert(layout::UART_PORT.into(), Uart::PORTS.into(), uart.clone());
        ports.insert(layout::I8042_COMMAND_PORT.into(), 1, Arc::new(Mutex::new(ResetPort)));
        ports.insert(layout::SLEEP_PORT.into(), 1, Arc::new(Mutex::new(SleepPort)));
        Ok(Self { ports, mmio: Bus::default(), uart })
    }

    /// Writes the devices' entries in the ACPI namespace.
    pub fn describe(sink: &mut dyn AmlSink) {
        Uart::describe(sink);
    }

    /// Says whether there was room.
    pub fn console_input(&self, bytes: &[u8]) -> bool {
        self.uart.lock().input(bytes)
    }

    /// Saves the devices, and keeps them from raising an interrupt until `rest` has saved what
    /// receives those. The vCPUs must be stopped.
    pub fn save_with<T>(&self, rest: impl FnOnce() -> T) -> (DevicesState, T) {
        let uart = self.uart.lock();
        (DevicesState { uart: uart.save() }, rest())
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
