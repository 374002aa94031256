//! The arguments of `mvm kill`, `mvm start` and `mvm restart`.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use mvm_api::Name;
use mvm_wire::units::parse_duration;

#[derive(Args)]
pub struct Kill {
    #[arg(required = true, value_name = "VM")]
    pub vms: Vec<Name>,
    /// A name or a number [default: KILL, or with --graceful the image's stop signal]
    #[arg(short, long, value_name = "SIGNAL")]
    pub signal: Option<String>,
    /// Wait for the command to end after the signal, and kill it only then
    #[arg(short, long)]
    pub graceful: bool,
    /// How long to wait; implies --graceful [default: 10s]
    #[arg(short, long, value_name = "TIME", value_parser = parse_duration)]
    pub timeout: Option<Duration>,
}

#[derive(Args)]
pub struct Start {
    #[arg(required = true, value_name = "VM")]
    pub vms: Vec<Name>,
    /// The kernel to boot [default: the one that it last booted, or the distribution's]
    #[arg(long, value_name = "FILE")]
    pub kernel: Option<PathBuf>,
}

#[derive(Args)]
pub struct Restart {
    #[command(flatten)]
    pub start: Start,
    /// The signal that asks the command to end [default: the image's stop signal]
    #[arg(short, long, value_name = "SIGNAL")]
    pub signal: Option<String>,
    /// How long the command may take to end before it is killed [default: 10s]
    #[arg(short, long, value_name = "TIME", value_parser = parse_duration)]
    pub timeout: Option<Duration>,
}
