//! The host's end of a network device: a tap, or a socket to passt. No call here blocks.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};

use mvm_wire::Fd;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use serde::{Deserialize, Serialize};

use super::egress::{Egress, Verdict};

/// The largest IP packet, with an Ethernet header and a VLAN tag.
pub(super) const MAX_FRAME: usize = 65535 + 18;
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
}

impl AsFd for Uplink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        let (Self::Tap(fd) | Self::Stream { socket: fd, .. }) = self;
        fd.as_fd()
    }
}

/// An open [`Uplink`].
pub(super) struct Link {
    file: File,
    buffer: Box<[u8]>,
    /// The buffers and the filter of a stream socket, or `None` for a tap.
    stream: Option<Stream>,
}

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
        let (fd, stream) = match uplink {
            Uplink::Tap(fd) => (fd, None),
            Uplink::Stream { socket, egress } => {
                let (unsent, received, refusals) = Default::default();
                (socket, Some(Stream { egress, unsent, received, refusals }))
            }
        };
        Ok(Self { file: fd.into_owned()?, buffer: vec![0; MAX_FRAME].into(), stream })
    }

    /// The filter on what the guest sends. A tap has none.
    pub fn egress(&mut self) -> Option<&mut Egress> {
        self.stream.as_mut().map(|stream| &mut stream.egress)
    }

    /// Writes out the frames that `send` has buffered, and returns whether none is left. If the
    /// other end has closed, they are dropped.
    pub fn flush(&mut self) -> bool {
        let Some(Stream { unsent, .. }) = &mut self.stream else { return true };
        while !unsent.is_empty() {
            match self.file.write(unsent) {
                Ok(len) => drop(unsent.drain(..len)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return false,
                Err(_) => unsent.clear(),
            }
        }
        true
    }

    /// Filters a frame, and sends or buffers it. Call `flush` afterwards.
    pub fn send(&mut self, frame: &[u8]) {
        let Some(stream) = &mut self.stream else {
            // A tap that is down or full loses frames, as a cable may.
            return drop(self.file.write(frame));
        };
        match stream.egress.classify(frame) {
            Verdict::Pass => {
                stream.unsent.extend(&frame.len().to_be_bytes()[4..]);
                stream.unsent.extend(frame);
            }
            Verdict::Refuse(answer) if stream.refusals.len() < MAX_REFUSALS => {
                stream.refusals.push_back(answer);
            }
            _ => {}
        }
    }

    /// The next frame for the guest, if one has arrived.
    pub fn receive(&mut self) -> Option<Vec<u8>> {
        loop {
            if let Some(frame) = self.stream.as_mut().and_then(Stream::next_frame) {
                return Some(frame);
            }
            let len = self.file.read(&mut self.buffer).ok().filter(|&len| len > 0)?;
            match &mut self.stream {
                Some(stream) => stream.received.extend(&self.buffer[..len]),
                None => return Some(self.buffer[..len].to_vec()),
            }
        }
    }
}

impl Stream {
    fn next_frame(&mut self) -> Option<Vec<u8>> {
        if let Some(refusal) = self.refusals.pop_front() {
            return Some(refusal);
        }
        let (len, rest) = self.received.make_contiguous().split_first_chunk()?;
        // A length above `MAX_FRAME` means that the stream is out of step, which cannot be
        // repaired.
        let frame = rest.get(..MAX_FRAME.min(u32::from_be_bytes(*len) as usize))?.to_vec();
        self.received.drain(..4 + frame.len());
        Some(frame)
    }
}
