//! `mvm e2b`: runs the gateway for E2B's SDKs in the foreground.

use std::path::Path;

use anyhow::Result;
use mvm_api::{ErrorCode, Name};
use mvm_builder::Builder;
use mvm_client::Client;
use mvm_daemon::Home;
use mvm_e2b::{Options, TemplateSource};

use super::{image, millis, termination_signal};
use crate::args::E2b;

pub async fn run(builder: Builder, home: &Home, args: E2b) -> Result<()> {
    args.logging.start();
    mvm_wire::raise_descriptor_limit()?;
    // A mistake must show before an image is pulled.
    mvm_e2b::check_access(args.listen, args.tls_cert.is_some(), args.token_file.clone())?;
    let mut templates = Vec::new();
    for (name, source) in args.templates {
        templates.push((name, find_source(&builder.client, &source).await?));
    }
    let options = Options {
        listen: args.listen,
        tls: args.tls_cert.zip(args.tls_key),
        token_file: args.token_file,
        public_domain: args.public_domain,
        templates,
        pool: args.pool,
        memory_bytes: args.memory,
        cpus: args.cpus,
        max_sandboxes: args.max_sandboxes,
        allow: args.allow.iter().map(ToString::to_string).collect(),
        registries: args.registries,
        ready_timeout_ms: args.ready_timeout.map(millis),
        folder: home.e2b(),
        record_key: home.e2b_key(),
        envd: std::env::current_exe()?.with_file_name("mvm-envd"),
        builder,
    };
    Ok(mvm_e2b::serve(options, termination_signal()?).await?)
}

/// A snapshot wins over an image, since `mvm build` gives both one name.
async fn find_source(client: &Client, text: &Path) -> Result<TemplateSource> {
    if let Some(name) = text.to_str().and_then(|text| text.parse::<Name>().ok()) {
        match client.get_snapshot(&name).await {
            Err(error) if error.code() == Some(ErrorCode::NotFound) => {}
            found => return Ok(TemplateSource::Snapshot(found?.info.name)),
        }
    }
    image::resolve(client, text).await.map(TemplateSource::Image)
}
