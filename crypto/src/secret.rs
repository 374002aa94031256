//! AES-256-GCM, and BLAKE3 to derive its keys.

use std::fmt;

use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use serde::{Deserialize, Serialize};

use crate::random;

/// A 256-bit key.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Secret([u8; 32]);

impl Secret {
    pub const TAG_LEN: usize = 16;

    pub fn random() -> Self {
        Self(random())
    }

    pub fn from_bytes(bytes: [u8; 32]) -> Self {
        Self(bytes)
    }

    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }

    /// Derives a key from `material`, for the one purpose that `context` names.
    pub fn derive(context: &str, material: &[u8]) -> Self {
        Self(blake3::derive_key(context, material))
    }

    /// Convergent encryption: derives a key from `message` and this secret salt, encrypts `message`
    /// in place, and returns the key. No key ever encrypts two different messages, so the nonce can
    /// be fixed.
    pub fn seal_convergently(&self, message: &mut Vec<u8>) -> Self {
        let key = Self(blake3::keyed_hash(&self.0, message).into());
        key.encrypt([0; NONCE_LEN], &[], message);
        key
    }

    /// Decrypts what `seal_convergently` encrypted under this key.
    pub fn open_convergent(&self, sealed: &[u8]) -> Option<Vec<u8>> {
        self.decrypt([0; NONCE_LEN], &[], sealed)
    }

    /// Returns a random nonce followed by the encrypted message, which decrypts only with the same
    /// `context`.
    pub fn seal(&self, context: &[u8], mut message: Vec<u8>) -> Vec<u8> {
        let nonce = random();
        self.encrypt(nonce, context, &mut message);
        [&nonce[..], &message].concat()
    }

    /// Decrypts what `seal` returned, or returns `None` if the key, the context or the bytes are
    /// wrong.
    pub fn open(&self, context: &[u8], sealed: &[u8]) -> Option<Vec<u8>> {
        let (nonce, sealed) = sealed.split_first_chunk()?;
        self.decrypt(*nonce, context, sealed)
    }

    fn encrypt(&self, nonce: [u8; NONCE_LEN], context: &[u8], message: &mut Vec<u8>) {
        let (nonce, context) = (Nonce::assume_unique_for_key(nonce), Aad::from(context));
        let sealed = self.cipher().seal_in_place_append_tag(nonce, context, message);
        sealed.expect("no message comes near the limit of 64 GiB");
    }

    fn decrypt(&self, nonce: [u8; NONCE_LEN], context: &[u8], sealed: &[u8]) -> Option<Vec<u8>> {
        let (nonce, mut bytes) = (Nonce::assume_unique_for_key(nonce), sealed.to_vec());
        let len = self.cipher().open_in_place(nonce, Aad::from(context), &mut bytes).ok()?.len();
        bytes.truncate(len);
        Some(bytes)
    }

    fn cipher(&self) -> LessSafeKey {
        LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &self.0).expect("the key has 256 bits"))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret")
    }
}
