//! Checksum and segmentation offloads.
//!
//! A guest negotiates them once, and its clones may be on any kind of link. A tap that takes the
//! virtio header passes the work on to the host's kernel. For every other link it is done here, so
//! the link and the egress filter see the frames that a guest without offloads would have sent.

use etherparse::checksum::Sum16BitWords;
use nix::libc::{TUN_F_CSUM, TUN_F_TSO4, TUN_F_TSO6, c_uint};
use virtio_bindings::virtio_net::*;
use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::segments::{self, MAX_HEADERS, MIN_SEGMENT};

/// The offloads that the device offers.
pub(super) const FEATURES: u64 = 1 << VIRTIO_NET_F_CSUM
    | 1 << VIRTIO_NET_F_HOST_TSO4
    | 1 << VIRTIO_NET_F_HOST_TSO6
    | 1 << VIRTIO_NET_F_GUEST_CSUM
    | 1 << VIRTIO_NET_F_GUEST_TSO4
    | 1 << VIRTIO_NET_F_GUEST_TSO6;

pub(super) const HEADER: usize = size_of::<Header>();

/// The shortest Ethernet, IP and TCP headers, in all.
const MIN_HEADERS: usize = 54;
/// TCP's segment size where the peer has named none.
const DEFAULT_SEGMENT: usize = 536;

/// The flags of a header.
const NEEDS_CHECKSUM: u8 = 1;
const CHECKSUM_IS_VALID: u8 = 2;
/// The kinds of segmentation.
const UNSEGMENTED: u8 = 0;
const TCP_V4: u8 = 1;
const TCP_V6: u8 = 4;

/// `struct virtio_net_hdr_v1`, which precedes each frame.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Header {
    flags: u8,
    segmentation: u8,
    headers_len: U16,
    segment_len: U16,
    /// Where the checksummed bytes start in the frame, and where the checksum lies among them.
    checksum_start: U16,
    checksum_offset: U16,
    /// How many chains a received frame lies in.
    pub chains: U16,
}

/// The offloads that a driver has accepted for one direction.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Offloads {
    checksum: bool,
    tcp_v4: bool,
    tcp_v6: bool,
}

impl Offloads {
    pub fn from_guest(features: u64) -> Self {
        Self::of(features, [VIRTIO_NET_F_CSUM, VIRTIO_NET_F_HOST_TSO4, VIRTIO_NET_F_HOST_TSO6])
    }

    pub fn for_guest(features: u64) -> Self {
        let bits = [VIRTIO_NET_F_GUEST_CSUM, VIRTIO_NET_F_GUEST_TSO4, VIRTIO_NET_F_GUEST_TSO6];
        Self::of(features, bits)
    }

    fn of(features: u64, bits: [u32; 3]) -> Self {
        let [checksum, tcp_v4, tcp_v6] = bits.map(|bit| features & 1 << bit != 0);
        Self { checksum, tcp_v4: checksum && tcp_v4, tcp_v6: checksum && tcp_v6 }
    }

    /// The argument of `TUNSETOFFLOAD`.
    pub fn tap_flags(self) -> c_uint {
        let flag = |is_on, flag| if is_on { flag } else { 0 };
        flag(self.checksum, TUN_F_CSUM)
            | flag(self.tcp_v4, TUN_F_TSO4)
            | flag(self.tcp_v6, TUN_F_TSO6)
    }

    /// The header with which a frame of the guest's goes on, or `None` if the frame is to be
    /// dropped. So the host's kernel is asked for no work but what was negotiated.
    pub fn admit_sent(self, header: Header) -> Option<Header> {
        // Without offloads, a driver may leave anything in the header.
        let header = if self.checksum { header } else { Header::default() };
        let header = Header { flags: header.flags & NEEDS_CHECKSUM, ..header };
        let is_too_fine = header.segmentation != UNSEGMENTED
            && usize::from(header.segment_len.get()) < MIN_SEGMENT;
        (self.covers(header) && !is_too_fine).then_some(header)
    }

    /// The header with which a tap's frame goes to the guest, or `None` if the guest cannot take it.
    pub fn admit_received(self, header: Header) -> Option<Header> {
        let known = if self.checksum { NEEDS_CHECKSUM | CHECKSUM_IS_VALID } else { 0 };
        self.covers(header).then_some(Header { flags: header.flags & known, ..header })
    }

    fn covers(self, header: Header) -> bool {
        let needs_checksum = header.flags & NEEDS_CHECKSUM != 0;
        match header.segmentation {
            UNSEGMENTED => self.checksum || !needs_checksum,
            TCP_V4 => self.tcp_v4,
            TCP_V6 => self.tcp_v6,
            _ => false,
        }
    }
}

impl Header {
    /// About how many frames and bytes on a wire a frame of `len` bytes stands for, which rate
    /// limits count. It does not trust the guest's word on how long the frame's headers are.
    pub fn wire_size(self, len: usize) -> (usize, usize) {
        let segment_len = usize::from(self.segment_len.get());
        if self.segmentation == UNSEGMENTED || segment_len == 0 {
            return (1, len);
        }
        // Longer headers than the shortest must not count as a further segment.
        let payload = len.saturating_sub(MIN_HEADERS + (segment_len / 2).min(MIN_HEADERS));
        let frames = payload.div_ceil(segment_len).max(1);
        // With unusually short segments, long headers would be most of what is sent.
        let repeated = if segment_len < DEFAULT_SEGMENT { MAX_HEADERS } else { MIN_HEADERS };
        (frames, len + (frames - 1) * repeated)
    }

    /// Does the work that an admitted header asks for, and calls `emit` with each finished frame.
    /// A frame that does not fit its header gives none.
    pub fn finish(self, frame: &mut [u8], mut emit: impl FnMut(&[u8])) {
        if self.segmentation != UNSEGMENTED {
            segments::split(frame, self.segment_len.get().into(), emit);
        } else if self.flags & NEEDS_CHECKSUM == 0 || self.fill_checksum(frame).is_some() {
            emit(frame);
        }
    }

    /// The guest has put the sum of the pseudo-header where the checksum belongs.
    fn fill_checksum(self, frame: &mut [u8]) -> Option<()> {
        let covered = frame.get_mut(self.checksum_start.get().into()..)?;
        let sum = Sum16BitWords::new().add_slice(covered).to_ones_complement_with_no_zero();
        *covered.get_mut(self.checksum_offset.get().into()..)?.first_chunk_mut()? =
            sum.to_ne_bytes();
        Some(())
    }
}
