use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use mvm_service::types::ChangeKey;
use mvm_store::{KeySource, Rekeyed};
use serde_json::json;

use super::verdict;
use crate::client::Client;
use crate::output::{self, Output};

pub fn generate(out: Output, file: &Path) -> Result<()> {
    let (id, file) = (mvm_store::generate_key(file)?, file.display().to_string());
    let text =
        format!("Wrote the key {id} to {file}. Keep a copy: nothing else opens what it encrypts.");
    out.show(&json!({"id": id, "file": file}), |_| text.clone())
}

pub async fn change(client: &Client, out: Output, to_key: KeySource) -> Result<ExitCode> {
    let done: Rekeyed = client.post("/store/change-key", &ChangeKey { to_key }).await?;
    done.failures.iter().for_each(output::complain);
    let is_idle = done.snapshots + done.images + done.already + done.failures.len() == 0;
    if is_idle {
        output::complain(&"the old key opens nothing in this store");
    }
    let shown = out.show(&done, |Rekeyed { snapshots, images, already, others, .. }| {
        format!("Moved to the new key: snapshots: {snapshots}, images: {images}; had it already: {already}; under other keys or none: {others}")
    });
    verdict(shown, done.failures.is_empty() && !is_idle)
}
