//! Finds the parts of a sparse file that hold data, with `SEEK_DATA` and `SEEK_HOLE`.
//!
//! These functions move the file's offset.

use std::fs::File;
use std::ops::Range;
use std::{io, iter};

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

/// The offset of the first data at or after `from`, or `None` if only holes follow.
pub fn next_data(file: &File, from: u64) -> io::Result<Option<u64>> {
    match seek(file, SeekFrom::Data(from)) {
        Err(Errno::NXIO) => Ok(None),
        other => Ok(Some(other?)),
    }
}

/// The offset of the first hole at or after `from`. The end of the file counts as a hole. In a
/// memfd, this takes time in proportion to the data that it passes.
pub fn next_hole(file: &File, from: u64) -> io::Result<u64> {
    Ok(seek(file, SeekFrom::Hole(from))?)
}

/// The byte ranges of the file that hold data, in ascending order. An error is the last item.
pub fn data_ranges(file: &File) -> impl Iterator<Item = io::Result<Range<u64>>> {
    let mut position = Some(0);
    iter::from_fn(move || {
        let from = position.take()?;
        let range = next_data(file, from).transpose()?.and_then(|start| {
            let end = next_hole(file, start)?;
            // A file system that ignores these kinds of seek would keep the caller in a loop.
            let is_progress = from <= start && start < end;
            is_progress.then_some(start..end).ok_or(io::ErrorKind::Unsupported.into())
        });
        position = range.as_ref().ok().map(|range| range.end);
        Some(range)
    })
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use rustix::fs::{MemfdFlags, memfd_create};

    use super::*;

    #[test]
    fn only_the_written_parts_of_a_file_are_data() {
        const MIB: u64 = 1 << 20;
        let file = File::from(memfd_create("sparse", MemfdFlags::empty()).unwrap());
        file.set_len(16 * MIB).unwrap();
        assert_eq!(data_ranges(&file).count(), 0);
        // Each write is a whole huge page, so the ranges are the same where shmem uses those.
        [0, 8 * MIB].iter().for_each(|&at| file.write_all_at(&vec![1; 2 << 20], at).unwrap());
        let ranges: Vec<_> = data_ranges(&file).map(Result::unwrap).collect();
        assert_eq!(ranges, [0..2 * MIB, 8 * MIB..10 * MIB]);
    }
}
