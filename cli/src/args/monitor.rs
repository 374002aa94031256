//! The flags of `mvm ps`, `logs`, `stats` and `events`.

use std::time::SystemTime;

use clap::Args;
use mvm_api::{Name, TimeRange};

use super::OrNone;
use super::time::parse_time;

#[derive(Args)]
pub struct Ps {
    /// Only the VMs with this label, name, state, health, image or snapshot; may be repeated
    #[arg(short, long = "filter", value_name = "KEY=VALUE")]
    pub filters: Vec<String>,
    /// Print only the names
    #[arg(short, long)]
    pub quiet: bool,
    /// VMs that have ended are always listed, so this is only for habit's sake
    #[arg(short, long, hide = true)]
    all: bool,
}

#[derive(Args)]
pub struct Logs {
    /// Keep printing until the VM ends
    #[arg(short, long)]
    pub follow: bool,
    /// Begin with so many of the last lines [default: all]
    #[arg(short = 'n', long, value_name = "N|all", value_parser = parse_tail, allow_negative_numbers = true)]
    pub tail: Option<OrNone<u64>>,
    #[command(flatten)]
    pub times: Times,
    /// Put the time before each line
    #[arg(short, long)]
    pub timestamps: bool,
    pub vm: Name,
}

#[derive(Args)]
pub struct Stats {
    /// Print one reading, and exit
    #[arg(long)]
    pub no_stream: bool,
    /// The VMs to measure [default: all that have a process]
    #[arg(value_name = "VM")]
    pub vms: Vec<Name>,
}

#[derive(Args)]
pub struct Events {
    #[command(flatten)]
    pub times: Times,
    /// Only those with this type, event, vm, volume, label, image or snapshot; may be repeated
    #[arg(short, long = "filter", value_name = "KEY=VALUE")]
    pub filters: Vec<String>,
}

#[derive(Args)]
#[group(skip)]
pub struct Times {
    /// Begin at this time: 2026-01-31T12:00:00Z, a date, Unix seconds, or an age such as 10m
    #[arg(long, value_name = "WHEN", value_parser = parse_time)]
    since: Option<SystemTime>,
    /// End at this time
    #[arg(long, value_name = "WHEN", value_parser = parse_time)]
    until: Option<SystemTime>,
}

impl From<Times> for TimeRange {
    fn from(Times { since, until }: Times) -> Self {
        Self { since, until }
    }
}

/// As with Docker, a negative number means all lines.
fn parse_tail(text: &str) -> Result<OrNone<u64>, &'static str> {
    match text.trim().parse::<i64>() {
        Ok(count) => Ok(OrNone(count.try_into().ok())),
        Err(_) if text.trim().eq_ignore_ascii_case("all") => Ok(OrNone(None)),
        Err(_) => Err("give a number of lines, or all"),
    }
}
