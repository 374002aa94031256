//! The maps of GNU's sparse files, in all four formats: the old one, and PAX 0.0, 0.1 and 1.0.

use std::io::{self, Read};

use tar::{GnuExtSparseHeader, GnuHeader, GnuSparseHeader};

use super::header::{BLOCK, bad, decimal, number};
use crate::data::Extent;
use crate::error::flaw;

const MAX_EXTENTS: usize = 1 << 20;
const MAP: &str = "sparse map";

/// What a tar says about one sparse file.
#[derive(Default)]
pub(super) struct Sparse {
    /// The file's real name. The name in the header is for readers that know no sparse files.
    pub path: Option<Vec<u8>>,
    /// The file's size including its holes. A file without this is not sparse.
    pub size: Option<u64>,
    /// Whether the map is text in front of the data.
    map_in_data: bool,
    /// The map, as offsets and lengths in turn.
    numbers: Vec<u64>,
}

impl Sparse {
    /// Takes a PAX record whose key had the prefix `GNU.sparse.`.
    pub fn add_record(&mut self, key: &[u8], value: &[u8]) -> io::Result<()> {
        match key {
            b"name" => self.path = Some(value.to_vec()),
            b"size" | b"realsize" => self.size = Some(decimal(value, "size")?),
            b"major" => self.map_in_data = value != b"0",
            b"offset" | b"numbytes" | b"map" if !value.is_empty() => {
                for text in value.split(|&byte| byte == b',') {
                    self.push(decimal(text, MAP)?)?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Reads the old format, whose map starts in the header and goes on in blocks after it.
    pub fn read_old(&mut self, header: &GnuHeader, input: &mut impl Read) -> io::Result<()> {
        self.size = Some(number(&header.realsize, "size")?);
        self.push_old(&header.sparse)?;
        let (mut goes_on, mut block) = (header.is_extended(), GnuExtSparseHeader::new());
        while goes_on {
            input.read_exact(block.as_mut_bytes())?;
            goes_on = block.is_extended();
            if self.push_old(&block.sparse)? == 0 && goes_on {
                return Err(bad(MAP));
            }
        }
        Ok(())
    }

    /// Reads the map that format 1.0 has in front of the data, and returns how long that was.
    pub fn read_front(&mut self, input: &mut impl Read) -> io::Result<u64> {
        if !self.map_in_data {
            return Ok(0);
        }
        let (mut read, mut line, mut left) = (0, Vec::new(), None);
        while left != Some(0) {
            let mut block = [0; 512];
            input.read_exact(&mut block)?;
            read += BLOCK;
            for byte in block {
                match (byte, left) {
                    (_, Some(0)) => break,
                    (b'\n', None) => left = Some(2 * u64::from(decimal::<u32>(&line, MAP)?)),
                    (b'\n', Some(count)) => {
                        self.push(decimal(&line, MAP)?)?;
                        left = Some(count - 1);
                    }
                    _ if line.len() < 20 => line.push(byte),
                    _ => return Err(bad(MAP)),
                }
                if byte == b'\n' {
                    line.clear();
                }
            }
        }
        Ok(read)
    }

    /// The extents of a file whose data is the `stored` bytes at `start`, end to end.
    pub fn extents(&self, start: u64, stored: u64) -> io::Result<Vec<Extent>> {
        let Some(size) = self.size else {
            return Ok(vec![Extent { at: 0, len: stored, from: start }]);
        };
        let (pairs, odd) = self.numbers.as_chunks();
        let (mut extents, mut end, mut used) = (Vec::with_capacity(pairs.len()), 0, 0);
        for &[at, len] in pairs {
            if at < end || at > size || len > size - at || len > stored - used {
                return Err(bad(MAP));
            }
            extents.push(Extent { at, len, from: start + used });
            (end, used) = (at + len, used + len);
        }
        if odd.is_empty() && used == stored { Ok(extents) } else { Err(bad(MAP)) }
    }

    fn push_old(&mut self, extents: &[GnuSparseHeader]) -> io::Result<usize> {
        let before = self.numbers.len();
        for extent in extents.iter().take_while(|extent| extent.offset[0] != 0) {
            self.push(number(&extent.offset, MAP)?)?;
            self.push(number(&extent.numbytes, MAP)?)?;
        }
        Ok(self.numbers.len() - before)
    }

    fn push(&mut self, number: u64) -> io::Result<()> {
        if self.numbers.len() == 2 * MAX_EXTENTS {
            return Err(flaw(format!("the sparse file has more than {MAX_EXTENTS} parts")));
        }
        self.numbers.push(number);
        Ok(())
    }
}
