//! Converts the per-VM flags into the API's `Instance`, and prints the VMs that were started.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use mvm_api::{self as api, Restored};
use mvm_wire::mailbox::MAX_METADATA;
use mvm_wire::units::parse_duration;

use super::{from_env, millis};
use crate::args::Instance;
use crate::output::{self, Output};

impl Instance {
    pub(super) fn into_request(self) -> Result<api::Instance> {
        Ok(api::Instance {
            name: self.name,
            labels: parse_labels(&self.labels)?,
            ports: self.ports,
            net: self.outbound.net,
            allow: self.outbound.allow(),
            deny: self.deny.iter().map(ToString::to_string).collect(),
            secrets: self.secrets.into_iter().flat_map(|it| it.0).collect(),
            metadata_service: self.metadata_service,
            never_save: false,
            tap: self.tap,
            ip: self.ip,
            gateway: self.gateway,
            dns: self.dns,
            metadata_base64: self.guest.metadata.as_deref().map(read_metadata).transpose()?,
            ttl_ms: self.ttl.map(millis),
            ready_timeout_ms: self.guest.ready_timeout.map(millis),
            hook_timeout_ms: self.guest.hook_timeout.map(millis),
            fault_timeout_ms: fault_timeout_ms(self.guest.fault_timeout)?,
            guest_snapshot: self.guest_snapshot,
            guest_forks: self.guest_forks,
            sleep_after_ms: self.guest.sleep_after.map(millis),
            restart: self.restart,
        })
    }
}

/// As with Docker, a label without `=` has an empty value.
fn parse_labels(flags: &[String]) -> Result<api::Labels> {
    let pairs = flags.iter().map(|flag| flag.split_once('=').unwrap_or((flag, "")));
    let labels = api::Labels(pairs.map(|(key, value)| (key.into(), value.into())).collect());
    labels.check_for_vm().map(|()| labels).map_err(anyhow::Error::msg)
}

/// Returns `--fault-timeout`, or else `MVM_FAULT_TIMEOUT`.
pub(super) fn fault_timeout_ms(flag: Option<Duration>) -> Result<Option<u64>> {
    match flag {
        Some(flag) => Ok(Some(millis(flag))),
        None => Ok(from_env("MVM_FAULT_TIMEOUT", parse_duration)?.map(millis)),
    }
}

/// Prints the clones of a restore or a fork. The text form has only their names, so that `vm=$(mvm
/// ...)` works. The JSON form is an array only if `--count` was given.
pub(super) fn show_clones(out: Output, vms: &[Restored], count: Option<u32>) -> Result<()> {
    match vms {
        [vm] if count.is_none() => out.show(vm, |vm| vm.name.to_string()),
        _ => out.show(&vms, |vms| output::table(vms.iter().map(|vm| [vm.name.to_string()]))),
    }
}

/// Reads a `--metadata` file as base64. It stops one byte past the limit, which is enough for the
/// daemon to refuse a file that is too large.
pub(super) fn read_metadata(path: &Path) -> Result<String> {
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
