//! The header of a vsock packet.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

pub(super) const GUEST_CID: u64 = 3;
const HOST_CID: u64 = 2;
const STREAM: u16 = 1;

pub(in crate::devices::virtio) const REQUEST: u16 = 1;
pub(in crate::devices::virtio) const RESPONSE: u16 = 2;
pub(in crate::devices::virtio) const RESET: u16 = 3;
pub(in crate::devices::virtio) const SHUTDOWN: u16 = 4;
pub(in crate::devices::virtio) const DATA: u16 = 5;
pub(in crate::devices::virtio) const CREDIT_UPDATE: u16 = 6;
pub(in crate::devices::virtio) const CREDIT_REQUEST: u16 = 7;

/// This and `NO_SEND` are the flags of a shutdown. They say what its sender will no longer do.
pub(super) const NO_RECEIVE: u32 = 1;
pub(super) const NO_SEND: u32 = 2;

/// `struct virtio_vsock_hdr`.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(in crate::devices::virtio) struct Header {
    pub source_cid: U64,
    pub target_cid: U64,
    pub source_port: U32,
    pub target_port: U32,
    pub len: U32,
    pub kind: U16,
    pub operation: U16,
    pub flags: U32,
    /// The size of the sender's receive buffer, and how much it has taken out of that so far.
    pub buffer_size: U32,
    pub consumed: U32,
}

/// A connection's port on the host, and in the guest.
pub(super) type Ports = (u32, u32);

impl Header {
    /// A header for a packet from the host. The device fills in the guest's CID.
    pub(super) fn to_guest((host, guest): Ports, operation: u16) -> Self {
        Self {
            source_cid: HOST_CID.into(),
            source_port: host.into(),
            target_port: guest.into(),
            kind: STREAM.into(),
            operation: operation.into(),
            ..Self::default()
        }
    }

    pub(super) fn is_stream_to_host(&self) -> bool {
        self.kind == STREAM && self.target_cid == HOST_CID
    }
}
