//! The flags of `mvm build`.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use clap::Args;
use mvm_api::Name;
use mvm_wire::units::{parse_duration, parse_memory};

use super::Outbound;

/// Docker's limit.
const MAX_SECRET: u64 = 500 << 10;

#[derive(Args)]
pub struct Build {
    /// The folder with the files that COPY and ADD can use
    pub context: PathBuf,
    /// The name of the image, and of its snapshot; older ones of that name are replaced
    #[arg(short, long, value_name = "NAME")]
    pub tag: Name,
    /// The Dockerfile [default: CONTEXT/Dockerfile]
    #[arg(short, long, value_name = "FILE")]
    pub file: Option<PathBuf>,
    /// Set an ARG, or with NAME alone pass that variable on; may be repeated
    #[arg(long = "build-arg", value_name = "NAME[=VALUE]")]
    pub arguments: Vec<String>,
    /// Build this stage, and not the last
    #[arg(long, value_name = "STAGE")]
    pub target: Option<String>,
    /// Give `RUN --mount=type=secret,id=ID` a file or a variable; may be repeated
    #[arg(long = "secret", value_name = "id=ID[,src=FILE|,env=NAME]", value_parser = read_secret)]
    pub secrets: Vec<(String, Vec<u8>)>,
    /// Run every step again
    #[arg(long)]
    pub no_cache: bool,
    /// Ask the registries for newer base images
    #[arg(long)]
    pub pull: bool,
    /// The RAM of the VM that runs the steps
    #[arg(long, value_name = "SIZE", value_parser = parse_memory, default_value = "2G")]
    pub build_memory: u64,
    /// Its vCPUs [default: this host's, up to 8]
    #[arg(long, value_name = "N")]
    pub build_cpus: Option<u32>,
    /// How long each VM may take to get ready [default: 60s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub ready_timeout: Option<Duration>,
    #[command(
        flatten,
        next_help_heading = "The network, which is --net out unless you say otherwise"
    )]
    pub outbound: Outbound,
    #[command(flatten)]
    pub snapshot: BuildSnapshot,
}

#[derive(Args)]
#[command(next_help_heading = "A snapshot, which is taken if you give a ready check")]
#[group(skip)]
pub struct BuildSnapshot {
    /// Run this in the image's /bin/sh [default: the image's command]
    #[arg(long, value_name = "CMD", requires = "ready")]
    pub start_cmd: Option<String>,
    /// The guest is ready when it accepts TCP connections on this port
    #[arg(long, value_name = "N", group = "ready")]
    pub ready_port: Option<u16>,
    /// The guest is ready when this succeeds in its /bin/sh
    #[arg(long, value_name = "CMD", group = "ready")]
    pub ready_cmd: Option<String>,
    /// With --ready-port, record the working set from a GET of this path [default: /]
    #[arg(long, value_name = "PATH", requires = "ready_port", value_parser = parse_path)]
    pub warm: Option<String>,
    /// The snapshot's RAM [default: 512]
    #[arg(long, value_name = "SIZE", value_parser = parse_memory, requires = "ready")]
    pub memory: Option<u64>,
    /// Its vCPUs [default: 1]
    #[arg(long, value_name = "N", requires = "ready")]
    pub cpus: Option<u32>,
}

fn parse_path(text: &str) -> Result<String, &'static str> {
    text.starts_with('/').then(|| text.to_owned()).ok_or("it must begin with /")
}

/// Parses Docker's form of `--secret`, and reads the secret.
fn read_secret(text: &str) -> Result<(String, Vec<u8>), String> {
    let (mut id, mut file, mut variable) = (None, None, None);
    for part in text.split(',') {
        match part.split_once('=') {
            Some(("id", value)) if !value.is_empty() => id = Some(value),
            Some(("src" | "source", value)) => file = Some(value),
            Some(("env", value)) => variable = Some(value),
            _ => return Err("write it like id=token,src=FILE or id=token,env=NAME".to_owned()),
        }
    }
    let id = id.ok_or("it has no id")?;
    let content = match (file, variable.unwrap_or(id)) {
        (Some(file), _) => {
            read_limited(Path::new(file)).map_err(|cause| format!("cannot read {file}: {cause}"))?
        }
        (None, name) => env::var_os(name).ok_or(format!("{name} is not set"))?.into_encoded_bytes(),
    };
    match content.len() as u64 {
        ..=MAX_SECRET => Ok((id.to_owned(), content)),
        _ => Err(format!("a secret has at most {} KiB", MAX_SECRET >> 10)),
    }
}

fn read_limited(path: &Path) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    std::io::copy(&mut std::io::Read::take(fs::File::open(path)?, MAX_SECRET + 1), &mut bytes)?;
    Ok(bytes)
}
