//! `mvm build`: makes an image from a Dockerfile, and with a ready check a snapshot of it.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, thread};

use anyhow::{Context as _, Result, ensure};
use mvm_api::{
    CreateSnapshot, GuestRequest, ImageImported, Instance, KeySource, Labels, Name, Net, Process,
};
use mvm_api::{RecordSnapshot, RunVm, SnapshotId, TagImage, TagSnapshot};
use mvm_builder::{Builder, Context, Dockerfile};
use mvm_client::Client;
use serde::Serialize;

use super::{image, millis, success, termination_signal};
use crate::args::{Build, BuildSnapshot};
use crate::output::{self, Output};

const MAX_DEFAULT_CPUS: u32 = 8;

#[derive(Serialize)]
struct Built {
    #[serde(flatten)]
    image: ImageImported,
    snapshot_id: Option<SnapshotId>,
}

pub fn builder(client: &Client, key: Option<KeySource>) -> Result<Builder> {
    let image = mvm_linux::data_folder().context("set HOME or XDG_DATA_HOME")?.join("builder");
    Ok(Builder { client: client.clone(), key, image })
}

pub async fn run(builder: &Builder, out: Output, args: Build) -> Result<ExitCode> {
    // The build's VMs have this name, and so do a snapshot and its image until both are complete.
    // It is random because whatever has it is removed, and the store may be other hosts' too.
    let draft: Name = format!("{:.40}-build-{:016x}", args.tag, fastrand::u64(..)).parse()?;
    let outcome = tokio::select! {
        built = build(builder, args, &draft) => built.map(Ok),
        status = termination_signal()? => Ok(Err(status)),
    };
    // Each fails if the build has not come that far, or has removed it.
    let client = &builder.client;
    let _ = client.stop_vm(&draft).await;
    let _ = tokio::join!(client.remove_snapshot(&draft, false), client.remove_image(&draft, false));
    let describe = |Built { image, snapshot_id }: &Built| {
        let snapshot = snapshot_id.map(|id| format!(", and its snapshot ({id:.12})"));
        format!(
            "Built the image {} ({:.12}){}",
            image.info.name,
            image.info.id,
            snapshot.unwrap_or_default()
        )
    };
    outcome?.map_or_else(Ok, |built| out.show(&built, describe).map(success))
}

async fn build(builder: &Builder, args: Build, draft: &Name) -> Result<Built> {
    let client = &builder.client;
    let has_snapshot = args.snapshot.ready_port.is_some() || args.snapshot.ready_cmd.is_some();
    ensure!(args.context.is_dir(), "{} is no folder", args.context.display());
    let file = args.file.unwrap_or_else(|| args.context.join("Dockerfile"));
    let text =
        mvm_files::read_text(&file).with_context(|| format!("cannot read {}", file.display()))?;
    let dockerfile = Dockerfile::parse(&text, build_arguments(&args.arguments), args.target)?;
    let mut bases = Vec::new();
    for reference in dockerfile.bases() {
        bases.push(image::resolve_base(client, reference, args.pull).await?);
    }
    let allow = args.outbound.allow();
    let instance = Instance {
        net: args.outbound.net.or(allow.is_empty().then_some(Net::Out)),
        allow,
        ready_timeout_ms: args.ready_timeout.map(millis),
        ..Instance::default()
    };
    let cores = thread::available_parallelism()?.get().try_into()?;
    let request = mvm_builder::Build {
        name: if has_snapshot { draft } else { &args.tag }.clone(),
        previous: has_snapshot.then(|| args.tag.clone()),
        dockerfile,
        bases,
        context: Context::of_folder(args.context.clone(), &ignore_file(&file, &args.context))?,
        secrets: args.secrets.into_iter().collect(),
        cache: builder.host_cache(),
        reuses_steps: !args.no_cache,
        memory_bytes: args.build_memory,
        cpus: args.build_cpus.unwrap_or(MAX_DEFAULT_CPUS.min(cores)),
        instance: Instance { name: Some(draft.clone()), ..instance.clone() },
    };
    let log = |line: &str| drop(writeln!(io::stderr(), "{line}"));
    let mut image = builder.build(request, log).await.map_err(|error| match error {
        mvm_builder::Error::Step { .. } => anyhow::anyhow!("{}: {error}", file.display()),
        other => other.into(),
    })?;
    if !has_snapshot {
        if client.get_snapshot(&args.tag).await.is_ok() {
            output::print_error(&format_args!(
                "the snapshot {} is unchanged, since no ready check was given",
                args.tag
            ));
        }
        return Ok(Built { image, snapshot_id: None });
    }
    take_snapshot(client, draft, instance, args.snapshot).await?;
    image.info = client.tag_image(draft, &TagImage { name: args.tag.clone(), force: true }).await?;
    let tag = TagSnapshot { name: args.tag, labels: Labels::default(), force: true };
    Ok(Built { image, snapshot_id: Some(client.tag_snapshot(draft, &tag).await?.id) })
}

/// As with Docker, a name alone whose variable is not set leaves the `ARG` its default.
fn build_arguments(flags: &[String]) -> BTreeMap<String, String> {
    let parse = |flag: &String| match flag.split_once('=') {
        Some((name, value)) => Some((name.to_owned(), value.to_owned())),
        None => Some((flag.clone(), env::var(flag).ok()?)),
    };
    flags.iter().filter_map(parse).collect()
}

/// A Dockerfile's own file of patterns takes the place of the context's.
fn ignore_file(dockerfile: &Path, context: &Path) -> PathBuf {
    let own = dockerfile.with_added_extension("dockerignore");
    if own.exists() { own } else { context.join(".dockerignore") }
}

/// Boots the image `draft`, and saves it as the snapshot `draft` with a working set.
async fn take_snapshot(
    client: &Client,
    draft: &Name,
    instance: Instance,
    flags: BuildSnapshot,
) -> Result<()> {
    let BuildSnapshot { start_cmd, ready_port, ready_cmd, warm, memory, cpus } = flags;
    let shell = |script: &String| vec!["/bin/sh".to_owned(), "-c".to_owned(), script.clone()];
    let is_warm_given = warm.is_some();
    let request = match ready_port {
        Some(port) => GuestRequest::Http { port, path: warm.unwrap_or("/".to_owned()) },
        None => GuestRequest::Command(ready_cmd.iter().flat_map(shell).collect()),
    };
    let run = RunVm {
        instance: Instance { name: Some(draft.clone()), ..instance.clone() },
        image: Some(draft.clone()),
        memory_bytes: memory,
        cpus,
        entrypoint: start_cmd.as_ref().map(|_| Vec::new()),
        process: Process {
            command: start_cmd.iter().flat_map(shell).collect(),
            ..Process::default()
        },
        ready_port,
        ready_cmd,
        ..RunVm::default()
    };
    let vm = client.run_vm(&run).await?.name;
    let labels = Labels::default();
    client
        .create_snapshot(&CreateSnapshot {
            vm,
            name: draft.clone(),
            stop: true,
            force: true,
            labels,
        })
        .await?;
    let timeout_ms = instance.ready_timeout_ms;
    match client.record_snapshot(draft, &RecordSnapshot { instance, request, timeout_ms }).await {
        // The port may speak no HTTP, or have nothing at `/`.
        Err(error) if ready_port.is_some() && !is_warm_given => {
            output::print_error(&format_args!(
                "the snapshot has no working set ({error}); give --warm, or run `mvm snapshot record`"
            ));
            Ok(())
        }
        recorded => Ok(recorded.map(drop)?),
    }
}
