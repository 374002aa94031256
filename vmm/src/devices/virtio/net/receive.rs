//! Puts a link's frames into the guest's receive buffers.

use vm_memory::VolatileSlice;
use zerocopy::IntoBytes;

use super::frame_prefix;
use super::link::{Link, MAX_FRAME};
use super::offload::{HEADER, Header, Offloads};
use crate::devices::clients::ClientCounters;
use crate::devices::virtio::{Chain, ProtocolError, Ring};
use crate::vectored::MAX_SLICES;

/// How many chains one frame may lie in, if the driver merges buffers. Linux's smallest buffers
/// hold an ordinary frame each, so the largest frame needs 43.
const MAX_MERGED_CHAINS: usize = 64;

/// Passes the link's next frame to the guest, and returns its header and its length. Returns `None`
/// if there is no frame, or if it has to wait for more buffers. A frame that can never fit is
/// dropped.
pub(super) fn next_frame(
    link: &mut Link,
    ring: &mut Ring,
    offloads: Offloads,
    may_merge: bool,
    clients: &ClientCounters,
) -> Result<Option<(Header, usize)>, ProtocolError> {
    // The frame's length is not known yet, so this takes room for the largest.
    if link.expects_long_frame()
        && let Room::Enough(chains) = pop_room(ring, MAX_FRAME, may_merge)?
    {
        let room = slices_of(ring, &chains)?;
        let fits_one_call = room.len() < MAX_SLICES;
        if fits_one_call && let Some((header, len)) = link.read_into(&room, offloads) {
            clients.note_frame(&frame_prefix(&room));
            return publish(ring, &chains, header, len).map(|()| Some((header, len)));
        }
        ring.undo_pop(chains.len());
        if fits_one_call {
            return Ok(None);
        }
    }
    let Some((header, frame)) = link.peek(offloads) else { return Ok(None) };
    let len = frame.len();
    if !deliver(ring, header, frame, may_merge)? {
        return Ok(None);
    }
    clients.note_frame(frame);
    link.consume();
    Ok(Some((header, len)))
}

/// Copies a frame into the guest's buffers, or drops it if it can never fit. Returns false if it has to
/// wait for more buffers.
pub(super) fn deliver(
    ring: &mut Ring,
    header: Header,
    frame: &[u8],
    may_merge: bool,
) -> Result<bool, ProtocolError> {
    match pop_room(ring, frame.len(), may_merge)? {
        Room::NotYet => return Ok(false),
        Room::Never => {}
        Room::Enough(chains) => {
            let mut rest = frame;
            for slice in slices_of(ring, &chains)? {
                slice.copy_from(rest);
                rest = rest.get(slice.len()..).unwrap_or_default();
            }
            publish(ring, &chains, header, frame.len())?;
        }
    }
    Ok(true)
}

/// Whether the guest has offered room for a frame.
enum Room {
    Enough(Vec<Chain>),
    NotYet,
    /// As many chains as a frame may lie in are too short.
    Never,
}

/// Pops the chains for a header and `len` bytes, or leaves the ring as it was.
fn pop_room(ring: &mut Ring, len: usize, may_merge: bool) -> Result<Room, ProtocolError> {
    let most_chains = if may_merge { MAX_MERGED_CHAINS } else { 1 };
    let (mut chains, mut room) = (Vec::new(), 0);
    while room < HEADER + len {
        let cannot_fit = chains.len() == most_chains;
        let next = if cannot_fit { None } else { ring.pop()? };
        let Some(chain) = next else {
            ring.undo_pop(chains.len());
            return Ok(if cannot_fit { Room::Never } else { Room::NotYet });
        };
        room += chain.writable.len();
        chains.push(chain);
    }
    Ok(Room::Enough(chains))
}

/// The chains' memory after the header, which the first chain must hold.
fn slices_of<'a>(
    ring: &Ring<'a>,
    chains: &[Chain],
) -> Result<Vec<VolatileSlice<'a>>, ProtocolError> {
    let (mut slices, mut skipped) = (Vec::new(), HEADER);
    for Chain { writable, .. } in chains {
        let len = writable.len().checked_sub(skipped).ok_or(ProtocolError)?;
        slices.extend(writable.slices(ring.memory, std::mem::take(&mut skipped), len)?);
    }
    Ok(slices)
}

/// Writes the header of a frame of `len` bytes, and gives the driver the chains that the frame lies
/// in. The other chains go back into the ring.
fn publish(
    ring: &mut Ring,
    chains: &[Chain],
    mut header: Header,
    len: usize,
) -> Result<(), ProtocolError> {
    let (mut filled, mut rest) = (Vec::new(), HEADER + len);
    for chain in chains {
        if rest > 0 {
            filled.push((chain.head, chain.writable.len().min(rest)));
        }
        rest = rest.saturating_sub(chain.writable.len());
    }
    ring.undo_pop(chains.len() - filled.len());
    header.chains = u16::try_from(filled.len()).map_err(|_| ProtocolError)?.into();
    chains.first().ok_or(ProtocolError)?.writable.write(ring.memory, 0, header.as_bytes())?;
    ring.add_used(&filled)
}
