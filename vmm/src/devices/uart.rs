//! The serial console: a 16550A, and a queue for the input that its FIFO has no room for.

use std::collections::VecDeque;

use acpi_tables::{Aml, AmlSink, aml};
use serde::{Deserialize, Serialize};
use vm_superio::serial::NoEvents;
use vm_superio::{Serial, SerialState, Trigger};

use super::bus::BusDevice;
use super::{Console, IrqLine, PowerEvent};
use crate::error::{Error, Result};
use crate::layout;
use crate::parts::StatePart;

/// How many bytes may wait for the guest to read them.
pub const MAX_CONSOLE_INPUT: usize = 64 << 10;

/// The serial port.
pub(super) struct Uart {
    serial: Serial<IrqLine, NoEvents, Console>,
    /// Input for which the FIFO has no room yet.
    waiting: VecDeque<u8>,
}

/// The saved registers of the serial port, and its unread input.
#[derive(Serialize, Deserialize)]
pub(super) struct UartState {
    divisor: [u8; 2],
    interrupt_enable: u8,
    interrupt_identification: u8,
    line_control: u8,
    line_status: u8,
    modem_control: u8,
    modem_status: u8,
    scratch: u8,
    fifo: Vec<u8>,
    waiting: VecDeque<u8>,
}

impl StatePart for UartState {
    const KIND: &str = "uart";
    const VERSION: u32 = 1;
}

impl UartState {
    fn new(serial: SerialState, waiting: VecDeque<u8>) -> Self {
        Self {
            divisor: [serial.baud_divisor_low, serial.baud_divisor_high],
            interrupt_enable: serial.interrupt_enable,
            interrupt_identification: serial.interrupt_identification,
            line_control: serial.line_control,
            line_status: serial.line_status,
            modem_control: serial.modem_control,
            modem_status: serial.modem_status,
            scratch: serial.scratch,
            fifo: serial.in_buffer,
            waiting,
        }
    }
}

impl Default for UartState {
    fn default() -> Self {
        Self::new(SerialState::default(), VecDeque::new())
    }
}

impl Uart {
    pub const PORTS: u8 = 8;

    pub fn new(state: UartState, irq: IrqLine, console: Console) -> Result<Self> {
        let registers = SerialState {
            baud_divisor_low: state.divisor[0],
            baud_divisor_high: state.divisor[1],
            interrupt_enable: state.interrupt_enable,
            interrupt_identification: state.interrupt_identification,
            line_control: state.line_control,
            line_status: state.line_status,
            modem_control: state.modem_control,
            modem_status: state.modem_status,
            scratch: state.scratch,
            in_buffer: state.fifo,
        };
        let serial = Serial::from_state(&registers, irq, NoEvents, console)
            .map_err(|cause| Error::BadState(format!("the serial port: {cause}")))?;
        Ok(Self { serial, waiting: state.waiting })
    }

    pub fn save(&self) -> UartState {
        UartState::new(self.serial.state(), self.waiting.clone())
    }

    /// Writes the port's entry in the ACPI namespace.
    pub fn describe(sink: &mut dyn AmlSink) {
        let irq = aml::Interrupt::new(true, true, false, false, layout::UART_IRQ);
        let ports = aml::IO::new(layout::UART_PORT, layout::UART_PORT, 1, Self::PORTS);
        let resources = aml::ResourceTemplate::new(vec![&irq, &ports]);
        let hid = aml::Name::new("_HID".into(), &aml::EISAName::new("PNP0501"));
        let crs = aml::Name::new("_CRS".into(), &resources);
        aml::Device::new("_SB_.COM1".into(), vec![&hid, &crs]).to_aml_bytes(sink);
    }

    /// Queues input for the guest. Returns false, and queues nothing, if it does not all fit.
    pub fn input(&mut self, bytes: &[u8]) -> bool {
        if self.waiting.len() + bytes.len() > MAX_CONSOLE_INPUT {
            return false;
        }
        self.waiting.extend(bytes);
        self.refill();
        true
    }

    /// Moves waiting input into the FIFO, as far as there is room.
    fn refill(&mut self) {
        let room = self.serial.fifo_capacity();
        // It fails if the FIFO is full, and then it has taken nothing.
        let _ = self.serial.enqueue_raw_bytes(self.waiting.as_slices().0);
        self.waiting.drain(..room - self.serial.fifo_capacity());
    }
}

/// An access can have several bytes, because a string instruction moves them all through one
/// register.
impl BusDevice for Uart {
    fn read(&mut self, offset: u64, data: &mut [u8]) {
        for byte in data {
            *byte = self.serial.read(offset.to_le_bytes()[0]);
            self.refill();
        }
    }

    fn write(&mut self, offset: u64, data: &[u8]) -> Option<PowerEvent> {
        for &byte in data {
            // A full disk loses output, as an unplugged cable would. It must not stop the guest.
            let _ = self.serial.write(offset.to_le_bytes()[0], byte);
        }
        self.refill();
        None
    }
}

impl Trigger for IrqLine {
    type E = Error;

    fn trigger(&self) -> Result<()> {
        self.pulse()
    }
}
