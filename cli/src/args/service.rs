//! The arguments of `mvm service`, which manages HTTP proxies in front of snapshots.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args, Subcommand};
use mvm_api::{AddressRange, Name};
use mvm_wire::units::parse_duration;

use super::serve::parse_address;
use super::{GuestSettings, OrNone, Outbound, Prefetch, or_none};

#[derive(Subcommand)]
pub enum Service {
    /// Put an HTTP proxy in front of a snapshot, and print its address
    Create(Box<CreateService>),
    /// List the services
    List,
    /// Switch a service to another snapshot or change its limits, with no failed request
    Update(Box<UpdateService>),
    /// Let services finish their requests, and remove them and their VMs
    Rm {
        #[arg(required = true, value_name = "NAME")]
        services: Vec<Name>,
    },
}

#[derive(Args)]
pub struct CreateService {
    pub name: Name,
    /// The service stays on this snapshot, whatever becomes of its name
    #[arg(long, value_name = "NAME")]
    pub snapshot: Name,
    /// Where the guest's HTTP server listens
    #[arg(long, value_name = "N")]
    pub port: u16,
    /// Where to take requests, on loopback unless ADDR is given; port 0 picks a free one
    #[arg(long, value_name = "[ADDR:]PORT", value_parser = parse_address)]
    pub listen: SocketAddr,
    /// Pass on the Forwarded and X-Forwarded-* headers of this load balancer; may be repeated
    #[arg(long = "trust-proxy", value_name = "CIDR")]
    pub trusted_proxies: Vec<AddressRange>,
    /// Have each pooled VM answer a GET of this path before it is paused
    #[arg(long, value_name = "PATH")]
    pub warm: Option<String>,
    #[command(flatten)]
    pub prefetch: Prefetch,
    #[command(flatten)]
    pub scaling: Scaling,
    #[command(flatten, next_help_heading = "Each VM")]
    pub outbound: Outbound,
    #[command(flatten, next_help_heading = "Each VM")]
    pub guest: GuestSettings,
}

#[derive(Args)]
#[command(group(
    ArgGroup::new("change").required(true).multiple(true).args([
        "snapshot", "port", "metadata", "pool", "concurrency", "max_vms", "queue", "idle_timeout",
        "queue_timeout", "response_timeout", "fresh", "requests_per_vm", "max_age",
        "trusted_proxies",
    ])
))]
pub struct UpdateService {
    pub name: Name,
    /// The snapshot to switch to
    #[arg(long, value_name = "NAME")]
    pub snapshot: Option<Name>,
    /// Where its HTTP server listens
    #[arg(long, value_name = "N")]
    pub port: Option<u16>,
    /// Switch to VMs that have this as their metadata; - is standard input
    #[arg(long, value_name = "FILE")]
    pub metadata: Option<PathBuf>,
    /// Replace the load balancers whose Forwarded and X-Forwarded-* headers pass; may be repeated
    #[arg(long = "trust-proxy", value_name = "CIDR|none", value_parser = |text: &str| or_none(text, str::parse::<AddressRange>))]
    pub trusted_proxies: Option<Vec<OrNone<AddressRange>>>,
    #[command(flatten)]
    pub scaling: Scaling,
}

#[derive(Args)]
#[command(next_help_heading = "Scaling")]
pub struct Scaling {
    /// Keep this many VMs restored and paused [default: 0]
    #[arg(long, value_name = "N")]
    pub pool: Option<u32>,
    /// How many requests a VM has at once [default: 1]
    #[arg(long, value_name = "N")]
    pub concurrency: Option<u32>,
    /// How many VMs may run, up to 1000 [default: 100]
    #[arg(long, value_name = "N")]
    pub max_vms: Option<u32>,
    /// How many requests may wait beyond that; the next gets 503 [default: 1000]
    #[arg(long, value_name = "N")]
    pub queue: Option<u32>,
    /// Stop a VM that has had no request for this long [default: 60s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub idle_timeout: Option<Duration>,
    /// Answer 503 if a request has no VM after this long [default: 60s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub queue_timeout: Option<Duration>,
    /// Answer 504 if a response has not begun after this long [default: 5m]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub response_timeout: Option<Duration>,
    /// Give every request a VM of its own
    #[arg(long, conflicts_with = "requests_per_vm")]
    pub fresh: bool,
    /// Stop a VM after this many requests [default: none]
    #[arg(long, value_name = "N|none", value_parser = |text: &str| or_none(text, str::parse::<u64>))]
    pub requests_per_vm: Option<OrNone<u64>>,
    /// Give a VM no request once it is this old [default: none]
    #[arg(long, value_name = "TIME|none", value_parser = |text: &str| or_none(text, parse_duration))]
    pub max_age: Option<OrNone<Duration>>,
}
