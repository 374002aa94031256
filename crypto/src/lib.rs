//! Encryption of messages, of a home's records and of temporary files. This crate knows nothing of
//! what they hold.

#![forbid(unsafe_code)]

mod key_stream;
mod record_key;
mod secret;

pub use self::key_stream::KeyStream;
pub use self::record_key::RecordKey;
pub use self::secret::Secret;

fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("getrandom cannot fail on the kernels that mvm supports");
    bytes
}
