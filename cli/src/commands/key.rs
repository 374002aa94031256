//! `mvm key`: generates an encryption key, or moves a store's snapshots and images to another key.

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use mvm_api::{ChangeKey, Rekeyed};
use mvm_client::Client;
use mvm_store::KeySource;
use serde_json::json;

use super::exit_status;
use crate::output::{self, Output};
use crate::store_choice::to_api_key;

pub fn generate(out: Output, file: &Path) -> Result<()> {
    let (id, file) = (mvm_store::generate_key(file)?, file.display().to_string());
    let text =
        format!("Wrote the key {id} to {file}. Keep a copy: nothing else opens what it encrypts.");
    out.show(&json!({"id": id, "file": file}), |_| text.clone())
}

pub async fn change(client: &Client, out: Output, to_key: KeySource) -> Result<ExitCode> {
    let done = client.change_key(&ChangeKey { to_key: to_api_key(&to_key) }).await?;
    done.failures.iter().for_each(output::print_error);
    let found_nothing =
        done.snapshots + done.images + done.volumes + done.vms + done.already + done.failures.len()
            == 0;
    if found_nothing {
        output::print_error(&"the old key opens nothing in this store");
    }
    let shown = out.show(&done, |Rekeyed { snapshots, images, volumes, vms, already, others, .. }| {
        let more = if volumes + vms > 0 { format!(", volumes: {volumes}, VMs: {vms}") } else { String::new() };
        format!("Moved to the new key: snapshots: {snapshots}, images: {images}{more}; had it already: {already}; under other keys or none: {others}")
    });
    exit_status(shown, done.failures.is_empty() && !found_nothing)
}
