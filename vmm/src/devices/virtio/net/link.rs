//! The host's end of a network device: a tap, or a socket to passt. No call here blocks.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};

use mvm_wire::Fd;
use mvm_wire::egress::{Egress, Verdict};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use serde::{Deserialize, Serialize};
use vm_memory::VolatileSlice;
use zerocopy::IntoBytes;

use super::offload::{HEADER, Header, Offloads};
use super::tap;
use crate::vectored;

/// The largest IP packet, with an Ethernet header and a VLAN tag. IPv6 does not count its header.
pub(super) const MAX_FRAME: usize = 65535 + 40 + 18;
/// A frame that is longer than this is part of a bulk transfer.
const LONG_FRAME: usize = 16 << 10;
/// The largest frame on a stream socket, which carries only IPv4.
const MAX_STREAM_FRAME: usize = 65535 + 18;
/// The most ICMP errors that wait for the guest. Further refused frames get none.
const MAX_REFUSALS: usize = 64;

/// The descriptor to which a network device is connected.
#[derive(Clone, Serialize, Deserialize)]
pub enum Uplink {
    /// A tap device without packet information. Nothing is filtered, so its operator decides what
    /// passes.
    Tap(Fd),
    /// A stream socket on which each frame follows its big-endian `u32` length, as passt has it.
    Stream { socket: Fd, egress: Egress },
    /// Like `Tap`, but each frame follows a virtio header, so the host's kernel does the offloads.
    /// VMMs know it from revision 2 of the protocol.
    OffloadTap(Fd),
}

impl AsFd for Uplink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        let (Self::Tap(fd) | Self::OffloadTap(fd) | Self::Stream { socket: fd, .. }) = self;
        fd.as_fd()
    }
}

/// An open [`Uplink`].
pub(super) struct Link {
    file: File,
    kind: Kind,
    /// What was last read. It holds the frame that waits for the guest.
    buffer: Box<[u8]>,
    /// The header and the length of that frame.
    waiting: Option<(Header, usize)>,
    /// The length of the last frame that was read.
    last_len: usize,
}

enum Kind {
    Tap,
    /// With the offloads that the tap was last told to use towards the guest.
    OffloadTap(Option<Offloads>),
    Stream(Stream),
}

/// The buffers and the filter of a stream socket.
struct Stream {
    egress: Egress,
    unsent: Vec<u8>,
    received: VecDeque<u8>,
    /// ICMP errors for the guest, about frames that `egress` has refused.
    refusals: VecDeque<Vec<u8>>,
}

impl Link {
    pub fn new(uplink: Uplink) -> io::Result<Self> {
        fcntl(&uplink, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        let (fd, kind) = match uplink {
            Uplink::Tap(fd) => (fd, Kind::Tap),
            Uplink::OffloadTap(fd) => (fd, Kind::OffloadTap(None)),
            Uplink::Stream { socket, egress } => {
                let (unsent, received, refusals) = Default::default();
                (socket, Kind::Stream(Stream { egress, unsent, received, refusals }))
            }
        };
        let buffer = vec![0; MAX_FRAME].into();
        Ok(Self { file: fd.into_owned()?, kind, buffer, waiting: None, last_len: 0 })
    }

    /// The filter on what the guest sends. A tap has none.
    pub fn egress(&mut self) -> Option<&mut Egress> {
        let Kind::Stream(stream) = &mut self.kind else { return None };
        Some(&mut stream.egress)
    }

    /// Writes out the frames that `send` has buffered, and returns whether none is left. If the
    /// other end has closed, they are dropped.
    pub fn flush(&mut self) -> bool {
        let Kind::Stream(Stream { unsent, .. }) = &mut self.kind else { return true };
        while !unsent.is_empty() {
            match self.file.write(unsent) {
                Ok(len) => drop(unsent.drain(..len)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return false,
                Err(_) => unsent.clear(),
            }
        }
        true
    }

    /// Filters a frame in guest memory, and sends or buffers it. Call `flush` afterwards. A tap that
    /// is down or full loses frames, as a cable may.
    pub fn send(&mut self, mut header: Header, frame: &[VolatileSlice]) {
        match &mut self.kind {
            Kind::OffloadTap(_) => {
                let packet = [&[header.as_mut_bytes().into()], frame].concat();
                drop(vectored::write_frame(&self.file, &packet));
            }
            Kind::Tap => header.finish(&mut copy_of(frame), |frame| drop(self.file.write(frame))),
            // The filter comes last, because the guest chooses where a checksum is written.
            Kind::Stream(stream) => header.finish(&mut copy_of(frame), |frame| stream.send(frame)),
        }
    }

    /// The next frame for a guest that takes `offloads`, if one has arrived. It stays the next
    /// frame until `consume` is called.
    pub fn peek(&mut self, offloads: Offloads) -> Option<(Header, &[u8])> {
        if self.waiting.is_none() {
            self.waiting = self.read_frame(offloads).inspect(|&(_, len)| self.last_len = len);
        }
        self.waiting.map(|(header, len)| (header, &self.buffer[..len]))
    }

    pub fn consume(&mut self) {
        self.waiting = None;
    }

    /// Whether the next frame is worth a `read_into`, which saves a copy but needs much room.
    pub fn expects_long_frame(&self) -> bool {
        matches!(self.kind, Kind::OffloadTap(_))
            && self.waiting.is_none()
            && self.last_len > LONG_FRAME
    }

    /// Reads the next frame of a tap with offloads into `room`, which must hold `MAX_FRAME` bytes.
    pub fn read_into(
        &mut self,
        room: &[VolatileSlice],
        offloads: Offloads,
    ) -> Option<(Header, usize)> {
        let Kind::OffloadTap(current) = &mut self.kind else { return None };
        read_offloaded(&self.file, current, room, offloads).inspect(|&(_, len)| self.last_len = len)
    }

    fn read_frame(&mut self, offloads: Offloads) -> Option<(Header, usize)> {
        let read = |buffer: &mut [u8]| (&self.file).read(buffer).ok().filter(|&len| len > 0);
        match &mut self.kind {
            Kind::Tap => Some((Header::default(), read(&mut self.buffer)?)),
            Kind::OffloadTap(current) => {
                read_offloaded(&self.file, current, &[(&mut *self.buffer).into()], offloads)
            }
            Kind::Stream(stream) => loop {
                if let Some(len) = stream.next_frame(&mut self.buffer) {
                    return Some((Header::default(), len));
                }
                let len = read(&mut self.buffer)?;
                stream.received.extend(&self.buffer[..len]);
            },
        }
    }
}

/// Reads a tap's next frame into `room`. `current` is what the tap was last told of the offloads.
fn read_offloaded(
    tap: &File,
    current: &mut Option<Offloads>,
    room: &[VolatileSlice],
    offloads: Offloads,
) -> Option<(Header, usize)> {
    loop {
        if current.replace(offloads) != Some(offloads) {
            // If this fails, frames that the guest cannot take are dropped below.
            let _ = tap::set_offloads(tap, offloads);
        }
        let mut header = Header::default();
        let len = vectored::read_frame(tap, &[&[header.as_mut_bytes().into()], room].concat());
        let len = len.ok()?.checked_sub(HEADER)?;
        match offloads.admit_received(header).filter(|_| len <= MAX_FRAME) {
            Some(header) => return Some((header, len)),
            // The frame was queued for an earlier guest. Or the tap's offloads were changed by a VMM
            // that shared it, and failed to replace this one.
            None => *current = None,
        }
    }
}

/// Copies a frame out of guest memory, so that the guest cannot change it once it is checked.
pub(super) fn copy_of(slices: &[VolatileSlice]) -> Vec<u8> {
    let (mut frame, mut done) = (vec![0; vectored::total_len(slices)], 0);
    slices.iter().for_each(|slice| done += slice.copy_to(&mut frame[done..]));
    frame
}

impl Stream {
    fn send(&mut self, frame: &[u8]) {
        match self.egress.classify(frame) {
            Verdict::Pass if frame.len() <= MAX_STREAM_FRAME => {
                self.unsent.extend(&frame.len().to_be_bytes()[4..]);
                self.unsent.extend(frame);
            }
            Verdict::Refuse(answer) if self.refusals.len() < MAX_REFUSALS => {
                self.refusals.push_back(answer);
            }
            _ => {}
        }
    }

    /// Moves the next frame to the start of `room`, which has `MAX_FRAME` bytes, and returns its
    /// length.
    fn next_frame(&mut self, room: &mut [u8]) -> Option<usize> {
        if let Some(refusal) = self.refusals.pop_front() {
            room[..refusal.len()].copy_from_slice(&refusal);
            return Some(refusal.len());
        }
        let (len, rest) = self.received.make_contiguous().split_first_chunk()?;
        // A greater length means that the stream is out of step, which cannot be repaired.
        let len = MAX_STREAM_FRAME.min(u32::from_be_bytes(*len) as usize);
        room[..len].copy_from_slice(rest.get(..len)?);
        self.received.drain(..4 + len);
        Some(len)
    }
}
