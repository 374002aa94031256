use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use super::*;
use crate::chunk::{Chunk, Coding};
use crate::error::Flaw;
use crate::id::PackId;
use crate::pack::{self, Location, PackBuilder};

const ID: PackId = PackId([1; 16]);

/// Both codecs, at every size from empty to full.
fn contents() -> impl Strategy<Value = Vec<Vec<u8>>> {
    let repeated = (any::<u8>(), 0..=Chunk::MAX_PLAIN).prop_map(|(byte, len)| vec![byte; len]);
    let pages = vec(1..100u32, 1..=16).prop_map(|seeds| seeds.into_iter().flat_map(page).collect());
    vec(prop_oneof![vec(any::<u8>(), 0..300), repeated, pages], 0..12)
}

fn build(contents: &[Vec<u8>]) -> (Bytes, Vec<(ChunkId, Location)>) {
    let mut builder = PackBuilder::new(ID, Vec::new());
    let chunks = contents.iter().map(|plain| Coding::PLAIN.encode(plain).1);
    let placed = chunks.map(|chunk| (chunk.id(), builder.push(&chunk))).collect();
    (builder.finish().1.into(), placed)
}

/// A pack of `data`, with an index of these ids and lengths, and the right trailer for that index.
fn with_index(data: &[u8], entries: &[([u8; 32], u32)]) -> Bytes {
    let mut bytes = data.to_vec();
    for (id, len) in entries {
        bytes.extend_from_slice(id);
        bytes.extend(len.to_le_bytes());
    }
    let hash = blake3::hash(&bytes[data.len()..]);
    bytes.extend(u32::try_from(entries.len()).unwrap().to_le_bytes());
    bytes.extend_from_slice(hash.as_bytes());
    bytes.extend_from_slice(b"mvmpack1");
    bytes.into()
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn chunks_come_back_by_their_range_and_by_the_index(contents in contents()) {
        let (bytes, placed) = build(&contents);
        let indexed = pack::parse(ID, &bytes).unwrap();
        assert_eq!(indexed.len(), contents.len());
        for ((plain, (id, location)), indexed) in contents.iter().zip(placed).zip(indexed) {
            let stored = crate::read::slice(&bytes, &location.range()).unwrap();
            assert_eq!(id.0, *blake3::hash(&stored).as_bytes());
            assert_eq!(Chunk::verify(id, stored).unwrap().decode(None).unwrap(), plain[..]);
            assert_eq!((indexed.0, indexed.1.id()), (location, id));
        }
    }

    #[test]
    fn any_flipped_bit_is_found(contents in contents(), bit in any::<Index>(), in_index in any::<bool>()) {
        let mut bytes = build(&contents).0.to_vec();
        let span = if in_index { 44 + 36 * contents.len() } else { bytes.len() };
        let (bit, len) = (bit.index(span * 8), bytes.len());
        bytes[len - 1 - bit / 8] ^= 1 << (bit % 8);
        assert!(pack::parse(ID, &bytes.into()).is_err());
    }

    #[test]
    fn a_pack_that_lost_either_end_is_found(contents in contents(), cut in any::<Index>()) {
        let bytes = build(&contents).0;
        let cut = cut.index(bytes.len());
        assert!(pack::parse(ID, &bytes.slice(..cut)).is_err());
        assert!(pack::parse(ID, &bytes.slice(cut + 1..)).is_err());
    }

    /// The trailer's count and hash are right, so the noise gets as far as the index's parser.
    #[test]
    fn noise_with_the_right_ending_is_refused(
        data in vec(any::<u8>(), 1..200),
        entries in vec((any::<[u8; 32]>(), prop_oneof![0..100u32, any::<u32>()]), 1..6),
    ) {
        let total: u64 = entries.iter().map(|&(_, len)| u64::from(len)).sum();
        if total != data.len() as u64 {
            let flaw = pack::parse(ID, &with_index(&data, &entries)).unwrap_err();
            assert_eq!(flaw, Flaw::new("its index does not fit its data"));
        }

        // With lengths that add up, the index is parsed, and only the chunks' hashes are wrong.
        let (mut entries, mut left) = (entries, u32::try_from(data.len()).unwrap());
        for (_, len) in &mut entries {
            *len = left.min(*len);
            left -= *len;
        }
        entries[0].1 += left;
        let bytes = with_index(&data, &entries);
        let index = pack::index(ID, 0, &bytes).unwrap();
        assert_eq!(index.iter().map(|(at, id)| (id.0, at.len)).collect::<Vec<_>>(), entries);
        let wrong_hash = Chunk::verify(index[0].1, Bytes::new()).unwrap_err();
        assert_eq!(pack::parse(ID, &bytes).unwrap_err(), wrong_hash);
    }
}

#[tokio::test]
async fn packs_close_at_8_mib() {
    let (store, memory) = new_store();
    save(&store, "s", 5000, None, &noise(0..5000)).await.unwrap();
    let size = |key: &String| memory.objects.lock()[key].len() >> 20;
    let mut sizes: Vec<usize> = memory.keys("packs/").iter().map(size).collect();
    sizes.sort_unstable();
    assert_eq!(sizes, [3, 8, 8]);
}
