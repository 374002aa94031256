//! The messages between the lab and its host, on the first virtio serial port. Both ends are the
//! same build of mvm, so the messages can change freely.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::{self, ErrorKind, Read, Write};

use mvm_wire::{Error, frame};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

const VERSION: u32 = 1;

/// The command to run in the lab. The host sends it in response to `Output::Ready`.
#[derive(Serialize, Deserialize)]
pub(crate) struct Job {
    pub command: Vec<OsString>,
    pub environment: Vec<(OsString, OsString)>,
    pub folder: OsString,
    /// The rows and columns of the terminal to run it on, if any.
    pub terminal: Option<(u16, u16)>,
    /// The ports on the lab's loopback that lead to the host.
    pub forwards: BTreeSet<u16>,
    /// The ports on the lab's loopback that the host may connect to.
    pub published: BTreeSet<u16>,
}

/// The command's standard input, from the host to the lab.
#[derive(Serialize, Deserialize)]
pub(crate) enum Input {
    Data(ByteBuf),
    End,
}

/// A message from the lab to the host.
#[derive(Serialize, Deserialize)]
pub(crate) enum Output {
    /// The lab has booted, and waits for its [`Job`].
    Ready,
    Stdout(ByteBuf),
    Stderr(ByteBuf),
    /// The command's status. QEMU exits with 0 even after a kernel panic, so only this message
    /// shows that the command ran to its end.
    Exit(u8),
}

/// Sends one message. The lock keeps messages from different threads apart.
pub(crate) fn send(port: &Mutex<impl Write>, message: &impl Serialize) -> Result<(), Error> {
    let bytes = frame::encode(VERSION, message)?;
    Ok(port.lock().write_all(&bytes)?)
}

pub(crate) fn receive<T: DeserializeOwned>(port: impl Read) -> Result<T, Error> {
    frame::read(VERSION, port)
}

/// Sends everything that it reads from `source` as messages, until `source` ends or the port fails.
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
