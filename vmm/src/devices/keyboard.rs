//! An i8042 controller with a keyboard, whose only keys are Ctrl, Alt and Del.
//!
//! Firecracker's API asks a guest to shut down with those keys. Other machines have only the
//! controller's reset line, which saves Linux the time to probe a keyboard.

use std::collections::VecDeque;

use acpi_tables::{Aml, AmlSink, aml};
use serde::{Deserialize, Serialize};

use super::bus::BusDevice;
use super::power::PULSE_RESET;
use super::{IrqLine, PowerEvent};
use crate::error::{Error, Result};
use crate::layout::{I8042_COMMAND_PORT, I8042_DATA_PORT, KEYBOARD_IRQ};
use crate::parts::StatePart;

const COMMAND_OFFSET: u64 = (I8042_COMMAND_PORT - I8042_DATA_PORT) as u64;
const MAX_OUTPUT: usize = 32;
/// The keys go down and come up again, in scan code set 2.
const CTRL_ALT_DEL: [u8; 11] = [0x14, 0x11, 0xe0, 0x71, 0xe0, 0xf0, 0x71, 0xf0, 0x11, 0xf0, 0x14];

/// The bits of the status register, and the bit of the configuration that enables the interrupt.
const HAS_OUTPUT: u8 = 1;
const IS_UNLOCKED: u8 = 1 << 4;
const INTERRUPT_ENABLED: u8 = 1;

/// The controller's commands.
const READ_CONFIG: u8 = 0x20;
const WRITE_CONFIG: u8 = 0x60;
const TEST_MOUSE_PORT: u8 = 0xa9;
const SELF_TEST: u8 = 0xaa;
const TEST_KEYBOARD_PORT: u8 = 0xab;
const WRITE_OUTPUT_PORT: u8 = 0xd1;
const LOOP_MOUSE_PORT: u8 = 0xd3;
const WRITE_TO_MOUSE: u8 = 0xd4;

/// The keyboard's commands that have more of an answer than `ACK`.
const IDENTIFY: u8 = 0xf2;
const RESET: u8 = 0xff;
const ACK: u8 = 0xfa;

pub(super) struct Keyboard {
    pub state: KeyboardState,
    irq: IrqLine,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct KeyboardState {
    config: u8,
    /// The controller's command that waits for its data byte.
    command: Option<u8>,
    /// The bytes that the guest has yet to read.
    output: VecDeque<u8>,
}

impl StatePart for KeyboardState {
    const KIND: &str = "i8042";
    const VERSION: u32 = 1;
}

impl Keyboard {
    /// How many ports it spans, from the data port on.
    pub const PORTS: u64 = COMMAND_OFFSET + 1;

    pub fn new(state: KeyboardState, irq: IrqLine) -> Self {
        Self { state, irq }
    }

    /// Writes the keyboard's entry in the ACPI namespace.
    pub fn describe(sink: &mut dyn AmlSink) {
        let irq = aml::Interrupt::new(true, true, false, false, KEYBOARD_IRQ);
        let [data, command] =
            [I8042_DATA_PORT, I8042_COMMAND_PORT].map(|port| aml::IO::new(port, port, 1, 1));
        let resources = aml::ResourceTemplate::new(vec![&data, &command, &irq]);
        let hid = aml::Name::new("_HID".into(), &aml::EISAName::new("PNP0303"));
        let crs = aml::Name::new("_CRS".into(), &resources);
        aml::Device::new("_SB_.PS2K".into(), vec![&hid, &crs]).to_aml_bytes(sink);
    }

    pub fn press_ctrl_alt_del(&mut self) -> Result<()> {
        let unread = || Error::Limit("the guest has not read the last keys".to_owned());
        self.queue(&CTRL_ALT_DEL).then_some(()).ok_or_else(unread)
    }

    /// Adds bytes to the output. Returns false, and adds none, if they do not all fit.
    fn queue(&mut self, bytes: &[u8]) -> bool {
        let fits = self.state.output.len() + bytes.len() <= MAX_OUTPUT;
        if fits {
            self.state.output.extend(bytes);
            self.interrupt_for_output();
        }
        fits
    }

    fn interrupt_for_output(&self) {
        if self.state.config & INTERRUPT_ENABLED != 0 && !self.state.output.is_empty() {
            // It fails only for a machine without an interrupt controller.
            let _ = self.irq.pulse();
        }
    }
}

impl BusDevice for Keyboard {
    fn read(&mut self, offset: u64, data: &mut [u8]) {
        data.fill(match offset {
            0 => {
                self.state.output.pop_front().inspect(|_| self.interrupt_for_output()).unwrap_or(0)
            }
            COMMAND_OFFSET if self.state.output.is_empty() => IS_UNLOCKED,
            COMMAND_OFFSET => IS_UNLOCKED | HAS_OUTPUT,
            _ => 0xff,
        });
    }

    fn write(&mut self, offset: u64, data: &[u8]) -> Option<PowerEvent> {
        let (0 | COMMAND_OFFSET, &[byte]) = (offset, data) else { return None };
        let answer: &[u8] = match (offset, self.state.command.take(), byte) {
            (COMMAND_OFFSET, _, PULSE_RESET) => return Some(PowerEvent::Reset),
            (COMMAND_OFFSET, _, READ_CONFIG) => &[self.state.config],
            (COMMAND_OFFSET, _, SELF_TEST) => &[0x55],
            (COMMAND_OFFSET, _, TEST_KEYBOARD_PORT) => &[0],
            // The mouse's tests fail at once. Without an answer, Linux would wait half a second for each.
            (COMMAND_OFFSET, _, TEST_MOUSE_PORT) | (0, Some(LOOP_MOUSE_PORT), _) => &[1],
            (
                COMMAND_OFFSET,
                _,
                WRITE_CONFIG | WRITE_OUTPUT_PORT | LOOP_MOUSE_PORT | WRITE_TO_MOUSE,
            ) => {
                self.state.command = Some(byte);
                &[]
            }
            (0, Some(WRITE_CONFIG), _) => {
                self.state.config = byte;
                &[]
            }
            (0, None, IDENTIFY) => &[ACK, 0xab, 0x83],
            (0, None, RESET) => &[ACK, 0xaa],
            (0, None, _) => &[ACK],
            _ => &[],
        };
        self.queue(answer);
        None
    }
}
