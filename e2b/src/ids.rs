//! Ids, tokens and names.

use mvm_client::api::Name;
use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;

use crate::error::{Error, Result};

const MAX_NAME: usize = 128;

/// Stands for an API key in the records. It is the key's hash.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Owner(pub String);

/// A secret that a client must present.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Token(pub String);

impl Token {
    pub fn new() -> Result<Self> {
        random_hex::<32>().map(Self)
    }

    pub fn is(&self, given: impl AsRef<[u8]>) -> bool {
        self.0.as_bytes().ct_eq(given.as_ref()).into()
    }
}

fn random_hex<const BYTES: usize>() -> Result<String> {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes).map_err(Error::internal)?;
    Ok(hex::encode(bytes))
}

/// A name that nobody can guess. It is a valid part of a host name too.
pub(crate) fn random_name(prefix: &str) -> Result<Name> {
    name(format!("{prefix}{}", random_hex::<12>()?))
}

/// A name that is always the same for these parts.
pub(crate) fn derived_name(prefix: &str, parts: &[&[u8]]) -> Result<Name> {
    let mut digest = Context::new(&SHA256);
    for part in parts {
        digest.update(&part.len().to_le_bytes());
        digest.update(part);
    }
    name(format!("{prefix}{:.24}", hex::encode(digest.finish())))
}

pub(crate) fn name(text: String) -> Result<Name> {
    text.try_into().map_err(Error::internal)
}

/// A random UUID, which is what the SDKs take a build's id for.
pub(crate) fn uuid() -> Result<String> {
    let it = random_hex::<16>()?;
    Ok(format!("{}-{}-4{}-8{}-{}", &it[..8], &it[8..12], &it[13..16], &it[17..20], &it[20..]))
}

/// Refuses a user's name for a template, a tag or a volume that has other characters than a name of mvm's.
pub(crate) fn check_name(what: &str, text: &str) -> Result<()> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    match (1..=MAX_NAME).contains(&text.len()) && text.bytes().all(is_allowed) {
        true => Ok(()),
        false => Err(Error::invalid(format!(
            "{what} has 1 to {MAX_NAME} letters, digits, '.', '_' or '-'"
        ))),
    }
}
