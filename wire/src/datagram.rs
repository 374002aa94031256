//! How the datagrams of a published UDP port travel on one byte stream, between a VMM and its
//! guest's agent.
//!
//! Each datagram follows a header: a little-endian `u32` flow number and a little-endian `u16`
//! length. A flow stands for one client's address, and a reply carries the flow of its request.
//! The layout cannot change, because snapshots contain old agents.

use std::io::{self, Read};

/// The length of an encoded [`Header`].
pub const HEADER_LEN: usize = 6;
/// The most bytes that one datagram can have.
pub const MAX_LEN: usize = u16::MAX as usize;

/// What precedes each datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub flow: u32,
    pub len: u16,
}

impl Header {
    pub fn encode(self) -> [u8; HEADER_LEN] {
        let ([a, b, c, d], [e, f]) = (self.flow.to_le_bytes(), self.len.to_le_bytes());
        [a, b, c, d, e, f]
    }

    pub fn decode([a, b, c, d, e, f]: [u8; HEADER_LEN]) -> Self {
        Self { flow: u32::from_le_bytes([a, b, c, d]), len: u16::from_le_bytes([e, f]) }
    }
}

/// Puts a header before `datagram`. Returns `None` if it is longer than [`MAX_LEN`].
pub fn encode(flow: u32, datagram: &[u8]) -> Option<Vec<u8>> {
    let header = Header { flow, len: datagram.len().try_into().ok()? };
    Some([&header.encode(), datagram].concat())
}

/// Reads one datagram, and returns it with its flow.
pub fn read(mut stream: impl Read) -> io::Result<(u32, Vec<u8>)> {
    let mut header = [0; HEADER_LEN];
    stream.read_exact(&mut header)?;
    let Header { flow, len } = Header::decode(header);
    let mut datagram = vec![0; len.into()];
    stream.read_exact(&mut datagram).map(|()| (flow, datagram))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn datagrams_keep_their_flows_and_bounds() {
        let bytes = [encode(258, b"abc").unwrap(), encode(7, b"").unwrap()].concat();
        assert_eq!(bytes, b"\x02\x01\0\0\x03\0abc\x07\0\0\0\0\0");
        let mut stream = &bytes[..];
        assert_eq!(read(&mut stream).unwrap(), (258, b"abc".to_vec()));
        assert_eq!(read(&mut stream).unwrap(), (7, Vec::new()));
        assert!(read(&bytes[..8]).is_err() && encode(0, &vec![0; MAX_LEN + 1]).is_none());
    }
}
