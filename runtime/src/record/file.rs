//! The bytes of a VM's `record.json`. A record that holds a secret is stored encrypted.

use std::io;
use std::time::Duration;

use mvm_api::Name;
use mvm_crypto::RecordKey;
use mvm_store::StoreConfig;
use serde::{Deserialize, Serialize};

use super::Record;

const VERSION: u32 = 2;
/// What 0.1.0 wrote into a record when the user had set no fault timeout.
const V1_FAULT_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Format {
    /// Versioned by 0.1.0. Its secrets are not encrypted, and its fault timeout may be a default.
    V1,
    Current,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Body<'a> {
    Plain(&'a Record),
    /// `pid` and `pool` are repeated for an operator who looks for a process.
    Encrypted {
        pid: u32,
        pool: Option<&'a Name>,
        sealed: String,
    },
}

#[derive(Serialize)]
struct Versioned<'a> {
    version: u32,
    #[serde(flatten)]
    body: Body<'a>,
}

/// The fields that say how the rest is to be read.
#[derive(Deserialize)]
struct Header {
    version: Option<u32>,
    sealed: Option<String>,
}

pub(crate) fn encode(record: &Record, key: &RecordKey) -> io::Result<Vec<u8>> {
    let body = if has_secrets(record) {
        let sealed = key.encrypt(serde_json::to_vec(record)?)?;
        Body::Encrypted { pid: record.pid, pool: record.standby_group.as_ref(), sealed }
    } else {
        Body::Plain(record)
    };
    Ok(serde_json::to_vec(&Versioned { version: VERSION, body })?)
}

pub(crate) fn decode(bytes: &[u8], key: &RecordKey) -> io::Result<(Record, Format)> {
    let Header { version, sealed } = serde_json::from_slice(bytes)?;
    let record = match sealed {
        Some(sealed) => serde_json::from_slice(&key.decrypt(&sealed)?)?,
        None => serde_json::from_slice(bytes)?,
    };
    Ok((record, if version.is_some() { Format::Current } else { Format::V1 }))
}

/// Drops the default fault timeout of 0.1.0 from a version 1 record, and keeps one that the
/// user set. The record shows a flag or a variable. It does not show whether 60 s came from
/// `config.toml`, so that is kept only if the file, whose value is `configured`, says so still.
pub(crate) fn upgrade(record: &mut Record, configured: Option<Duration>) {
    let default = Some(V1_FAULT_TIMEOUT);
    let is_users = record.instance.fault_timeout_ms.is_some() || configured == default;
    if record.fault_timeout == default && !is_users {
        record.fault_timeout = None;
    }
}

fn has_secrets(record: &Record) -> bool {
    let has_variables = |store: &StoreConfig| store.aws.iter().next().is_some();
    let mut stores = record.source.store.iter().chain(record.source.sleep_store.as_deref());
    !record.instance.secrets.is_empty()
        || record.source.layout.is_encrypted()
        || stores.any(has_variables)
}
