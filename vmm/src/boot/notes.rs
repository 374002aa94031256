//! What an ELF kernel's notes say about booting it.

use std::fs::File;
use std::os::unix::fs::FileExt;

use linux_loader::elf::{Elf64_Phdr, PT_NOTE};

const XEN_ELFNOTE_PHYS32_ENTRY: u32 = 18;
/// How much of a note segment is read. A kernel's notes take a few hundred bytes.
const MAX_SEGMENT: u64 = 64 << 10;

/// The facts from a kernel's notes that decide its boot protocol.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Notes {
    pub pvh_entry: Option<u32>,
    /// Whether there is a note named `Linux`, as Linux has had since 4.19.
    pub is_linux: bool,
}

impl Notes {
    pub fn read(file: &File, segments: &[Elf64_Phdr]) -> Self {
        let mut notes = Self::default();
        for segment in segments.iter().filter(|segment| segment.p_type == PT_NOTE) {
            let mut bytes = vec![0; segment.p_filesz.min(MAX_SEGMENT) as usize];
            if file.read_exact_at(&mut bytes, segment.p_offset).is_ok() {
                notes.parse(&bytes);
            }
        }
        notes
    }

    /// Reads the notes in one segment, up to the first that is cut off.
    fn parse(&mut self, mut bytes: &[u8]) -> Option<()> {
        loop {
            let [name_len, value_len, kind] = [(); 3].map(|()| word(field(&mut bytes, 4)?));
            match (field(&mut bytes, name_len?)?, kind?, field(&mut bytes, value_len?)?) {
                // The value may have 64 bits, of which the upper half is zero.
                (b"Xen\0", XEN_ELFNOTE_PHYS32_ENTRY, value) => self.pvh_entry = word(value),
                (b"Linux\0", ..) => self.is_linux = true,
                _ => {}
            }
        }
    }
}

/// Takes `len` bytes off the front, and the padding after them.
fn field<'a>(bytes: &mut &'a [u8], len: u32) -> Option<&'a [u8]> {
    let field = bytes.get(..len as usize)?;
    *bytes = bytes.get(field.len().next_multiple_of(4)..).unwrap_or_default();
    Some(field)
}

fn word(bytes: &[u8]) -> Option<u32> {
    bytes.first_chunk().copied().map(u32::from_le_bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_note_of_xens_gives_the_entry() {
        let bytes = [
            &b"\x06\0\0\0\x04\0\0\0\x12\0\0\0Linux\0\0\0\x01\0\0\0"[..],
            b"\x04\0\0\0\x08\0\0\0\x12\0\0\0Xen\0\0\0\x20\0\0\0\0\0",
        ]
        .concat();
        for len in 0..=bytes.len() {
            let mut notes = Notes::default();
            notes.parse(&bytes[..len]);
            let pvh_entry = (len == bytes.len()).then_some(0x20_0000);
            assert_eq!(notes, Notes { pvh_entry, is_linux: len >= 24 });
        }
    }
}
