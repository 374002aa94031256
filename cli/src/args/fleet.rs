//! The flags of the two servers that many hosts share: `mvm router` and `mvm cache-server`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use mvm_api::AddressRange;
use mvm_router::RouteSpec;
use mvm_wire::units::{parse_duration, parse_memory};

use super::serve::{Logging, ignore_empty_variable, parse_address};

#[derive(Args)]
#[command(mut_args(ignore_empty_variable))]
pub struct Router {
    /// Where clients connect
    #[arg(long, value_name = "[ADDR:]PORT", value_parser = parse_address)]
    pub listen: SocketAddr,
    /// Send the requests for a name to these hosts; may be repeated
    ///
    /// NAME is app.example.com, *.example.com or *. Each source is HOST:PORT, where a name stands for all
    /// its addresses, or nomad://SERVICE[:PORT].
    #[arg(long = "route", value_name = "NAME=SOURCE,...", required = true)]
    pub routes: Vec<RouteSpec>,
    /// Serve HTTPS and HTTP/2 with this certificate and its chain, in PEM form
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// Its private key, in PEM form
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// Keep the forwarding headers of a load balancer at this address or range; may be repeated
    #[arg(long = "trust-proxy", value_name = "CIDR")]
    pub trusted_proxies: Vec<AddressRange>,
    /// Serve /metrics and /health here
    #[arg(long, value_name = "[ADDR:]PORT", value_parser = parse_address)]
    pub metrics_listen: Option<SocketAddr>,
    /// How long requests may take to finish once it is told to leave
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "30s")]
    pub drain_timeout: Duration,
    #[command(flatten)]
    pub logging: Logging,
}

#[derive(Args)]
#[command(mut_args(ignore_empty_variable))]
pub struct CacheServer {
    /// Where hosts connect
    #[arg(long, value_name = "[ADDR:]PORT", value_parser = parse_address, default_value = "6379")]
    pub listen: SocketAddr,
    /// A folder on flash, whose entries outlast the server
    #[arg(long, value_name = "DIR")]
    pub dir: PathBuf,
    /// How much memory the hot entries may take
    #[arg(long, value_name = "SIZE", value_parser = parse_memory, default_value = "1G")]
    pub memory: u64,
    /// How much the folder may hold [default: ten times the memory]
    #[arg(long, value_name = "SIZE", value_parser = parse_memory)]
    pub disk: Option<u64>,
    /// A file with the password that hosts must give
    #[arg(long, value_name = "FILE")]
    pub password_file: Option<PathBuf>,
    #[command(flatten)]
    pub logging: Logging,
}
