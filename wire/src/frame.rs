//! The encoding of one message on a byte stream: the protocol version and the body's length, each a
//! little-endian `u32`, followed by the body in MessagePack.
//!
//! Fields are sent by name, so a protocol can gain optional fields and new requests without a new
//! version. That lets a new daemon control the VMMs that an older daemon started.

use std::io::{self, ErrorKind, Read};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Refusal;

/// The limit on a body's length, which is checked before memory is allocated.
const MAX_LEN: u32 = 32 << 20;
const MAX_DEPTH: usize = 32;

/// Why a message could not be exchanged with another process, or why that process refused it.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the process has ended")]
    Closed,
    #[error("the process did not answer in time")]
    TimedOut,
    #[error("the process speaks protocol version {theirs}, and this one {ours}")]
    Version { theirs: u32, ours: u32 },
    #[error("malformed message: {0}")]
    Malformed(String),
    #[error(transparent)]
    Refused(Refusal),
    #[error("{0}")]
    Io(io::Error),
}

impl Error {
    /// Whether this process ran out of descriptors or memory. The other process may then be
    /// healthy.
    pub fn is_shortage(&self) -> bool {
        use nix::libc::{EMFILE, ENFILE, ENOBUFS, ENOMEM};
        let Self::Io(error) = self else { return false };
        matches!(error.raw_os_error(), Some(EMFILE | ENFILE | ENOBUFS | ENOMEM))
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        use ErrorKind::*;
        match error.kind() {
            UnexpectedEof | BrokenPipe | ConnectionReset | ConnectionRefused => Self::Closed,
            WouldBlock | TimedOut => Self::TimedOut,
            _ => Self::Io(error),
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}

/// Encodes a message, with its header.
pub fn encode(version: u32, message: &impl Serialize) -> Result<Vec<u8>, Error> {
    let body = rmp_serde::to_vec_named(message).map_err(|e| Error::Malformed(e.to_string()))?;
    let len = check_len(body.len().try_into().unwrap_or(u32::MAX))?;
    Ok([&version.to_le_bytes()[..], &len.to_le_bytes(), &body].concat())
}

/// Reads and decodes one message of protocol version `ours`. It reads no byte past the message.
pub fn read<T: DeserializeOwned>(ours: u32, stream: impl Read) -> Result<T, Error> {
    decode(&read_body(ours, stream)?)
}

pub(crate) fn read_body(ours: u32, mut stream: impl Read) -> Result<Vec<u8>, Error> {
    let mut header = [[0; 4]; 2];
    stream.read_exact(header.as_flattened_mut())?;
    let [theirs, len] = header.map(u32::from_le_bytes);
    if theirs != ours {
        return Err(Error::Version { theirs, ours });
    }
    let mut body = vec![0; check_len(len)? as usize];
    stream.read_exact(&mut body)?;
    Ok(body)
}

pub(crate) fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T, Error> {
    let mut decoder = rmp_serde::Deserializer::from_read_ref(body);
    // Skipping an unknown field recurses, so an untrusted guest could otherwise overflow the stack.
    decoder.set_max_depth(MAX_DEPTH);
    T::deserialize(&mut decoder).map_err(|cause| Error::Malformed(cause.to_string()))
}

fn check_len(len: u32) -> Result<u32, Error> {
    if len > MAX_LEN {
        return Err(Error::Malformed(format!("{len} bytes is past the limit")));
    }
    Ok(len)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_version_is_refused_by_number() {
        let frame = encode(2, &"hello").unwrap();
        assert_eq!(read::<String>(2, &frame[..]).unwrap(), "hello");
        assert!(matches!(
            read::<String>(1, &frame[..]),
            Err(Error::Version { theirs: 2, ours: 1 })
        ));
    }

    #[test]
    fn a_huge_length_is_refused_before_its_body() {
        let header = [1u32.to_le_bytes(), u32::MAX.to_le_bytes()].concat();
        assert!(matches!(read::<String>(1, &header[..]), Err(Error::Malformed(_))));
    }
}
