//! The command line of `mvm bench devices`. Doc comments here are the text of `--help`.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use mvm_wire::units::{parse_duration, parse_memory};

use crate::args::count;

/// The guest and the host each hold a whole transfer in memory, so that its check is not timed.
const MAX_SIZE: u64 = 1 << 30;

#[derive(Debug, Args)]
pub struct DeviceBench {
    /// Run the same guest under the program `firecracker` in this folder
    #[arg(long, value_name = "DIR")]
    pub(crate) firecracker: Option<PathBuf>,
    /// The guest's kernel [default: the distribution's]
    #[arg(long, value_name = "FILE")]
    pub(crate) kernel: Option<PathBuf>,
    /// How much each transfer moves. Those in blocks of 4 KiB move an eighth of it
    #[arg(long, value_name = "SIZE", default_value = "16", value_parser = parse_transfer_size)]
    pub(crate) size: u64,
    /// How many rounds to keep
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = count())]
    pub(crate) runs: usize,
    /// How long a boot or a transfer may take
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = parse_duration)]
    pub(crate) timeout: Duration,
    /// Write the report as JSON, and its plots as SVG, into this folder
    #[arg(long, value_name = "DIR")]
    pub(crate) output: Option<PathBuf>,
}

fn parse_transfer_size(text: &str) -> Result<u64, String> {
    let size = Some(parse_memory(text)?).filter(|size| (1..=MAX_SIZE).contains(size));
    size.ok_or_else(|| format!("it must be 1 to {} MiB", MAX_SIZE >> 20))
}
