//! `--config-file`: a JSON object that holds the bodies of the requests before a boot, each under
//! its route's name.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::instance::Instance;
use crate::routes::dispatch;

const MAX_SIZE: u64 = 1 << 20;

/// Applies each section of the file as a `PUT`, and boots the VM.
pub fn boot(instance: &mut Instance, path: &Path) -> Result<()> {
    configure(instance, path).with_context(|| path.display().to_string())?;
    instance.boot()
}

/// Parses a file of at most `limit` bytes.
pub fn read_json<T: DeserializeOwned>(path: &Path, limit: u64) -> Result<T> {
    let mut text = String::new();
    File::open(path)?.take(limit + 1).read_to_string(&mut text)?;
    ensure!(text.len() as u64 <= limit, "it is larger than the limit of {} MiB", limit >> 20);
    Ok(serde_json::from_str(text.trim_start_matches('\u{feff}'))?)
}

fn configure(instance: &mut Instance, path: &Path) -> Result<()> {
    let sections: Map<String, Value> = read_json(path, MAX_SIZE)?;
    let mut sections = Vec::from_iter(sections);
    // `machine-config` goes first, because a balloon is checked against the size of the memory.
    // `mmds-config` goes last, because it names network interfaces.
    sections.sort_by_key(|(name, _)| (name != "machine-config", name == "mmds-config"));
    for (name, section) in sections {
        let mut put = |path: &str, body: &Value| {
            dispatch(instance, "PUT", path, body.to_string().as_bytes())
                .map(drop)
                .context(name.clone())
        };
        match (name.as_str(), &section) {
            ("drives" | "network-interfaces", Value::Array(items)) => {
                for item in items {
                    let field = if name == "drives" { "drive_id" } else { "iface_id" };
                    let id = item[field]
                        .as_str()
                        .with_context(|| format!("each of {name} needs a {field}"))?;
                    put(&format!("/{name}/{id}"), item)?;
                }
            }
            (_, Value::Null) => {}
            ("pmem", Value::Array(items)) if items.is_empty() => {}
            ("mmds-config", body) => put("/mmds/config", body)?,
            ("cpu-config", Value::String(file)) => {
                put("/cpu-config", &read_json(file.as_ref(), MAX_SIZE).context(file.clone())?)?
            }
            ("drives" | "network-interfaces", _) => bail!("{name} must be a list"),
            (
                "boot-source" | "machine-config" | "logger" | "metrics" | "vsock" | "balloon"
                | "entropy" | "cpu-config",
                body,
            ) => put(&format!("/{name}"), body)?,
            _ => bail!("mvm does not support the section {name}"),
        }
    }
    Ok(())
}
