//! Hashes many pages at once.
//!
//! BLAKE3 cuts its input into blocks of 1 KiB, which it calls chunks, and gives each a SIMD lane.
//! One page fills only four of the 8 or 16 lanes, and the three nodes above its chunks fill one. So
//! this module gives each lane a page of its own, which is twice as fast with AVX2.
//!
//! The `blake3` crate exports the function for that, but promises no stability for it. The tests
//! compare the results with those of its public function.

use std::array;

use blake3::IncrementCounter;
use blake3::platform::Platform;

use crate::{ContentHash, PAGE_SIZE};

/// The most lanes that any CPU has.
const LANES: usize = 16;
const CHUNK_LEN: usize = PAGE_SIZE / 4;

// The key words of an unkeyed hash, and the domain flags, from the BLAKE3 specification.
#[rustfmt::skip]
const IV: [u32; 8] = [
    0x6a09_e667, 0xbb67_ae85, 0x3c6e_f372, 0xa54f_f53a,
    0x510e_527f, 0x9b05_688c, 0x1f83_d9ab, 0x5be0_cd19,
];
const CHUNK_START: u8 = 1;
const CHUNK_END: u8 = 2;
const PARENT: u8 = 4;
const ROOT: u8 = 8;

/// The chaining value of one node of the hash tree, for each lane.
type Values = [[u8; 32]; LANES];

impl ContentHash {
    /// The same as `ContentHash::of` for each page.
    pub(crate) fn of_pages(pages: &[&[u8; PAGE_SIZE]]) -> Vec<Self> {
        let (platform, mut hashes) = (Platform::detect(), Vec::with_capacity(pages.len()));
        for group in pages.chunks(LANES) {
            if group.len() < 4 {
                hashes.extend(group.iter().map(|page| Self::of(*page)));
                continue;
            }
            let [a, b, c, d] = array::from_fn(|number| chunk_values(platform, group, number));
            let parent = |left, right, flags| parent_values(platform, left, right, flags);
            let roots = parent(parent(a, b, PARENT), parent(c, d, PARENT), PARENT | ROOT);
            hashes.extend(roots.into_iter().take(group.len()).map(Self));
        }
        hashes
    }
}

/// Hashes the chunk `number` of each page.
fn chunk_values(platform: Platform, pages: &[&[u8; PAGE_SIZE]], number: usize) -> Values {
    let chunks: Vec<&[u8; CHUNK_LEN]> = pages.iter().map(|it| &it.as_chunks().0[number]).collect();
    let (mut values, counter) = (Values::default(), number as u64);
    let out = values.as_flattened_mut();
    platform.hash_many(&chunks, &IV, counter, IncrementCounter::No, 0, CHUNK_START, CHUNK_END, out);
    values
}

/// Hashes each lane's two children into their parent.
fn parent_values(platform: Platform, left: Values, right: Values, flags: u8) -> Values {
    let pairs: [_; LANES] = array::from_fn(|lane| [left[lane], right[lane]]);
    let blocks: Vec<&[u8; 64]> = pairs.as_flattened().as_flattened().as_chunks().0.iter().collect();
    let mut values = Values::default();
    let out = values.as_flattened_mut();
    platform.hash_many(&blocks, &IV, 0, IncrementCounter::No, flags, 0, 0, out);
    values
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_number_of_pages_get_the_hashes_that_they_get_one_by_one() {
        let mut noise = vec![0; 40 * PAGE_SIZE];
        blake3::Hasher::new().finalize_xof().fill(&mut noise);
        let pages: Vec<&[u8; PAGE_SIZE]> = noise.as_chunks().0.iter().collect();
        let expected: Vec<_> = pages.iter().map(|page| ContentHash::of(*page)).collect();
        for count in 0..=pages.len() {
            assert_eq!(ContentHash::of_pages(&pages[..count]), expected[..count]);
        }
    }
}
