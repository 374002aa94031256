//! A sandbox, in the three forms that E2B's API has for it.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use mvm_client::api::precise_timestamp;
use serde_json::{Value, json};

use super::Addresses;
use crate::sandboxes::{Record, State};

/// The version of E2B's own server that `mvm-envd` stands in for. The SDKs choose their calls by it.
const ENVD_VERSION: &str = "0.6.4";

/// Cuts a time to milliseconds, which is all that JavaScript keeps and can send back in a filter.
pub(super) fn to_millis(time: SystemTime) -> SystemTime {
    let since = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    UNIX_EPOCH + Duration::new(since.as_secs(), since.subsec_millis() * 1_000_000)
}

pub(super) fn state(record: &Record) -> &'static str {
    if matches!(record.state, State::Paused(_)) { "paused" } else { "running" }
}

fn identity(record: &Record) -> Value {
    let mut view = json!({"sandboxID": record.id, "templateID": record.template_id, "clientID": "mvm", "envdVersion": ENVD_VERSION});
    record.template_name.iter().for_each(|name| view["alias"] = name.clone().into());
    view
}

fn merge(mut view: Value, more: Value) -> Value {
    if let (Some(fields), Value::Object(more)) = (view.as_object_mut(), more) {
        fields.extend(more);
    }
    view
}

/// What a client needs in order to reach the sandbox. It has tokens even if it was asked for without.
pub(super) fn access(record: &Record, addresses: &Addresses) -> Value {
    let Record { access_token, traffic_token, .. } = record;
    let more = json!({"envdAccessToken": access_token, "trafficAccessToken": traffic_token, "domain": addresses.domain});
    merge(identity(record), more)
}

pub(super) fn summary(record: &Record) -> Value {
    let mounts = record.volumes.iter().map(|mount| json!({"name": mount.name, "path": mount.path}));
    let more = json!({
        "startedAt": precise_timestamp(to_millis(record.started)),
        "endAt": precise_timestamp(to_millis(record.ends)),
        "cpuCount": record.size.cpus,
        "memoryMB": record.size.memory_bytes >> 20,
        "diskSizeMB": record.disk_bytes >> 20,
        "metadata": record.metadata,
        "state": state(record),
        // A paused sandbox is kept until it is killed.
        "pausedRetentionSeconds": null,
        "expiresAt": null,
        "volumeMounts": Value::from_iter(mounts),
    });
    merge(identity(record), more)
}

pub(super) fn details(record: &Record, addresses: &Addresses) -> Value {
    let on_timeout = if record.pause_on_timeout.is_some() { "pause" } else { "kill" };
    let more = json!({
        "envdAccessToken": record.access_token,
        "domain": addresses.domain,
        "allowInternetAccess": record.egress.allow_internet_access,
        "network": record.egress.describe(&record.ingress, addresses.is_public),
        "lifecycle": {"autoResume": record.auto_resume, "onTimeout": on_timeout},
    });
    merge(summary(record), more)
}
