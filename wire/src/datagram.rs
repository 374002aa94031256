//! How the datagrams of a published UDP port travel on one byte stream, between a VMM and its
//! guest's agent.
//!
//! Each datagram follows a header: a little-endian `u32` flow number and a little-endian `u16`
//! length. A flow stands for one client's address, and a reply carries the flow of its request.
//! The layout cannot change, because snapshots contain old agents.

use std::io::{self, Read};

/// The most bytes that one datagram can have.
pub const MAX_LEN: usize = u16::MAX as usize;

/// Puts a header before `datagram`. Returns `None` if it is longer than [`MAX_LEN`].
pub fn encode(flow: u32, datagram: &[u8]) -> Option<Vec<u8>> {
    let len = u16::try_from(datagram.len()).ok()?;
    Some([&flow.to_le_bytes()[..], &len.to_le_bytes(), datagram].concat())
}

/// Reads one datagram, and returns it with its flow.
pub fn read(mut stream: impl Read) -> io::Result<(u32, Vec<u8>)> {
    let mut header = [0; 6];
    stream.read_exact(&mut header)?;
    let [flow @ .., low, high] = header;
    let (flow, len) = (u32::from_le_bytes(flow), u16::from_le_bytes([low, high]));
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
