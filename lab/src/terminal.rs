//! The size and the raw mode of the caller's terminal.

use std::io::{self, IsTerminal};

use nix::sys::termios::{self, SetArg, Termios};

/// The terminal's rows and columns, if both standard input and standard output are terminals.
pub fn size() -> Option<(u16, u16)> {
    let size = rustix::termios::tcgetwinsize(io::stdout()).ok()?;
    io::stdin().is_terminal().then_some((size.ws_row, size.ws_col))
}

/// Keeps the terminal in raw mode, so that every key, including Ctrl-C, is read as input. Dropping
/// it restores the earlier mode.
pub struct RawMode(Termios);

impl RawMode {
    pub fn enter() -> nix::Result<Self> {
        let before = termios::tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        termios::cfmakeraw(&mut raw);
        // A bare line feed must still return the carriage.
        raw.output_flags = before.output_flags;
        termios::tcsetattr(io::stdin(), SetArg::TCSANOW, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // It fails only if the terminal has gone.
        let _ = termios::tcsetattr(io::stdin(), SetArg::TCSADRAIN, &self.0);
    }
}
