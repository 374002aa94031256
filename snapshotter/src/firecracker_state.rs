//! The one fact that mvm takes from Firecracker's state file: the size of the guest's memory.
//!
//! The file is a magic word, a version and the machine's state. The encoding has changed twice, but
//! in each release since 1.0 the state's first field is `mem_size_mib`.

const MAGIC: u64 = 0x0710_1984_8664_0000;

/// The size of the guest's memory, or `None` for an encoding that is not known.
pub(crate) fn memory_mib(state: &[u8]) -> Option<u64> {
    versionize(state).or_else(|| bincode(state)).or_else(|| bitcode(state))
}

/// Reads the encoding of Firecracker up to 1.6. The magic word holds the format's version, which is
/// 1, and a 16-bit version follows.
fn versionize(mut state: &[u8]) -> Option<u64> {
    take_integer(&mut state, 8).filter(|&magic| magic == MAGIC | 1)?;
    take_integer(&mut state, 2)?;
    take_integer(&mut state, 8)
}

/// Reads the encoding of 1.7 to 1.14. Integers have their full width, and the version is text after
/// its length.
fn bincode(mut state: &[u8]) -> Option<u64> {
    take_integer(&mut state, 8).filter(|&magic| magic == MAGIC)?;
    let version_len = take_integer(&mut state, 8)?;
    take_integer(&mut state.get(usize::try_from(version_len).ok()?..)?, 8)
}

/// Reads the encoding since 1.15. The version's length is one byte, and integers are packed.
fn bitcode(mut state: &[u8]) -> Option<u64> {
    take_packed(&mut state).filter(|&magic| magic == MAGIC)?;
    let version_len = take_integer(&mut state, 1)?;
    take_packed(&mut state.get(usize::try_from(version_len).ok()?..)?)
}

/// Takes a packed integer from the front of `bytes`: a byte that gives the width, and then the
/// integer in that width.
fn take_packed(bytes: &mut &[u8]) -> Option<u64> {
    let width = match take_integer(bytes, 1)? {
        0 => 8,
        2 => 4,
        4 => 2,
        6 => 1,
        _ => return None,
    };
    take_integer(bytes, width)
}

/// Takes a little-endian integer of up to 8 bytes from the front of `bytes`.
fn take_integer(bytes: &mut &[u8], width: usize) -> Option<u64> {
    let digits = bytes.split_off(..width)?;
    Some(digits.iter().rev().fold(0, |value, &digit| value << 8 | u64::from(digit)))
}
