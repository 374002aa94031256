use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::error::{Context, Result};

/// Where the guest's serial output goes: a file, so that no reader can hold the guest up or miss
/// a byte, and a bell for those who follow it.
#[derive(Clone)]
pub(crate) struct Console {
    log: Arc<File>,
    bell: Arc<EventFd>,
}

impl Console {
    pub fn new(log: File) -> Result<Self> {
        let bell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        Ok(Self { log: Arc::new(log), bell: Arc::new(bell.context("create an eventfd")?) })
    }

    pub fn bell(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}

impl Write for Console {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = (&*self.log).write(bytes)?;
        self.bell.write(1)?;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
