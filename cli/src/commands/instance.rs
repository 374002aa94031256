//! The flags that `run` and `snapshot restore` have in common, as the API takes them.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use mvm_service::types;
use mvm_wire::mailbox::MAX_METADATA;

use super::{from_env, millis};
use crate::args::Instance;

impl Instance {
    pub(super) fn into_request(self) -> Result<types::Instance> {
        let fault_timeout = match self.fault_timeout {
            Some(flag) => Some(flag),
            None => from_env("MVM_FAULT_TIMEOUT", types::parse_duration)?,
        };
        Ok(types::Instance {
            name: self.name,
            ports: self.ports,
            net: self.net,
            allow: self.allow,
            tap: self.tap,
            ip: self.ip,
            gateway: self.gateway,
            dns: self.dns,
            metadata_base64: self.metadata.as_deref().map(read_metadata).transpose()?,
            ttl_ms: self.ttl.map(millis),
            ready_timeout_ms: self.ready_timeout.map(millis),
            hook_timeout_ms: self.hook_timeout.map(millis),
            fault_timeout_ms: fault_timeout.map(millis),
        })
    }
}

/// It stops a byte past the limit, which is enough for the service to refuse it.
fn read_metadata(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let mut read =
        |source: &mut dyn Read| source.take(MAX_METADATA as u64 + 1).read_to_end(&mut bytes);
    let result = if path == "-" {
        read(&mut io::stdin())
    } else {
        File::open(path).and_then(|mut file| read(&mut file))
    };
    result.with_context(|| format!("cannot read the metadata in {}", path.display()))?;
    Ok(BASE64_STANDARD.encode(bytes))
}
