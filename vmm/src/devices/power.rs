//! The two I/O ports through which a guest resets or powers off its machine. They have no state.

use super::bus::BusDevice;

/// The ACPI sleep type of S5, as the guest finds it in `_S5_`.
pub(crate) const SOFT_OFF: u8 = 5;

/// The i8042's command that resets the machine.
pub(super) const PULSE_RESET: u8 = 0xfe;

/// How a guest has ended its machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PowerEvent {
    Reset,
    Off,
    /// The agent reports the status of the guest's command.
    Exit(u8),
}

/// The command port of an i8042 keyboard controller, of which only the reset line is wired up.
pub(super) struct ResetPort;

impl BusDevice for ResetPort {
    /// The status: nothing to read, and ready for a command.
    fn read(&mut self, _: u64, data: &mut [u8]) {
        data.fill(0);
    }

    fn write(&mut self, _: u64, data: &[u8]) -> Option<PowerEvent> {
        (data == [PULSE_RESET]).then_some(PowerEvent::Reset)
    }
}

/// The sleep control and status registers of hardware-reduced ACPI.
pub(super) struct SleepPort;

impl BusDevice for SleepPort {
    fn read(&mut self, _: u64, data: &mut [u8]) {
        data.fill(0);
    }

    fn write(&mut self, _: u64, data: &[u8]) -> Option<PowerEvent> {
        const SLEEP_ENABLE: u8 = 1 << 5;
        (data == [SLEEP_ENABLE | SOFT_OFF << 2]).then_some(PowerEvent::Off)
    }
}
