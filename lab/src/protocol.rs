//! What passes over the lab's first virtio port. Both ends are the same build.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::{self, ErrorKind, Read, Write};

use mvm_wire::{Error, frame};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

const VERSION: u32 = 1;

/// The host's answer to `Output::Ready`.
#[derive(Serialize, Deserialize)]
pub(crate) struct Job {
    pub command: Vec<OsString>,
    pub environment: Vec<(OsString, OsString)>,
    pub folder: OsString,
    /// The rows and columns of the terminal to run it on, if any.
    pub terminal: Option<(u16, u16)>,
    pub forwards: BTreeSet<u16>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Input {
    Data(ByteBuf),
    End,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Output {
    Ready,
    Stdout(ByteBuf),
    Stderr(ByteBuf),
    /// QEMU exits with 0 even after a panic, so only this says that the command ran to its end.
    Exit(u8),
}

pub(crate) fn send(port: &Mutex<impl Write>, message: &impl Serialize) -> Result<(), Error> {
    let bytes = frame::encode(VERSION, message)?;
    Ok(port.lock().write_all(&bytes)?)
}

pub(crate) fn receive<T: DeserializeOwned>(port: impl Read) -> Result<T, Error> {
    frame::read(VERSION, port)
}

/// Sends all that `source` gives, until it ends or the port fails.
pub(crate) fn forward<M: Serialize>(
    mut source: impl Read,
    port: &Mutex<impl Write>,
    wrap: impl Fn(ByteBuf) -> M,
) {
    let mut buffer = [0; 16 << 10];
    loop {
        match source.read(&mut buffer).map_err(|error: io::Error| error.kind()) {
            Ok(len @ 1..) if send(port, &wrap(buffer[..len].to_vec().into())).is_ok() => {}
            Err(ErrorKind::Interrupted) => {}
            _ => return,
        }
    }
}
