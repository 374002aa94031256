//! The cipher of a temporary file, whose key is only ever in memory.

/// The output stream of keyed BLAKE3, with which a file's bytes are XORed. No byte of the file may be
/// written twice, since that would use a part of the stream again.
pub struct KeyStream([u8; 32]);

impl KeyStream {
    pub fn random() -> Self {
        Self(crate::random())
    }

    /// Encrypts or decrypts `bytes` in place. They lie at `offset` in the file.
    pub fn apply(&self, bytes: &mut [u8], offset: u64) {
        let (mut stream, mut pad) = (blake3::Hasher::new_keyed(&self.0).finalize_xof(), [0; 4096]);
        stream.set_position(offset);
        for part in bytes.chunks_mut(pad.len()) {
            stream.fill(&mut pad[..part.len()]);
            part.iter_mut().zip(&pad).for_each(|(byte, pad)| *byte ^= pad);
        }
    }
}
