//! The command line of `mvm bench all`. Doc comments on flags are the `--help` text.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};
use mvm_wire::units::{parse_duration, parse_memory};

use crate::args::{count, parse_s3, parse_vm_size};

#[derive(Debug, Args)]
pub struct AllBench {
    /// Compare with the `firecracker` in this folder
    #[arg(long, value_name = "DIR")]
    pub(super) firecracker: Option<PathBuf>,
    /// A store for the rows about S3, like s3://bucket/prefix. It needs an http:// AWS_ENDPOINT_URL
    #[arg(long, value_name = "URL", value_parser = parse_s3)]
    pub(super) s3: Option<String>,
    /// The `mvm` executable of an older build, to compare refaults with
    #[arg(long, value_name = "FILE")]
    pub(super) older: Option<PathBuf>,
    /// Run only these groups of rows [default: all]
    #[arg(long, value_name = "GROUP,...", value_delimiter = ',')]
    pub(super) groups: Vec<Group>,
    /// How many rounds to keep [default: 3 to 41, by benchmark]
    #[arg(long, value_name = "N", value_parser = count())]
    pub(super) runs: Option<usize>,
    /// How long a guest may take to start or to reply [default: 60s, or 4m in the lab]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub(super) timeout: Option<Duration>,
    /// Write the table and each benchmark's report as JSON, and their plots as SVG, into this folder
    #[arg(long, value_name = "DIR")]
    pub(crate) output: Option<PathBuf>,
    /// The Linux kernel for the groups `apps` and `devices`
    #[arg(long, value_name = "FILE")]
    pub(super) kernel: Option<PathBuf>,
    #[command(flatten)]
    pub(super) workload: Workload,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Workload (the targets are set for the defaults)")]
pub(super) struct Workload {
    /// The witness's memory
    #[arg(long, value_name = "SIZE", default_value = "512", value_parser = parse_memory)]
    pub memory: u64,
    /// How much of it the witness fills
    #[arg(long, value_name = "SIZE", default_value = "256", value_parser = parse_memory)]
    pub heap: u64,
    /// How much of that a request touches
    #[arg(long, value_name = "SIZE", default_value = "32", value_parser = parse_memory)]
    pub hot: u64,
    /// The memory sizes for the first pause of a large VM
    #[arg(long, value_name = "SIZE,...", value_delimiter = ',', value_parser = parse_vm_size)]
    #[arg(default_value = "4G,16G,64G")]
    pub sizes: Vec<u64>,
    /// How many restores a burst has
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = count())]
    pub burst: usize,
    /// How many clones the density is measured with
    #[arg(long, value_name = "N", default_value_t = 200, value_parser = count())]
    pub clones: usize,
    /// How many VMs sleep while the daemon's memory is measured
    #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = count())]
    pub sleepers: usize,
}

/// A set of rows that come from the same benchmarks, so that leaving it out saves time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum Group {
    Restore,
    S3,
    Burst,
    Snapshot,
    Fork,
    Pool,
    Density,
    Sleep,
    Router,
    Apps,
    Devices,
}

impl Group {
    pub fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }
}
