//! The flags of `mvm e2b`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use mvm_egress::Rule;
use mvm_wire::egress::Allow;
use mvm_wire::units::{parse_duration, parse_memory};

use super::serve::{Logging, ignore_empty_variable, parse_address};

#[derive(Args)]
#[command(mut_args(ignore_empty_variable))]
pub struct E2b {
    /// Where the SDKs connect; an address beyond loopback needs TLS
    #[arg(long, value_name = "[ADDR:]PORT", value_parser = parse_address)]
    pub listen: SocketAddr,
    /// A file with one API key on each line; the SDKs want `e2b_` followed by hex digits
    #[arg(long, value_name = "FILE")]
    pub token_file: PathBuf,
    /// A template for all keys; may be repeated, and the SDKs' default is `base`
    #[arg(long = "template", value_name = "NAME=SNAPSHOT_OR_IMAGE", value_parser = parse_template)]
    pub templates: Vec<(String, PathBuf)>,
    /// How many VMs of each such template to keep ready
    #[arg(long, value_name = "N", default_value_t = 2)]
    pub pool: u32,
    /// The RAM of those that are images
    #[arg(long, value_name = "SIZE", value_parser = parse_memory, default_value = "1G")]
    pub memory: u64,
    /// Their vCPUs
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub cpus: u32,
    /// How many sandboxes a key may have, running or paused
    #[arg(long, value_name = "N", default_value_t = 1000)]
    pub max_sandboxes: usize,
    /// Let builds, and sandboxes that deny nothing, reach this private range; may be repeated
    #[arg(long, value_name = "CIDR[:PORT]")]
    pub allow: Vec<Allow>,
    /// Let builds pull from this registry, besides the well-known public ones; may be repeated
    #[arg(long = "registry", value_name = "HOST[:PORT]")]
    pub registries: Vec<String>,
    /// Open sandboxes' ports to anyone at PORT-ID.DOMAIN, which needs wildcard DNS
    #[arg(long, value_name = "DOMAIN[:PORT]", value_parser = parse_domain)]
    pub public_domain: Option<String>,
    /// Serve HTTPS and HTTP/2 with this certificate and its chain, in PEM form
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// Its private key, in PEM form
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// How long a VM may take to get ready [default: 60s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub ready_timeout: Option<Duration>,
    #[command(flatten)]
    pub logging: Logging,
}

fn parse_template(text: &str) -> Result<(String, PathBuf), &'static str> {
    let parts =
        text.split_once('=').filter(|(name, source)| !name.is_empty() && !source.is_empty());
    parts
        .map(|(name, source)| (name.to_owned(), source.into()))
        .ok_or("write it like base=python:3.12")
}

fn parse_domain(text: &str) -> Result<String, &'static str> {
    let is_domain = matches!(text.parse(), Ok(Rule::Domain(..))) && !text.starts_with('*');
    is_domain.then(|| text.to_ascii_lowercase()).ok_or("write it like sandboxes.example.com")
}
