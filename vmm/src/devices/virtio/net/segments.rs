//! Cuts a large TCP packet into segments, as a network card with segmentation offload does.

use etherparse::checksum::Sum16BitWords;
use etherparse::{IpNumber, LaxIpPayloadSlice, LaxNetSlice, LaxSlicedPacket};

/// The smallest segments that Linux makes. With `MAX_HEADERS`, this bounds what one frame grows to.
pub(super) const MIN_SEGMENT: usize = 8;
pub(super) const MAX_HEADERS: usize = 256;
const IPV6_HEADER: usize = 40;
const MIN_TCP_HEADER: usize = 20;
const TCP_FIN_AND_PSH: u8 = 0x09;
const TCP_CWR: u8 = 0x80;

/// Calls `emit` with a whole frame for each `segment_len` bytes of the TCP payload in `frame`.
/// Returns `None` for a malformed frame.
pub(super) fn split(frame: &[u8], segment_len: usize, mut emit: impl FnMut(&[u8])) -> Option<()> {
    let (layout, segment_len) = (TcpLayout::of(frame)?, segment_len.max(MIN_SEGMENT));
    let (headers, payload) = frame.split_at_checked(layout.payload)?;
    let (count, mut segment) = (payload.len().div_ceil(segment_len), Vec::new());
    for (index, data) in payload.chunks(segment_len).enumerate() {
        segment.clear();
        segment.extend_from_slice(headers);
        segment.extend_from_slice(data);
        layout.fix_ip(&mut segment, index)?;
        layout.fix_tcp(&mut segment, index * segment_len, index + 1 == count)?;
        emit(&segment);
    }
    Some(())
}

/// Where the IP header, the TCP header and the payload start in a frame.
struct TcpLayout {
    is_v4: bool,
    ip: usize,
    tcp: usize,
    payload: usize,
}

impl TcpLayout {
    /// Returns `None` unless `frame` has whole headers of at most `MAX_HEADERS` bytes.
    fn of(frame: &[u8]) -> Option<Self> {
        let net = LaxSlicedPacket::from_ethernet(frame).ok()?.net?;
        let (is_v4, ip_header) = match &net {
            LaxNetSlice::Ipv4(ip) => (true, ip.header().slice()),
            LaxNetSlice::Ipv6(ip) => (false, ip.header().slice()),
            LaxNetSlice::Arp(_) => return None,
        };
        let is_tcp = |it: &&LaxIpPayloadSlice| it.ip_number == IpNumber::TCP && !it.fragmented;
        let tcp_bytes = net.ip_payload_ref().filter(is_tcp)?.payload;
        let tcp_header_len = usize::from(tcp_bytes.get(12)? >> 4) * 4;
        let offset = |part: &[u8]| part.as_ptr().addr().checked_sub(frame.as_ptr().addr());
        let (ip, tcp) = (offset(ip_header)?, offset(tcp_bytes)?);
        let payload = tcp + tcp_header_len;
        let is_whole = (MIN_TCP_HEADER..=tcp_bytes.len()).contains(&tcp_header_len);
        (is_whole && payload <= MAX_HEADERS).then_some(Self { is_v4, ip, tcp, payload })
    }

    /// Sets the length of segment number `index`, and for IPv4 its id and its header's checksum.
    fn fix_ip(&self, segment: &mut [u8], index: usize) -> Option<()> {
        let packet = segment.get_mut(self.ip..)?;
        if !self.is_v4 {
            let len = u16::try_from(packet.len().checked_sub(IPV6_HEADER)?).ok()?;
            *field(packet, 4)? = len.to_be_bytes();
            return Some(());
        }
        let len = u16::try_from(packet.len()).ok()?;
        *field(packet, 2)? = len.to_be_bytes();
        let id = field(packet, 4)?;
        *id = u16::from_be_bytes(*id).wrapping_add(index.try_into().ok()?).to_be_bytes();
        *field(packet, 10)? = [0; 2];
        let header = packet.get(..usize::from(packet.first()? & 0xf) * 4)?;
        let sum = Sum16BitWords::new().add_slice(header).ones_complement();
        *field(packet, 10)? = sum.to_ne_bytes();
        Some(())
    }

    /// Sets the sequence number, the flags and the checksum of the segment whose data starts at
    /// `offset` of the payload.
    fn fix_tcp(&self, segment: &mut [u8], offset: usize, is_last: bool) -> Option<()> {
        let (before, tcp) = segment.split_at_mut_checked(self.tcp)?;
        let sequence = field(tcp, 4)?;
        *sequence =
            u32::from_be_bytes(*sequence).wrapping_add(offset.try_into().ok()?).to_be_bytes();
        let [flags] = field(tcp, 13)?;
        *flags &=
            !(if is_last { 0 } else { TCP_FIN_AND_PSH } | if offset == 0 { 0 } else { TCP_CWR });
        *field(tcp, 16)? = [0; 2];
        let addresses =
            before.get(self.ip..)?.get(if self.is_v4 { 12..20 } else { 8..IPV6_HEADER })?;
        let pseudo_header = Sum16BitWords::new()
            .add_slice(addresses)
            .add_2bytes([0, IpNumber::TCP.0])
            .add_2bytes(u16::try_from(tcp.len()).ok()?.to_be_bytes());
        let sum = pseudo_header.add_slice(tcp).ones_complement();
        *field(tcp, 16)? = sum.to_ne_bytes();
        Some(())
    }
}

/// The `N` bytes at `offset`, if there are that many.
fn field<const N: usize>(bytes: &mut [u8], offset: usize) -> Option<&mut [u8; N]> {
    bytes.get_mut(offset..)?.first_chunk_mut()
}
