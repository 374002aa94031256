//! Erasure coding for the shared cache. A chunk is cut into five stripes, its four quarters and
//! their XOR parity, and any four of them give the chunk back.
//!
//! A stripe consists of its number, the chunk's `u32` length, and its data. It carries its own
//! number, so it stays usable when a change of servers gives its server another rank.

use crate::ChunkId;
use crate::chunk::Chunk;

pub(super) const NEEDED: usize = 4;
pub(super) const TOTAL: usize = NEEDED + 1;
const HEADER_LEN: usize = 1 + 4;
pub(super) const MAX_LEN: usize = HEADER_LEN + Chunk::MAX_STORED.div_ceil(NEEDED);

pub(super) fn split(chunk: &Chunk) -> Vec<Vec<u8>> {
    let (len, mut data) = (chunk.stored().len(), chunk.stored().to_vec());
    let width = len.div_ceil(NEEDED).max(1);
    data.resize(NEEDED * width, 0);
    data.extend(parity(data.chunks(width), width));
    let len = u32::try_from(len).expect("chunks are small").to_le_bytes();
    data.chunks(width).zip(0..).map(|(part, number)| [&[number], &len[..], part].concat()).collect()
}

/// Rebuilds the chunk, if any four of `stripes` are right.
pub(super) fn join(id: ChunkId, stripes: &[Vec<u8>]) -> Option<Chunk> {
    let without = |skipped: usize| {
        let others = stripes.iter().enumerate().filter(|&(position, _)| position != skipped);
        let bytes = assemble(others.map(|(_, stripe)| &stripe[..]).take(NEEDED))?;
        Chunk::verify(id, bytes.into()).ok()
    };
    let spare = stripes.len().checked_sub(NEEDED)?;
    without(NEEDED).or_else(|| (0..spare * NEEDED).find_map(without))
}

/// Joins four stripes into a chunk's bytes, which are not verified yet.
fn assemble<'a>(stripes: impl Iterator<Item = &'a [u8]>) -> Option<Vec<u8>> {
    let (mut parts, mut len) = ([None; TOTAL], 0);
    for stripe in stripes {
        let (&number, rest) = stripe.split_first()?;
        let (claimed, part) = rest.split_first_chunk()?;
        (*parts.get_mut(usize::from(number))?, len) = (Some(part), u32::from_le_bytes(*claimed));
    }
    let width = parts.iter().flatten().next()?.len();
    let lost = parity(parts.into_iter().flatten(), width);
    let quarters: Vec<&[u8]> = parts[..NEEDED].iter().map(|part| part.unwrap_or(&lost)).collect();
    let mut bytes = quarters.concat();
    bytes.truncate(len as usize);
    Some(bytes)
}

fn parity<'a>(parts: impl Iterator<Item = &'a [u8]>, width: usize) -> Vec<u8> {
    let mut sum = vec![0; width];
    parts.for_each(|part| sum.iter_mut().zip(part).for_each(|(sum, byte)| *sum ^= byte));
    sum
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::chunk::Coding;

    #[test]
    fn any_four_good_stripes_give_the_chunk_and_three_do_not() {
        for len in [0, 1, 2, 3, 4, 4096, Chunk::MAX_PLAIN] {
            let mut plain = vec![0; len];
            blake3::Hasher::new().finalize_xof().fill(&mut plain);
            let (_, chunk) = Coding::PLAIN.encode(&plain);
            let joined =
                |stripes: &[Vec<u8>]| join(chunk.id(), stripes).map(|it| it.stored().clone());
            for position in 0..TOTAL {
                let mut stripes = split(&chunk);
                assert!(stripes.len() == TOTAL && stripes[0].len() <= MAX_LEN);
                for at in [0, 1, HEADER_LEN] {
                    stripes[position][at] ^= 1;
                    assert_eq!(joined(&stripes).as_ref(), Some(chunk.stored()));
                }
                stripes.remove(position);
                stripes.reverse();
                assert_eq!(joined(&stripes).as_ref(), Some(chunk.stored()));
                assert_eq!(joined(&stripes[1..]), None);
            }
        }
    }
}
